// transformers keeps a checkpoint's metrics in trainer_state.json, and none in its name.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "common/checkpoint/number.h"

namespace lockstep::checkpoint {

struct TrainerState {
  std::optional<Number> value;  // Of the monitored key, if it was logged at the very step of the save.
  std::optional<int64_t> epoch;
  std::string best_checkpoint;
  int64_t first_step = -1;
  std::string first_log;  // The history's first entry, on one line.
};

// Empty if `folder` has no such file. Throws InputError if it cannot be read.
std::optional<TrainerState> read_trainer_state(const std::filesystem::path& folder,
                                               const std::string& monitor);

}  // namespace lockstep::checkpoint
