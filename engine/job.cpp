#include "engine/job.h"

#include <sys/resource.h>

#include <chrono>
#include <type_traits>
#include <utility>

#include "engine/train/evaluator.h"
#include "engine/train/trainer.h"

namespace lockstep::engine {
namespace {

void collect_memory_use(const Device& device, Communicator& communicator, JobResult& result) {
  rusage usage{};
  LOCKSTEP_CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
  const std::vector<int64_t> own = {int64_t{usage.ru_maxrss} * 1024, device.allocated_bytes(kDeviceMemory),
                                    device.allocated_bytes(kHostMemory)};
  communicator.collect({{"memory", Tensor::from(own, {3})}}, [&](int, const Parcel& parcel) {
    const std::vector<int64_t> bytes = parcel.data.values<int64_t>();
    result.peak_process_bytes = std::max(result.peak_process_bytes, bytes[0]);
    result.device_bytes = std::max(result.device_bytes, bytes[1]);
    result.host_bytes = std::max(result.host_bytes, bytes[2]);
  });
}

// What a training run does between its steps: validating and saving.
class Interludes {
 public:
  Interludes(const Job& job, Trainer& trainer, Communicator& communicator)
      : job_(job), trainer_(trainer), root_(communicator.rank() == 0) {
    if (job.save_target != nullptr) saver_.emplace(*job.save_target, communicator);
    if (!job.poll && job.save_interval == 0) return;
    trainer.listen([this] {
      Requests requests = job_.poll ? job_.poll() : Requests{};
      requests.still_writing = saver_ && saver_->still_writing();
      return requests;
    });
  }

  void between_steps(int64_t steps_done, const Requests& requests) {
    const auto due = [&](int64_t interval) { return interval > 0 && steps_done % interval == 0; };
    if (saver_ && !requests.still_writing) saver_->commit();
    const bool saves = saver_ && (requests.save || due(job_.save_interval));
    if (job_.validation && (saves || due(job_.validation->interval))) validate(steps_done);
    if (saves) saver_.value().save(trainer_, steps_done, /*awaited=*/false);
  }

  // A run that cannot go on is not saved, so that its last checkpoint stays one that can.
  void at_end(const JobResult& result) {
    const bool advanced = !result.steps.empty() && !result.loss_scale_exhausted;
    if (advanced && job_.validation && !result.stopped) validate(result.steps_done());
    if (!saver_) return;
    if (advanced) saver_->save(trainer_, result.steps_done(), /*awaited=*/true);
    trainer_.synchronize();
    saver_->finish();
  }

 private:
  void validate(int64_t steps_done) {
    const Validation& validation = job_.validation.value();
    const double loss = trainer_.validate(*validation.samples, validation.taken);
    if (root_) validation.report(steps_done, loss);
  }

