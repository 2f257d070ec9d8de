// The `sim` back end: all ranks in one process, as fibers, with their streams queued.
#pragma once

#include <cstdint>

#include "engine/device/device.h"

namespace lockstep::engine {

// Runs queued work in an order drawn from `seed`, out of all that streams and events allow. Fresh memory is
// NaN. Throws SimFailure for a race, a hang or collectives that do not match, and passes on what a rank
// throws.
void run_on_sim(int ranks, uint64_t seed, int threads, const RankMain& rank_main);

}  // namespace lockstep::engine
