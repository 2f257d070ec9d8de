#include "common/checkpoint/checksum.h"

#include <fmt/core.h>
#include <xxhash.h>

#include "common/error.h"
#include "common/file.h"
#include "common/json.h"

namespace lockstep {
namespace {

std::string first_line(std::string_view rest) {
  return fmt::format("{{\"checksum\": \"{:016x}\",\n", checksum(rest));
}

}  // namespace

uint64_t checksum(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string to_vouched_text(const Json::Value& object) {
  const std::string rest = to_json_text(object, /*indented=*/false).substr(1) + "\n";
  return first_line(rest) + rest;
}

Json::Value read_vouched_json(const std::filesystem::path& file) {
  const std::string text = read_whole_file(file, kMaxJsonBytes);
  const size_t line_length = first_line("").size();
  if (text.size() < line_length ||
      !text.starts_with(first_line(std::string_view(text).substr(line_length)))) {
    throw InputError(fmt::format("{}: damaged or edited: it does not match its checksum; {}", file.string(),
                                 kAfterDamage));
  }
  return parse_json(text, file.string());
}

}  // namespace lockstep
