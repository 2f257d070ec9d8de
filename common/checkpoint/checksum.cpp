#include "common/checkpoint/checksum.h"

#include <xxhash.h>

namespace lockstep {

uint64_t checksum(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace lockstep
