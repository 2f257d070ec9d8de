// A whole training run, as each rank sees it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/record.h"
#include "common/samples.h"
#include "common/weights.h"
#include "engine/backends/shape_backend.h"
#include "engine/backends/timed_backend.h"
#include "engine/train/saver.h"

namespace lockstep::engine {

struct Validation {
  const SampleSource* samples = nullptr;
  Interval taken;
  int64_t interval =
      0;  // In steps. It also runs before each save, unless the run is stopping, and at the end.
  std::function<void(int64_t steps_done, double loss)> report;  // On rank 0.
};

struct Job {
  const Setup& setup;
  const WeightSource& weights;
  const SampleSource& samples;
  int64_t steps = 1;                       // In all, with those before the checkpoint.
  const Checkpoint* checkpoint = nullptr;  // If set, the run goes on from it, and `weights` are not read.

  // Both are called on rank 0 alone, but must be set, or not, on all ranks alike.
  std::function<void(int64_t step, const StepResult&)> on_step;
  // Setting it turns recording on. Of `after`, only the state is filled in so far.
  std::function<void(int64_t step, const MemorySnapshot& before, const MemorySnapshot& after)> on_record;

  // The rest is for training alone, and is also set on all ranks alike.
  std::optional<Validation> validation;
  const SaveTarget* save_target = nullptr;  // If set, the run ends with a save.
  int64_t save_interval = 0;                // In steps; 0 for none.
  std::function<Requests()> poll;           // Called on each rank during each step.

  int64_t first_step() const { return checkpoint == nullptr ? 0 : checkpoint->manifest().counters.step; }
};

inline constexpr int64_t kWarmUpSteps = 2;

struct JobResult {
  int64_t first_step = 0;
  std::vector<StepResult> steps;
  bool stopped = false;  // On request, before the last step.
  // Whether the run ended early, because gradients overflowed even at the smallest loss scale.
  bool loss_scale_exhausted = false;
  std::optional<double> tokens_per_second;  // Of all ranks, after the warm-up steps.
  // The most that any rank had. Only rank 0 learns them.
  int64_t peak_process_bytes = 0;
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;  // In buffers that are offloaded from the device.

  int64_t steps_done() const { return first_step + std::ssize(steps); }
};

JobResult run_rank(const Job& job, Device& device, Communicator& communicator);

// What a rank will allocate. It allocates nothing itself.
MemoryPlan planned_memory(const Setup& setup, int rank);

// Means over the steps of a simulated run.
struct StepTimes {
  double seconds = 0;
  std::array<double, kStreamCount> busy_seconds{};

  double stall_seconds() const { return seconds - busy_seconds[kComputeStream]; }
};

// Rank 0's schedule over `steps` steps that follow as many others. It needs no data, so the model must be
// dense, and ZenFlow's boundaries must not be voted on.
StepTimes simulate_steps(const Setup& setup, const SampleSource& samples, int64_t steps,
                         const Speeds& speeds);

}  // namespace lockstep::engine
