// Saves checkpoints that hold no model, for tests of folders.
#pragma once

#include <filesystem>
#include <set>
#include <string>

#include "common/checkpoint/run_folder.h"

namespace lockstep::testing {

// Stages two shards and a manifest with `val_loss`, and commits them as "step=N".
checkpoint::Saved save(checkpoint::RunFolder& folder, int64_t step, double val_loss,
                       const std::string& run = "a");

// Whether `checkpoint` has every byte that save() gave it.
bool is_whole(const std::filesystem::path& checkpoint);

// What `folder` holds, but for its lock file.
std::set<std::string> names_in(const std::filesystem::path& folder);

}  // namespace lockstep::testing
