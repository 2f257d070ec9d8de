// The checksum of everything in a checkpoint: XXH3, 64 bits.
#pragma once

#include <json/value.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace lockstep {

uint64_t checksum(std::string_view bytes, uint64_t seed = 0);

// An object as text whose first line vouches for all the bytes after it. Every format's manifest starts so.
std::string to_vouched_text(const Json::Value& object);
// Throws InputError unless the file is as to_vouched_text() made it.
Json::Value read_vouched_json(const std::filesystem::path& file);

// The way out, for messages.
inline constexpr std::string_view kAfterDamage =
    "restore the file, or move its checkpoint out of the run's folder to resume from the one before";

}  // namespace lockstep
