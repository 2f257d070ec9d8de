// What the gradient check reads from a record, validated.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/record.h"
#include "reference/model.h"

namespace lockstep::oracles {

struct RecordedMicroBatch {
  int rank = 0;
  int64_t index = 0;
  reference::TokenBatch tokens;
  int64_t label_count = 0;
  bool has_gradient = false;  // Otherwise all of its gradients must be zero.
  std::optional<Tensor> loss;
  std::optional<Tensor> loss_weight;
  std::optional<Tensor> last_logits;
  // Why some recorded choices cannot be followed. `tokens` leaves those out.
  std::string impossible_choice;
  double emphasis = 1;  // Multiplies its gradient, in a trainer that weighs it wrongly.

  double weight() const { return loss_weight ? loss_weight->item() : 1; }
  // What the sum of its tokens' losses is divided by.
  double divisor() const { return static_cast<double>(label_count > 0 ? label_count : 1); }
};

struct ModelInputs {
  std::string gap;  // If not empty, the rest is incomplete.
  std::vector<ParameterSpec> parameters;
  std::vector<ParameterSpec> recorded;            // The same, in the shapes of their recorded gradients.
  std::vector<const ElementSample*> samples;      // By parameter; null for a whole one.
  int64_t element_count = 0;                      // Of all parameters.
  std::vector<int> trained;                       // Positions in `parameters` of those that are in a group.
  std::vector<std::string> foreign;               // In a group, but not the model's.
  std::vector<RecordedMicroBatch> micro_batches;  // Of all ranks.
  int64_t label_count = 0;
  double total_weight = 0;
  bool reduced_only = false;  // reduced_grad stands in place of each rank's own gradients.
  // Some ranks record no tokens yet share in reduced_grad, as under sequence parallelism.
  bool splits_samples = false;
  bool surveys = false;  // As in VerifierOptions.
  std::optional<double> loss_scale;
  std::optional<Tensor> grad_norm;  // Only if it is finite, and the recorded gradients cannot confirm it.
};

// Throws InputError, naming the snapshot's origin, for tokens or weights that do not fit the model.
ModelInputs read_model_inputs(const RunHeader& header, const Snapshot& snapshot);

// Like Snapshot::find, and throws InputError unless the tensor holds floats in the parameter's shape.
std::optional<Tensor> find_shaped(const Snapshot& snapshot, int rank, const std::string& key,
                                  const Shape& shape);

}  // namespace lockstep::oracles
