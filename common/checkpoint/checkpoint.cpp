#include "common/checkpoint/checkpoint.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/error.h"

namespace lockstep {

std::string saved_key(std::string_view kind, std::string_view name) {
  return fmt::format("{}/{}", kind, name);
}

Checkpoint::Checkpoint(std::filesystem::path folder)
    : folder_(std::move(folder)), manifest_(read_manifest(folder_ / checkpoint::kManifestFile)) {}

const RankFile& Checkpoint::file(int rank) const {
  return files_.try_emplace(rank, folder_, rank, manifest_.id).first->second;
}

Tensor Checkpoint::read(std::string_view kind, const std::string& name, int64_t begin, int64_t end) const {
  const SavedTensor& tensor = manifest_.tensors.at(name);
  LOCKSTEP_CHECK(0 <= begin && begin < end && end <= element_count(tensor.shape));
  const std::string key = saved_key(kind, name);
  Tensor result;
  for (int64_t next = begin; next < end;) {
    const SavedTensor::Piece piece = tensor.piece_at(next);
    const int64_t stop = std::min(piece.end, end);
    Tensor part = file(piece.rank).read(key, piece.end - piece.begin, next - piece.begin, stop - piece.begin);
    if (part.count() == end - begin) return part;
    if (next == begin) result = Tensor(part.dtype(), {end - begin});
    convert(part.data(), part.dtype(), result.mutable_data() + (next - begin) * size_bytes(result.dtype()),
            result.dtype(), part.count());
    next = stop;
  }
  return result;
}

Tensor Checkpoint::read_shared(std::string_view kind, const std::string& name, int64_t count) const {
  return file(0).read(saved_key(kind, name), count, 0, count);
}

Tensor SavedWeights::read(const ParameterSpec& parameter, int64_t begin, int64_t end) const {
  const SavedTensor& tensor = checkpoint_.manifest().tensors.at(parameter.name);
  const std::string_view other = kind_ == kWeightKind ? kMasterKind : kWeightKind;
  return checkpoint_.read(tensor.holds(kind_) ? kind_ : other, parameter.name, begin, end);
}

}  // namespace lockstep
