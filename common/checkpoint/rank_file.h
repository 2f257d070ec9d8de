// One rank's file of a checkpoint: safetensors with one more tensor, which holds a checksum of the header and
// of each block of the others. So any part can be read, and trusted, without reading the rest.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <unordered_map>
#include <vector>

#include "common/safetensors.h"

namespace lockstep {

// `id` is the checkpoint's. Returns the file's path.
std::filesystem::path write_rank_file(const std::filesystem::path& folder, int rank, const std::string& id,
                                      std::unordered_map<std::string, Tensor> tensors);

// Failures are InputErrors that name the file and, if it is known, the tensor.
class RankFile {
 public:
  RankFile(const std::filesystem::path& folder, int rank, const std::string& id);

  // Elements [begin, end) of a flat tensor that must have `count` in all.
  Tensor read(const std::string& key, int64_t count, int64_t begin, int64_t end) const;

 private:
  SafetensorsFile file_;
  uint64_t seed_;
  std::vector<int64_t> checksums_;
  std::unordered_map<std::string, int64_t> first_blocks_;
};

}  // namespace lockstep
