// The folder that a training run saves to. Only one process of the job, rank 0, holds a RunFolder.
//
//   OUT/<name>/    one checkpoint: checkpoint.json, its shards, and `name` and `ranking`, which commit() adds
//   OUT/latest     the name of the checkpoint that was last committed or resumed
//
// A save:    stage(step); every rank writes its files under staging_path(OUT, step) and makes them durable
//            (write_durably or sync_to_disk, in disk.h); a barrier; checkpoint.json; commit(); retain().
//            If anything before commit() fails, abandon().
// A resume:  resume_from() the first of candidates().
//
// A kill at any point leaves only whole checkpoints under their names, and never fewer than one once there
// was one. Every I/O failure is an InputError that names the file. Calls may come from any thread, one at a
// time.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/checkpoint/disk.h"
#include "common/checkpoint/saved.h"

namespace lockstep::checkpoint {

// A metric that is NaN if the step before the save was skipped.
inline constexpr const char* kHealthMetric = "grad_norm";

// A checkpoint stays if it is among the `last` newest or the `top_k` best. So does one that `latest` or a
// symbolic link names, and one without the monitored metric: record NaN for a metric that was not measured.
// The `last` newest that are healthy stay too, since a run that has diverged goes on saving.
struct Retention {
  std::string monitor;  // A metric, "step" or "epoch". If it is empty, only `last` counts.
  Mode mode = Mode::kMin;
  int64_t top_k = -1;  // Negative keeps all.
  int64_t last = -1;   // Negative sets no number: all stay without a monitor, and only `latest` with one.
};

std::filesystem::path staging_path(const std::filesystem::path& out, int64_t step);

// `given` if it is a checkpoint, or else the one in it that a run would resume from. It only reads. Throws
// InputError if there is none.
std::filesystem::path newest_checkpoint(const std::filesystem::path& given);

class RunFolder {
 public:
  // Creates `out`, locks it or refuses, and removes what an interrupted save or removal left.
  explicit RunFolder(const std::filesystem::path& out, std::chrono::seconds patience = {});

  const std::filesystem::path& path() const { return path_; }
  // Counts unreadable ones too.
  bool holds_checkpoints() const { return !saved_.empty() || !unreadable_.empty(); }
  // The highest step first, whatever `latest` says.
  std::vector<Saved> candidates() const { return {saved_.rbegin(), saved_.rend()}; }
  // An error message for each checkpoint whose checkpoint.json cannot be read. These are left alone.
  const std::vector<std::string>& unreadable() const { return unreadable_; }

  // Points `latest` at a candidate. Refuses a folder that also holds another run.
  void resume_from(const Saved& loaded);

  // Says, on one line, how this job ranks its saves; empty if it does not. A checkpoint that was ranked on
  // other terms may be the best on those, so it is neither ranked nor removed. Returns the names of such.
  std::vector<std::string> rank_on(std::string terms);

  // Creates staging_path(), empty, and returns it.
  std::filesystem::path stage(int64_t step);
  // Gives the staged checkpoint `name`, with -vN added if that is taken, and points `latest` at it.
  Saved commit(int64_t step, const std::string& name);
  // Removes the staged files if it can. The next RunFolder removes them otherwise.
  void abandon(int64_t step) noexcept;

  // The checkpoints that have the monitored metric, best first. NaN is worst, and the older wins a tie.
  std::vector<Saved> ranking(const std::string& monitor, Mode mode) const;
  // Removes what `retention` does not keep, and returns the names. Follows commit() or resume_from().
  std::vector<std::string> retain(const Retention& retention);

 private:
  bool has_other_terms(const Saved& checkpoint) const;
  void require_run(const Saved& checkpoint) const;
  void point_latest_at(const std::string& name);

  std::filesystem::path path_;
  FolderLock lock_;
  std::vector<Saved> saved_;  // Oldest first.
  std::vector<std::string> unreadable_;
  std::string latest_;
  std::string terms_;
};

}  // namespace lockstep::checkpoint
