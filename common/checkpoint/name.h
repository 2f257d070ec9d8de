// What the name of a checkpoint says, for any trainer:  body [-last] [-vN] [-EMA] [.ckpt]
#pragma once

#include <string>
#include <string_view>

#include "common/checkpoint/name_fields.h"
#include "common/checkpoint/name_template.h"

namespace lockstep::checkpoint {

inline constexpr std::string_view kMarkerSuffix = "-unfinished";

struct ParsedName {
  Fields fields;
  std::string body;
  std::string stem;  // The body with -last and -vN, which a checkpoint shares with its companions and marker.
  bool has_extension = false;
  bool last = false;       // The rolling resume point.
  bool end = false;        // Of a finished run.
  bool companion = false;  // Holds the averaged weights of the checkpoint with the same stem.
  bool marker = false;     // Says that the checkpoint with the same stem is unfinished.
  int64_t version = 0;
  std::optional<int64_t> shard;  // The first rank in its rank folder's name.

  bool says_anything() const { return fields.any() || last; }
};

struct NameReader {
  std::string monitor;
  // If there is one, only a name that fits it has a value.
  std::optional<NameTemplate> pattern;

  // `name` is the checkpoint's own. It has a slash only if one of its keys does.
  ParsedName read(std::string_view name) const;
  // `path` may have folders in front, lead into the checkpoint, be a URL or come from Windows.
  ParsedName read_path(std::string_view path) const;
  // Whether the slash between the two is part of a key, as in "epoch=1-val/loss=0.5.ckpt".
  bool splits_key(std::string_view folder, std::string_view child) const;
};

// For mp_rank_01, tp_rank_01_pp_rank_000, fsdp_shard_00001 and the like, the first number.
std::optional<int64_t> rank_of_folder(std::string_view name);

}  // namespace lockstep::checkpoint
