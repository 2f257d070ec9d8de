// Cases that stand in a known relation to a given one. Each follows from that case alone, seed included, so
// that one file replays both.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "properties/run.h"

namespace lockstep::properties::fuzz {

// Changes are written as for --set.
struct Variant {
  Case spec;
  std::string changes;
};

// The same maths and the same global batch under another Plan.
Variant with_other_plan(const Run& run, bool keep_ranks);

Variant with_overlap_flipped(const Run& run);

// Other choices of what is offloaded and recomputed.
Variant with_other_residency(const Run& run);

Variant without_restart(const Run& run);

// A way to make any valid config break one guard, and no graver one.
struct Breach {
  std::string_view guard;
  std::vector<std::string> assignments;
};

std::span<const Breach> breaches();

Variant with_breach(const Case& valid, const Breach& breach);

}  // namespace lockstep::properties::fuzz
