// Chooses the checkpoints of a folder that can go, and removes them. In doubt, a checkpoint stays.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "common/checkpoint/listing.h"

namespace lockstep::checkpoint {

struct Decision {
  Listed checkpoint;
  std::optional<int64_t> place;  // In the ranking, from 1.
  std::string kept_because;      // Empty if it goes.

  bool goes() const { return kept_because.empty(); }
};

// Keeps the `keep` best, or all if that is negative, and whatever must never go. Oldest first. Changes
// nothing. Throws InputError for a folder that mixes runs.
std::vector<Decision> plan_prune(const std::filesystem::path& folder, const NameReader& reader, Mode mode,
                                 int64_t keep);

// The caller has held the folder's lock since before it made the plan. After a kill, each checkpoint is
// whole, gone, or marked as unfinished, and the next prune finishes the work.
void carry_out(const std::filesystem::path& folder, std::span<const Decision> plan);

}  // namespace lockstep::checkpoint
