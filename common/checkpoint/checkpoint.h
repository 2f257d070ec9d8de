// Reads a checkpoint in logical coordinates, whatever layout saved it. It opens only the files that it needs,
// and checks each byte that it reads. For one thread at a time.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "common/checkpoint/manifest.h"
#include "common/checkpoint/rank_file.h"
#include "common/weights.h"

namespace lockstep {

// A tensor's key in a rank's file.
std::string saved_key(std::string_view kind, std::string_view name);

class Checkpoint {
 public:
  explicit Checkpoint(std::filesystem::path folder);
  virtual ~Checkpoint() = default;

  const std::filesystem::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }

  // Elements [begin, end), which are not none, in the type that they were saved in.
  virtual Tensor read(std::string_view kind, const std::string& name, int64_t begin, int64_t end) const;
  // A small tensor that all ranks had alike, and rank 0 saved.
  Tensor read_shared(std::string_view kind, const std::string& name, int64_t count) const;

 private:
  const RankFile& file(int rank) const;

  std::filesystem::path folder_;
  Manifest manifest_;
  mutable std::map<int, RankFile> files_;
};

// A checkpoint's weights or masters. A tensor that was saved as one of the two alone gives that.
class SavedWeights final : public WeightSource {
 public:
  SavedWeights(const Checkpoint& checkpoint, std::string_view kind) : checkpoint_(checkpoint), kind_(kind) {}

  Tensor read(const ParameterSpec& parameter, int64_t begin, int64_t end) const override;

 private:
  const Checkpoint& checkpoint_;
  std::string_view kind_;
};

}  // namespace lockstep
