#include "support/saves.h"

#include "common/checkpoint/checksum.h"
#include "common/json.h"

namespace lockstep::testing {
namespace {

constexpr const char* kShards[] = {"rank-0", "rank-1"};

}  // namespace

checkpoint::Saved save(checkpoint::RunFolder& folder, int64_t step, double val_loss, const std::string& run) {
  const std::filesystem::path staging = folder.stage(step);
  for (const char* shard : kShards) checkpoint::write_durably(staging / shard, shard);
  Json::Value manifest;
  manifest["format"] = checkpoint::kFormat;
  manifest["run"] = run;
  manifest["step"] = step;
  manifest["metrics"]["val_loss"] = val_loss;
  write_text_file(staging / checkpoint::kManifestFile, to_vouched_text(manifest));
  return folder.commit(step, "step=" + std::to_string(step));
}

bool is_whole(const std::filesystem::path& checkpoint) {
  for (const char* shard : kShards) {
    if (checkpoint::read_pointer(checkpoint / shard) != shard) return false;
  }
  return !checkpoint::read_saved(checkpoint).renamed;
}

std::set<std::string> names_in(const std::filesystem::path& folder) {
  std::set<std::string> names;
  for (const auto& entry : checkpoint::entries_of(folder)) names.insert(entry.path().filename());
  names.erase(std::string(checkpoint::FolderLock::kFile));
  return names;
}

}  // namespace lockstep::testing
