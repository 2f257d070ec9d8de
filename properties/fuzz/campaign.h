// Runs cases on every core, and shrinks and saves those that fail.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "properties/fuzz/baseline.h"
#include "properties/fuzz/causes.h"
#include "properties/fuzz/tally.h"
#include "properties/subjects/subject.h"

namespace lockstep::properties::fuzz {

struct CampaignOptions {
  // It ends at the first of these limits.
  std::optional<int64_t> cases;  // Judged and unchecked together.
  std::optional<double> seconds;
  std::optional<int64_t> failures;
  const std::atomic<bool>* interrupted = nullptr;

  subjects::Subject* subject = nullptr;  // Trains in place of the engine.
  std::optional<double> shrink_seconds;  // For all of a subject's failures together.
  std::optional<Baseline> baseline;      // Its failures are counted, but not shrunk or listed.

  uint64_t seed = 0;
  int threads = 1;
  size_t examples = 1;  // How many failures of each kind and precision to shrink.
  bool save_unchecked = false;
  bool root = true;  // Whether this process writes files.
  std::filesystem::path folder;
  std::function<void(std::string_view)> progress;
};

struct Failure {
  int64_t index = 0;
  Judgement drawn;
  Judgement shrunk;
  std::filesystem::path file;
  std::string replay;  // A shell command.

  // Of a subject's failure, which stands for all that have the same cause.
  int64_t cases = 0;
  Cause::State state = Cause::State::kShrunk;
  std::string trigger;
  std::filesystem::path script;  // Empty if the subject wrote none.
  bool script_shows_fault = false;
};

struct Campaign {
  Tally tally;
  std::string subject;  // Empty for the engine.
  Baseline search;      // For later runs.
  bool had_baseline = false;
  std::vector<Failure> failures;
  std::vector<std::filesystem::path> unchecked_files;
  double seconds = 0;      // Of the search; shrinking follows it.
  double cpu_seconds = 0;  // Of the search; 0 in a job, whose other processes are not counted.
  double shrink_seconds = 0;
  double subject_cpu_seconds = 0;  // Of its processes, from their start to the end of shrinking.
  int64_t subject_runs = 0;        // In that time.
};

// One word of a shell command.
std::string for_shell(const std::string& text);

Campaign run_campaign(const Space& space, const Bench& bench, const CampaignOptions& options);

}  // namespace lockstep::properties::fuzz
