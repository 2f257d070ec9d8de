// train's checkpoints: when they are saved, what they are named, and which are kept.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "cli/launch.h"
#include "cli/training_log.h"
#include "common/checkpoint/name_template.h"
#include "common/checkpoint/run_folder.h"
#include "properties/resumption.h"

namespace lockstep::cli {

struct SaveOptions {
  std::string out;
  bool resume = false;
  int64_t interval = 0;
  std::optional<double> minutes;
  std::string name;
  std::string monitor;
  std::string mode = "min";
  std::optional<int64_t> keep;
  std::optional<int64_t> keep_last;
};

void add_save_options(CLI::App& parser, SaveOptions& options);

// The checkpoint that --resume goes on from, or nothing. Refuses a folder that the run may not write to.
std::string find_checkpoint(const SaveOptions& options);

// Every process of the job has one. Rank 0's holds the folder's lock.
class Saving {
 public:
  Saving(const SaveOptions& options, const Site& site, const std::optional<engine::Validation>& validation);
  // Frees the disk space of a save that failed.
  ~Saving();
  Saving(const Saving&) = delete;
  Saving& operator=(const Saving&) = delete;

  // `log` and this object must outlive the job.
  void attach(engine::Job& job, TrainingLog& log);
  // For the next checkpoint's name and rank. It holds until the next call.
  void note(const std::string& metric, double value) { metrics_[metric] = value; }

  // Once the job has ended, on rank 0.
  void add_summary(Outcome& outcome) const;

 private:
  using Clock = std::chrono::steady_clock;

  engine::SaveTarget::Commit begin(const Counters& counters, TrainingLog& log);

  const SaveOptions& options_;
  std::function<bool()> stop_requested_;
  checkpoint::NameTemplate name_;
  checkpoint::Retention retention_;
  std::map<std::string, double> metrics_;
  properties::Manifests manifests_;
  engine::SaveTarget target_;
  std::optional<checkpoint::RunFolder> folder_;
  int64_t last_step_ = 0;  // Of the latest save to begin.
  Clock::time_point last_save_ = Clock::now();
};

}  // namespace lockstep::cli
