// What a trainer does to gradients around the model: it scales them, sums them and stores them.
#pragma once

#include <cstdint>

#include "oracles/model_inputs.h"

namespace lockstep::oracles {

// The largest magnitudes in the replays of one micro-batch.
struct Peaks {
  double forward = 0;
  double backward = 0;  // At the largest scale that a trainer might run backward at.
};

class GradientScaling {
 public:
  GradientScaling(const RunHeader& header, const ModelInputs& inputs, const Types& types)
      : header_(header), inputs_(inputs), types_(types) {}

  // The factor of the micro-batch's own gradient in the recorded one.
  double share(const RecordedMicroBatch& batch) const;
  // The same in the gradient of the whole update.
  double share_in_update(const RecordedMicroBatch& batch) const;

  // The factor of one token's loss in backward. Trainers divide by the labels of the micro-batch or of the
  // whole update, and by the counts of ranks and micro-batches before backward or after it.
  double smallest_backward_scale(const RecordedMicroBatch& batch) const;
  double largest_backward_scale(const RecordedMicroBatch& batch) const;

  // The variance of the roundings between backward and a rank's own gradient, of `count` elements.
  double local_variance(const RecordedMicroBatch& batch, double square_sum, int64_t count) const;
  // Likewise for the reduced gradient. `square_sum` covers its terms as well as itself.
  double reduced_variance(double square_sum, int64_t count) const;

  // What a replay's error in a reduced gradient is multiplied by, to cover roundings that replays cannot see.
  double replay_factor() const;

  bool forward_could_overflow(const Peaks& peaks) const;
  // `peak_sum` adds up Peaks::backward over the update, as accumulation and reduction might.
  bool backward_could_overflow(double peak_sum) const;

 private:
  double loss_scale() const { return inputs_.loss_scale.value_or(1); }

  const RunHeader& header_;
  const ModelInputs& inputs_;
  Types types_;
};

}  // namespace lockstep::oracles
