#include "common/checkpoint/rank_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "common/checkpoint/checksum.h"
#include "common/checkpoint/disk.h"
#include "common/error.h"
#include "common/file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

// It holds the header's, then the blocks' in the order of their keys, and last that of all those.
constexpr const char* kChecksums = "checksums";
constexpr int64_t kBlockElements = int64_t{1} << 16;

int64_t blocks_in(int64_t elements) { return (elements + kBlockElements - 1) / kBlockElements; }

std::string_view bytes_of(const Tensor& tensor, int64_t begin, int64_t end) {
  const int64_t width = size_bytes(tensor.dtype());
  return {reinterpret_cast<const char*>(tensor.data()) + begin * width,
          static_cast<size_t>((end - begin) * width)};
}

int64_t sum_of(std::string_view bytes, uint64_t seed) { return static_cast<int64_t>(checksum(bytes, seed)); }

int64_t sum_of_block(const Tensor& tensor, int64_t block, uint64_t seed) {
  return sum_of(
      bytes_of(tensor, block * kBlockElements, std::min((block + 1) * kBlockElements, tensor.count())), seed);
}

int64_t sum_of_sums(std::span<const int64_t> sums, uint64_t seed) {
  return sum_of({reinterpret_cast<const char*>(sums.data()), sums.size_bytes()}, seed);
}

template <typename Map>
std::set<std::string> data_keys(const Map& tensors) {
  std::set<std::string> keys;
  for (const auto& entry : tensors) keys.insert(entry.first);
  keys.erase(kChecksums);
  return keys;
}

SafetensorsFile open(const fs::path& file) {
  try {
    return SafetensorsFile(file);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}; the checkpoint is damaged: {}", error.what(), kAfterDamage));
  }
}

}  // namespace

fs::path write_rank_file(const fs::path& folder, int rank, const std::string& id,
                         std::unordered_map<std::string, Tensor> tensors) {
  const uint64_t seed = checksum(id, rank);
  std::vector<int64_t> sums(1);
  for (const std::string& key : data_keys(tensors)) {
    const Tensor& tensor = tensors.at(key);
    for (int64_t block = 0; block < blocks_in(tensor.count()); ++block)
      sums.push_back(sum_of_block(tensor, block, seed));
  }
  const Shape shape = {std::ssize(sums) + 1};
  tensors[kChecksums] = Tensor(DType::kI64, shape);
  sums.front() = sum_of(lay_out_safetensors(tensors).header, seed);
  sums.push_back(sum_of_sums(sums, seed));
  tensors[kChecksums] = Tensor::from(sums, shape);
  fs::path file = checkpoint::rank_file_path(folder, rank);
  write_safetensors(file, tensors);
  return file;
}

RankFile::RankFile(const fs::path& folder, int rank, const std::string& id)
    : file_(open(checkpoint::rank_file_path(folder, rank))), seed_(checksum(id, rank)) {
  const InputFile bytes(file_.path());
  const auto require = [&](bool sound, std::string_view problem) {
    if (!sound) bytes.refuse(fmt::format("damaged: {}; {}", problem, kAfterDamage));
  };
  int64_t block = 1;
  for (const std::string& key : data_keys(file_.entries())) {
    first_blocks_[key] = block;
    block += blocks_in(element_count(file_.entries().at(key).shape));
  }
  const auto sums = file_.entries().find(kChecksums);
  require(sums != file_.entries().end() && sums->second.stored_type == "I64" &&
              sums->second.shape == Shape{block + 1},
          "its header does not list a checksum for each block");
  checksums_ = file_.read(kChecksums).values<int64_t>();
  require(checksums_.back() == sum_of_sums(std::span(checksums_).first(block), seed_),
          "its checksums are not those of this rank and checkpoint");
  int64_t header_bytes = sums->second.offset_bytes;
  for (const auto& [key, entry] : file_.entries()) header_bytes = std::min(header_bytes, entry.offset_bytes);
  require(checksums_.front() == sum_of(bytes.read(0, header_bytes), seed_),
          "its header does not match its checksum");
}

Tensor RankFile::read(const std::string& key, int64_t count, int64_t begin, int64_t end) const {
  const auto entry = file_.entries().find(key);
  if (entry == file_.entries().end() || entry->second.shape != Shape{count})
    file_.refuse(key, fmt::format("is not there with the {} elements that the run needs", count));
  const int64_t first = begin / kBlockElements;
  const Tensor blocks =
      file_.read(key, first * kBlockElements, std::min(blocks_in(end) * kBlockElements, count));
  for (int64_t block = 0; block < blocks_in(blocks.count()); ++block) {
    if (sum_of_block(blocks, block, seed_) == checksums_[first_blocks_.at(key) + first + block]) continue;
    const int64_t from = (first + block) * kBlockElements;
    file_.refuse(key, fmt::format("is damaged: elements {} to {} do not match their checksum; {}", from,
                                  std::min(from + kBlockElements, count) - 1, kAfterDamage));
  }
  Tensor result(blocks.dtype(), {end - begin});
  const std::string_view wanted =
      bytes_of(blocks, begin - first * kBlockElements, end - first * kBlockElements);
  std::copy(wanted.begin(), wanted.end(), reinterpret_cast<char*>(result.mutable_data()));
  return result;
}

}  // namespace lockstep
