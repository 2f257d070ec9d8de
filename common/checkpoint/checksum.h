// The checksum of everything in a checkpoint: XXH3, 64 bits.
#pragma once

#include <cstdint>
#include <string_view>

namespace lockstep {

uint64_t checksum(std::string_view bytes, uint64_t seed = 0);

// The way out, for messages.
inline constexpr std::string_view kAfterDamage =
    "restore the file, or move its checkpoint out of the run's folder to resume from the one before";

}  // namespace lockstep
