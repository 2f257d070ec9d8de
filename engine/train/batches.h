// One step's micro-batches: their way to the device, and the totals that come back.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "common/samples.h"
#include "engine/model/transformer.h"
#include "engine/train/recording.h"

namespace lockstep::engine {

// What one rank learns from outside, and all must act on together. Each is true if any rank says so.
struct Requests {
  bool stop = false;
  bool save = false;
  bool still_writing = false;
};

// The same on every rank, but for the last two.
struct StepResult {
  double loss = 0;  // The mean over the step's unmasked labels; NaN if it has none.
  double loss_sum = 0;
  double labels = 0;
  double grad_norm = 0;
  double loss_scale = 1;
  double rate = 0;  // Of the first parameter group.
  bool skipped = false;
  // For each sparse layer, how many tokens chose each expert; and how many of all those choices were dropped.
  std::vector<std::vector<int64_t>> expert_load;
  int64_t dropped = 0;
  Requests requests;

  std::array<int64_t, 2> moved_bytes{};  // By the Memory that they went to.
  std::optional<double> stall_seconds;   // Device::stall_seconds(), since the previous step's result.
};

// In all calls, `recording` may be null.
class Batches {
 public:
  // `squared_parts` is the length of what finish() will be given.
  Batches(Rank& rank, int64_t squared_parts);

  // The requests of `poll` then travel with each step's totals, so they cost no collective of their own.
  void listen(std::function<Requests()> poll) { poll_ = std::move(poll); }

  // Takes the same samples, at most a global batch, however they are split.
  std::vector<MicroBatch> upload(Interval taken, const SampleSource& samples, Recording* recording);
  // Waits for the device.
  double labels_of_all_ranks();
  // After each micro-batch.
  void count(int64_t index, const MicroBatch& batch, std::span<const Assignments> assignments,
             Recording* recording);
  // Waits for the device. The result's `grad_norm` is that of all ranks' `squared`.
  StepResult finish(std::span<const MicroBatch> batches, std::span<const Span> squared, Recording* recording);

  // Whether the record of the rank's sequence team is its own. The other members record no samples.
  bool leads() const { return rank_.sequence_team().first == rank_.index; }

 private:
  Tensor fetch(const Span& values);

  Rank& rank_;
  const Plan& plan_;
  int64_t rows_;               // The most in a micro-batch.
  std::vector<double> loads_;  // By sparse layer and expert, and then the drops. Empty for a dense model.
  std::function<Requests()> poll_;
  Span ids_;
  Span targets_;
  Span label_count_;
  Span loss_sums_;  // By micro-batch.
  Span totals_;     // The sum of losses, each sum of squares, the loads and the requests.
};

}  // namespace lockstep::engine
