#include "common/checkpoint/run_folder.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <unordered_set>

#include "common/checkpoint/links.h"
#include "common/error.h"

namespace lockstep::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTermsFile = "ranking";

// Returns `folder`, which is then on the disk along with any parent that had to be made.
fs::path make_folder(const fs::path& folder) {
  std::error_code error;
  if (fs::is_directory(folder, error)) return folder;
  const fs::path parent = folder.has_parent_path() ? make_folder(folder.parent_path()) : ".";
  fs::create_directory(folder, error);
  require_success(error, "create", folder);
  sync_to_disk(parent);
  return folder;
}

std::string free_name(const fs::path& folder, const std::string& wanted) {
  const bool reserved = wanted == kLatestFile || wanted == "log.jsonl";
  for (int version = reserved ? 1 : 0;; ++version) {
    std::string name = version == 0 ? wanted : fmt::format("{}-v{}", wanted, version);
    if (!is_taken(folder / name)) return name;
  }
}

// At one step, a copy comes before its original, and -v9 before -v10.
bool is_older(const Saved& a, const Saved& b) {
  if (a.step != b.step) return a.step < b.step;
  return std::tuple(!a.renamed, a.name().size(), a.name()) <
         std::tuple(!b.renamed, b.name().size(), b.name());
}

// Oldest first.
std::vector<Saved> read_all(const fs::path& folder, std::vector<std::string>& errors) {
  std::vector<Saved> saved;
  for (const fs::directory_entry& entry : entries_of(folder)) {
    if (type_of(entry) != fs::file_type::directory || !is_own(entry.path()) ||
        entry.path().filename().string().starts_with(kScratchPrefix)) {
      continue;
    }
    try {
      saved.push_back(read_saved(entry.path()));
    } catch (const InputError& error) {
      errors.emplace_back(error.what());
    }
  }
  std::sort(saved.begin(), saved.end(), is_older);
  std::sort(errors.begin(), errors.end());
  return saved;
}

bool is_healthy(const Saved& saved) {
  const auto found = saved.metrics.find(kHealthMetric);
  return found == saved.metrics.end() || is_better(found->second, NAN, Mode::kMin);
}

}  // namespace

fs::path newest_checkpoint(const fs::path& given) {
  if (is_own(given)) return given;
  std::vector<std::string> errors;
  const std::vector<Saved> saved = read_all(given, errors);
  if (!errors.empty()) throw InputError(errors.front());  // It may be the newest.
  if (!saved.empty()) return saved.back().path;
  throw InputError(fmt::format(
      "{} is neither a checkpoint of `lockstep train` nor a folder that holds one; other trainers' "
      "checkpoints cannot be loaded",
      given.string()));
}

fs::path staging_path(const fs::path& out, int64_t step) {
  return out / fmt::format("{}saving-{}", kScratchPrefix, step);
}

RunFolder::RunFolder(const fs::path& out, std::chrono::seconds patience)
    : path_(make_folder(out)), lock_(out, FolderLock::Role::kOwner, patience) {
  const std::string named = read_pointer(path_ / kLatestFile);
  const fs::file_type latest = type_of(path_ / kLatestFile);
  if ((latest != fs::file_type::not_found && latest != fs::file_type::regular) ||
      (!named.empty() && is_taken(path_ / named) && !is_own(path_ / named))) {
    throw InputError(fmt::format("{}: it is not lockstep's, and a save would replace it; use another folder",
                                 (path_ / kLatestFile).string()));
  }
  remove_scratch(path_);
  saved_ = read_all(path_, unreadable_);
}

void RunFolder::require_run(const Saved& checkpoint) const {
  for (const Saved& other : saved_) {
    if (other.run == checkpoint.run) continue;
    throw InputError(
        fmt::format("{}: it would mix two runs: {} belongs to run {}, and step {} to run {}; give "
                    "each run its own folder",
                    path_.string(), other.name(), other.run, checkpoint.step, checkpoint.run));
  }
}

void RunFolder::point_latest_at(const std::string& name) {
  write_durably(path_ / kLatestFile, name + '\n');
  latest_ = name;
}

