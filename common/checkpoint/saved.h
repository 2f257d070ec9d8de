// What a folder needs to know of one of lockstep's own checkpoints.
#pragma once

#include <json/value.h>

#include <filesystem>
#include <optional>
#include <string>

#include "common/checkpoint/number.h"

namespace lockstep::checkpoint {

inline constexpr std::string_view kManifestFile = "checkpoint.json";
inline constexpr std::string_view kLatestFile = "latest";
// Holds the name that a checkpoint was committed under.
inline constexpr std::string_view kNameFile = "name";
inline constexpr int kFormat = 1;

struct Saved {
  std::filesystem::path path;
  std::string run;
  int64_t step = 0;
  int64_t epoch = 0;
  Metrics metrics;  // With `step` and `epoch`.
  // Somebody copied or renamed it. It can be resumed, but is neither ranked nor removed.
  bool renamed = false;

  std::string name() const { return path.filename(); }
};

// Whether lockstep saved `folder`, even if it has since lost its manifest.
bool is_own(const std::filesystem::path& folder);

// Throws InputError if the manifest in `folder` cannot be read, or has another format.
Saved read_saved(const std::filesystem::path& folder);

// A number, or one of "nan", "inf" and "-inf".
std::optional<Number> metric_from_json(const Json::Value& value);

// The trimmed text of a small file that names a checkpoint. Empty if it is anything else.
std::string read_pointer(const std::filesystem::path& file);

}  // namespace lockstep::checkpoint
