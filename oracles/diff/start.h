// Where the two traces meet, and whether their states are the same there.
#pragma once

#include "oracles/diff/pairing.h"
#include "oracles/diff/result.h"

namespace lockstep::oracles::diff {

// Sets each side's `first`, by its count of updates or else by its weights, and compares the weights, masters
// and optimizer state there. Returns false if the traces never meet.
bool compare_starts(Sides& sides, const Pairing& pairing, bool draws, Result& result);

// The prefixes of the keys of a parameter's optimizer state.
std::vector<std::string> state_prefixes(const RunHeader& header, const Place& place);

}  // namespace lockstep::oracles::diff
