// The checkpoints in a folder, whichever trainer wrote them.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/checkpoint/name.h"

namespace lockstep::checkpoint {

// The text of a marker that prune wrote. A trainer's own markers are empty.
inline constexpr std::string_view kRemovalNote = "lockstep was removing this checkpoint";

struct Listed {
  std::string name;
  // Its file or folder, rank shards and companions, relative to the listed folder.
  std::vector<std::filesystem::path> parts;
  ParsedName parsed;  // With what checkpoint.json or trainer_state.json says in place of the name's fields.
  std::string run;    // Equal for the checkpoints of one run.
  std::string unranked;  // Why it has no place in a ranking; empty if it has one.
  std::string named_by;  // The file that says that it is the latest or the best.
  bool sound = true;     // Finished, whole, and the trainer's own.
  bool resumed_by_step =
      false;                  // Its trainer goes on from the highest step, as lockstep and transformers do.
  bool half_removed = false;  // A prune was killed while it removed the parts.
  std::filesystem::file_time_type modified;
};

// Oldest first. Reads only: the folder's own entries, its rank folders, and those that a slash in a key
// makes.
std::vector<Listed> list_checkpoints(const std::filesystem::path& folder, const NameReader& reader);

// Whether a folder's entry of this name and type could be a checkpoint.
bool could_be_checkpoint(const ParsedName& name, std::filesystem::file_type type);

}  // namespace lockstep::checkpoint