  const Job& job_;
  Trainer& trainer_;
  bool root_;
  std::optional<Saver> saver_;
};

// Worker is Trainer or Evaluator.
template <typename Worker>
JobResult run_steps(const Job& job, Device& device, Communicator& communicator) {
  using Clock = std::chrono::steady_clock;
  const Plan& plan = job.setup.plan;
  LOCKSTEP_CHECK(communicator.size() == plan.ranks && job.samples.length() == job.setup.sample_length);
  Rank rank(job.setup, device, communicator);
  Worker worker(rank);
  // Queued work refers to the worker's plans, so none may be left when an exception destroys them.
  const struct Guard {
    Device& device;
    ~Guard() { device.abandon(); }
  } guard{device};
  const bool root = rank.index == 0;
  std::optional<Interludes> interludes;
  if constexpr (std::is_same_v<Worker, Trainer>) {
    job.checkpoint == nullptr ? worker.load(job.weights) : worker.restore(*job.checkpoint);
    interludes.emplace(job, worker, communicator);
  } else {
    worker.load(job.weights);
  }

  Recording recording(rank, communicator);
  const auto snapshot = [&](bool with_optimizer_state) {
    MemorySnapshot state(root ? plan.ranks : 0);
    worker.record_state(recording, with_optimizer_state);
    recording.deliver(state);
    return state;
  };
  const auto now_on_all_ranks = [&] {
    rank.scheduler.synchronize_all();
    communicator.barrier();
    return Clock::now();
  };

  JobResult result{.first_step = job.first_step()};
  // Optimizer state starts as zeros, which a record leaves out.
  MemorySnapshot before =
      job.on_record ? snapshot(/*with_optimizer_state=*/job.checkpoint != nullptr) : MemorySnapshot(0);
  Clock::time_point warm;
  double stalled = 0;
  for (int64_t step = result.first_step; step < job.steps && !result.loss_scale_exhausted && !result.stopped;
       ++step) {
    if (interludes && !result.steps.empty()) interludes->between_steps(step, result.steps.back().requests);
    if (std::ssize(result.steps) == kWarmUpSteps) warm = now_on_all_ranks();
    const std::array<int64_t, 2> moved = rank.scheduler.transferred_bytes();
    StepResult& done =
        result.steps.emplace_back(worker.step(step, job.samples, job.on_record ? &recording : nullptr));
    for (const Memory to : {kDeviceMemory, kHostMemory})
      done.moved_bytes.at(to) = rank.scheduler.transferred_bytes().at(to) - moved.at(to);
    if (const std::optional<double> total = device.stall_seconds())
      done.stall_seconds = *total - std::exchange(stalled, *total);
    result.loss_scale_exhausted = worker.loss_scale_exhausted();
    result.stopped = done.requests.stop && step + 1 < job.steps;
    if (root && job.on_step) job.on_step(step, result.steps.back());
    if (!job.on_record) continue;
    recording.deliver(before);
    MemorySnapshot after = snapshot(/*with_optimizer_state=*/true);
    if (root) job.on_record(step, before, after);
    before = std::move(after);
    communicator.barrier();  // The others must not start a collective's deadline while rank 0 judges.
  }

  const std::chrono::duration<double> elapsed = now_on_all_ranks() - warm;
  if (std::ssize(result.steps) > kWarmUpSteps) {
    const int64_t samples = job.setup.samples_of(result.steps_done() - 1).end -
                            job.setup.samples_of(result.first_step + kWarmUpSteps).begin;
    result.tokens_per_second = static_cast<double>(samples * job.samples.length()) / elapsed.count();
  }
  if (interludes) interludes->at_end(result);
  collect_memory_use(device, communicator, result);
  return result;
}

}  // namespace

JobResult run_rank(const Job& job, Device& device, Communicator& communicator) {
  return (job.setup.evaluated_samples ? run_steps<Evaluator> : run_steps<Trainer>)(job, device, communicator);
}

StepTimes simulate_steps(const Setup& setup, const SampleSource& samples, int64_t steps,
                         const Speeds& speeds) {
  TimedRank device(setup.plan.ranks, speeds);
  Rank rank(setup, device, device);
  Trainer trainer(rank);
  int64_t step = 0;
  const auto run_to = [&](int64_t end) {
    for (; step < end; ++step) trainer.step(step, samples, nullptr);
    return StepTimes{device.now(), device.busy_seconds()};
  };
  const StepTimes first = run_to(steps);
  StepTimes times = run_to(2 * steps);
  times.seconds = (times.seconds - first.seconds) / static_cast<double>(steps);
  for (int stream = 0; stream < kStreamCount; ++stream)
    times.busy_seconds[stream] =
        (times.busy_seconds[stream] - first.busy_seconds[stream]) / static_cast<double>(steps);
  return times;
}

MemoryPlan planned_memory(const Setup& setup, int rank) {
  return run_on_shapes(rank, setup.plan.ranks, [&](Device& device, Communicator& communicator) {
    Rank context(setup, device, communicator);
    if (setup.evaluated_samples) {
      const Evaluator evaluator(context);
    } else {
      const Trainer trainer(context);
    }
  });
}

}  // namespace lockstep::engine
