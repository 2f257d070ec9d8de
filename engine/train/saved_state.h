// What a checkpoint holds of a run, and which rank writes what.
#pragma once

#include <string>
#include <unordered_map>

#include "common/checkpoint/checkpoint.h"
#include "engine/train/rank.h"

namespace lockstep::engine {

// Each element is written once, by a rank that owns it. Replicas share the work.
SavedTensors saved_tensors(const Setup& setup);

// One rank's part of a checkpoint, copied to the host. Only rank 0's counters are whole.
struct RankState {
  Counters counters;
  std::unordered_map<std::string, Tensor> tensors;
};

}  // namespace lockstep::engine
