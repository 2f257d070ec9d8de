// Finds where two recorded runs first part ways. docs/diff.md says what each stage may claim.
#pragma once

#include <filesystem>

#include "oracles/diff/result.h"
#include "oracles/verifier.h"

namespace lockstep::oracles::diff {

// Throws InputError for a bad trace. It holds a few tensors at a time.
Result compare(const std::filesystem::path& a, const std::filesystem::path& b,
               const VerifierOptions& options);

}  // namespace lockstep::oracles::diff
