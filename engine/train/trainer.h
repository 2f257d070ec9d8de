// One rank's training step.
#pragma once

#include "engine/train/batches.h"
#include "engine/train/rates.h"
#include "engine/train/shard_optimizer.h"

namespace lockstep::engine {

class Trainer {
 public:
  // Allocates all of the rank's memory, and launches nothing.
  explicit Trainer(Rank& rank);

  // One of these two comes first. The checkpoint's tensors must have the kinds that saved_tensors() gives.
  void load(const WeightSource& source);
  void restore(const Checkpoint& checkpoint);

  void listen(std::function<Requests()> poll) { batches_.listen(std::move(poll)); }
  // `recording` may be null. The update itself may still be running when this returns.
  StepResult step(int64_t step, const SampleSource& samples, Recording* recording);
  void record_state(Recording& recording, bool with_optimizer_state);
  // The mean loss over the labels of some samples, or NaN if they have none. It changes no state.
  double validate(const SampleSource& samples, Interval taken);
  // Waits for the device, and for ZenFlow's worker, whose result stays unpublished.
  RankState capture(const SavedTensors& layout);
  void synchronize() { rank_.scheduler.synchronize_all(); }

  bool loss_scale_exhausted() const { return scaler_.exhausted(); }

 private:
  void record_own(int64_t micro_batch, int unit, double divisor, Recording& recording);
  void record_reduced(const StepResult& result, Recording& recording);

  Rank& rank_;
  bool records_own_gradients_;
  WeightStore weights_;
  GradientStore gradients_;
  std::vector<Span> counted_gradients_;
  Transformer transformer_;
  ShardOptimizer optimizer_;
  Batches batches_;
  LossScaler scaler_;
};

}  // namespace lockstep::engine
