// A Case with its files opened and its config resolved, ready for any back end.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/case.h"
#include "engine/job.h"
#include "properties/bugs.h"

namespace lockstep::properties {

// Runs a rank's code on some back end.
using Runner = std::function<void(const engine::RankMain&)>;

// The sum of what own(rank) gives on each rank. They may take any time to get here.
double sum_over_ranks(const Runner& runner, const std::function<double(int)>& own);

// The engine's view of a resolved config. Throws InputError past the engine's limits of size.
std::unique_ptr<engine::Setup> make_setup(const ModelSpec& model, const ResolvedConfig& config,
                                          int64_t sample_length,
                                          std::optional<int64_t> evaluated_samples = {});

class Run {
 public:
  // Throws InputError for anything that would keep the run from training correctly.
  // The engine runs with `bug` planted, if that is not null.
  explicit Run(Case spec, const Bug* bug = nullptr);

  const Case& spec() const { return spec_; }
  const engine::Setup& setup() const { return *setup_; }
  const SampleSource& samples() const { return *samples_; }
  const Checkpoint* checkpoint() const {
    return checkpoint_.get();
  }  // The one that it goes on from, or null.
  const Bug* bug() const { return bug_; }
  // Defaults that were taken, and settings that have no effect.
  const std::vector<std::string>& notes() const { return config_.notes; }

  // Without callbacks.
  engine::Job job() const { return {*setup_, *weights_, *samples_, spec_.shape.steps, checkpoint_.get()}; }
  // What the oracles are told of the run.
  RunHeader header() const;

  // Rank 0's result, or in another rank's process that rank's.
  engine::JobResult execute(const engine::Job& job, const Runner& runner) const;
  Runner simulator(int threads) const;
  // Opens one of its own checkpoints, as the planted bug would.
  std::unique_ptr<Checkpoint> open_for_export(const std::filesystem::path& folder) const;

 private:
  Case spec_;
  ResolvedConfig config_;
  const Bug* bug_;
  const Plant* plant_ = nullptr;  // Set only where the bug's conditions hold.
  std::unique_ptr<Checkpoint> checkpoint_;
  std::unique_ptr<SampleSource> samples_;
  std::unique_ptr<engine::Setup> setup_;
  std::unique_ptr<WeightSource> weights_;
};

}  // namespace lockstep::properties
