// The samples of each update, however they are padded, packed and dealt to ranks.
#pragma once

#include "oracles/diff/result.h"
#include "oracles/diff/side.h"

namespace lockstep::oracles::diff {

// Whether both steps recorded tokens, and hold the same samples.
bool same_samples(const update::Step& a, const update::Step& b);

// The global batch and the samples at result.step.
void compare_batches(const Sides& sides, const std::array<const update::Step*, 2>& steps, Result& result);

// For a run that starts where the other ends: its batch must be as large, and its samples new.
void compare_batches_across_resume(const Sides& sides, int resumed, Result& result);

}  // namespace lockstep::oracles::diff