void RunFolder::resume_from(const Saved& loaded) {
  require_run(loaded);
  // A full disk must not stop a resume that has nothing to write.
  if (read_pointer(path_ / kLatestFile) != loaded.name()) point_latest_at(loaded.name());
  latest_ = loaded.name();
}

bool RunFolder::has_other_terms(const Saved& checkpoint) const {
  const std::string terms = read_pointer(checkpoint.path / kTermsFile);
  return !terms.empty() && terms != terms_;
}

std::vector<std::string> RunFolder::rank_on(std::string terms) {
  terms_ = std::move(terms);
  std::vector<std::string> names;
  for (const Saved& saved : saved_) {
    if (has_other_terms(saved)) names.push_back(saved.name());
  }
  return names;
}

fs::path RunFolder::stage(int64_t step) {
  fs::path staging = staging_path(path_, step);
  std::error_code error;
  fs::remove_all(staging, error);
  if (!error) fs::create_directory(staging, error);
  require_success(error, "create", staging);
  return staging;
}

Saved RunFolder::commit(int64_t step, const std::string& name) {
  LOCKSTEP_CHECK(!name.empty() && name[0] != '.' && name.find('/') == std::string::npos);
  const fs::path staging = staging_path(path_, step);
  Saved saved = read_saved(staging);
  LOCKSTEP_CHECK(saved.step == step);
  require_run(saved);
  saved.path = path_ / free_name(path_, name);
  saved.renamed = false;
  sync_to_disk(staging / kManifestFile);
  if (!terms_.empty()) write_durably(staging / kTermsFile, terms_ + '\n');
  write_durably(staging / kNameFile, saved.name() + '\n');  // This also syncs the staged folder's entries.
  rename_durably(staging, saved.path);
  std::erase_if(saved_, [&](const Saved& gone) { return gone.path == saved.path; });
  saved_.insert(std::upper_bound(saved_.begin(), saved_.end(), saved, is_older), saved);
  point_latest_at(saved.name());
  return saved;
}

void RunFolder::abandon(int64_t step) noexcept {
  std::error_code ignored;
  fs::remove_all(staging_path(path_, step), ignored);
}

std::vector<Saved> RunFolder::ranking(const std::string& monitor, Mode mode) const {
  std::vector<const Saved*> ranked;
  std::vector<Number> values;
  for (const Saved& saved : saved_) {
    const auto found = saved.metrics.find(monitor);
    if (saved.renamed || found == saved.metrics.end() || has_other_terms(saved)) continue;
    ranked.push_back(&saved);
    values.push_back(found->second);
  }
  std::vector<Saved> order;
  for (const size_t index : best_first(values, mode)) order.push_back(*ranked[index]);
  return order;
}

std::vector<std::string> RunFolder::retain(const Retention& retention) {
  LOCKSTEP_CHECK(!latest_.empty());
  const bool ranks = !retention.monitor.empty();
  if (ranks ? retention.top_k < 0 : retention.last < 0) return {};
  // One that was removed by hand must not hold a place.
  std::erase_if(saved_, [](const Saved& saved) { return !is_taken(saved.path / kManifestFile); });

  const std::vector<Saved> best = ranking(ranks ? retention.monitor : "step", retention.mode);
  std::unordered_set<std::string> kept = {latest_};
  for (const bool healthy_only : {false, true}) {
    int64_t recent = 0;
    for (auto saved = saved_.rbegin(); saved != saved_.rend() && recent < retention.last; ++saved) {
      if (saved->renamed || (healthy_only && !is_healthy(*saved))) continue;
      kept.insert(saved->name());
      ++recent;
    }
  }
  const LinkTargets links(path_);
  std::vector<std::string> names;
  std::vector<fs::path> paths;
  for (int64_t place = ranks ? retention.top_k : 0; place < std::ssize(best); ++place) {
    if (kept.contains(best[place].name()) || links.reach(best[place].name())) continue;
    names.push_back(best[place].name());
    paths.push_back(best[place].path);
  }
  remove_atomically(paths);
  const std::unordered_set<std::string> removed(names.begin(), names.end());
  std::erase_if(saved_, [&](const Saved& saved) { return removed.contains(saved.name()); });
  return names;
}

}  // namespace lockstep::checkpoint
