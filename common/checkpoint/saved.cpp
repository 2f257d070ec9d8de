#include "common/checkpoint/saved.h"

#include <fmt/core.h>

#include "common/checkpoint/checksum.h"
#include "common/checkpoint/disk.h"
#include "common/checkpoint/words.h"
#include "common/error.h"
#include "common/field.h"
#include "common/file.h"
#include "common/json.h"

namespace lockstep::checkpoint {

namespace fs = std::filesystem;

std::optional<Number> metric_from_json(const Json::Value& value) {
  if (value.type() == Json::realValue) return value.asDouble();
  if (value.isInt64()) return value.asInt64();
  return value.isString() ? to_number(value.asString()) : std::nullopt;
}

std::string read_pointer(const fs::path& file) {
  std::error_code error;
  constexpr int64_t kMaxBytes = 4096;
  if (!fs::is_regular_file(file, error) || fs::file_size(file, error) > kMaxBytes) return {};
  std::string text = read_whole_file(file, kMaxBytes);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  constexpr const char* kSpace = " \t\r\n";
  const size_t begin = text.find_first_not_of(kSpace);
  return begin == std::string::npos ? "" : text.substr(begin, text.find_last_not_of(kSpace) + 1 - begin);
}

bool is_own(const fs::path& folder) {
  std::error_code closed;
  return fs::exists(folder / kManifestFile, closed) || read_pointer(folder / kNameFile) == folder.filename();
}

Saved read_saved(const fs::path& folder) {
  const std::string origin = folder / kManifestFile;
  const Json::Value json = read_vouched_json(origin);
  const Field manifest = Field(json, origin).object();
  if (manifest["format"].integer() != kFormat) {
    manifest["format"].expected(fmt::format("{} for this version of lockstep", kFormat));
  }
  // As after a copy that was cut short.
  for (int rank = 0; rank < manifest["ranks"].integer_or(0); ++rank) {
    if (const fs::path file = rank_file_path(folder, rank); !is_taken(file))
      throw InputError(fmt::format("{}: it is missing; {}", file.string(), kAfterDamage));
  }
  Saved saved{folder, manifest["run"].text(), manifest["step"].integer(), manifest["epoch"].integer_or(0)};
  for (const std::string& key : manifest["metrics"].keys()) {
    const Field metric = manifest["metrics"][key];
    const std::optional<Number> value = metric_from_json(metric.json());
    if (!value) metric.expected("a number");
    saved.metrics[key] = *value;
  }
  saved.metrics["step"] = saved.step;
  saved.metrics["epoch"] = saved.epoch;
  saved.renamed = read_pointer(folder / kNameFile) != saved.name();
  return saved;
}

}  // namespace lockstep::checkpoint
