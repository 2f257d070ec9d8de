// What a trainer was asked to do and what it did. The oracles see nothing else.
#pragma once

#include <json/value.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "common/element_sample.h"
#include "common/model_spec.h"
#include "common/recipe.h"
#include "common/tensor.h"

namespace lockstep {

// trace.json in memory.
struct RunHeader {
  // Whether every element of every gradient is recorded, so that the norm can be taken from them.
  bool holds_all_elements() const { return !partial && sampled.empty(); }
  // Null if the parameter is recorded whole.
  const ElementSample* sample_of(std::string_view name) const;

  std::string producer;
  int world_size = 1;
  int64_t steps = 0;  // Attempted updates, skipped ones included.
  int64_t micro_batches = 1;
  int64_t start_step = 0;
  bool partial = false;
  // Nothing was trained: there are no groups or gradients, and the weights never change.
  bool forward_only = false;

  // The coarsest type that gradients are computed, summed or sent in.
  DType precision = DType::kF32;
  // If false, recipe.types is only what `precision` implies: it for compute, accumulate and reduce, and
  // fp32 (fp64 in an fp64 run) for master and state.
  bool types_stated = false;
  // If false, the trainer's loss scaler is unknown and recipe.loss_scaling means nothing.
  bool loss_scaling_stated = false;
  Recipe recipe;
  // rates[group][step], for each attempted update. If empty, recipe.schedule gives the rates.
  std::vector<std::vector<double>> rates;

  Json::Value deepspeed;     // The resolved config, or null. It gives the shard layout.
  Json::Value model_config;  // A Hugging Face config.json, or null.
  std::optional<ModelSpec> model;
  // Why `model` is empty: lockstep cannot compute model_config, or the recorder ruled it out.
  std::string model_gap;
  // The scaling of each module's low-rank adapter. A reader of the trace also puts them into `model`.
  std::map<std::string, double> lora;

  std::map<std::string, ElementSample, std::less<>> sampled;  // By parameter.
  std::vector<std::string> frozen;  // The weights in a trace's step-0 that are in no group.
};

// One step-<k> folder of a trace: the state before update k, and what was computed from it.
class Snapshot {
 public:
  virtual ~Snapshot() = default;

  // Empty if that rank recorded no such tensor. Safe to call from several threads. Drop the result when done
  // with it: a trace on disk holds in memory only the tensors that are in use. Of a sampled parameter,
  // this gives the sample, even where the record holds more.
  virtual std::optional<Tensor> find(int rank, const std::string& key) const = 0;

  // Rank 0's weight as it was recorded, whole or not. For a frozen one that this step lacks, step 0's.
  virtual std::optional<Tensor> stored_weight(std::string_view name) const;

  // Where a rank's tensors come from, for messages: a file's path, for a trace on disk.
  virtual std::string origin(int rank) const = 0;
};

class MemorySnapshot final : public Snapshot {
 public:
  using Tensors = std::unordered_map<std::string, Tensor>;

  explicit MemorySnapshot(int world_size) : ranks_(world_size) {}

  std::optional<Tensor> find(int rank, const std::string& key) const override;
  std::string origin(int rank) const override;

  Tensors& tensors(int rank) { return ranks_.at(rank); }
  const Tensors& tensors(int rank) const { return ranks_.at(rank); }

 private:
  std::vector<Tensors> ranks_;
};

// One attempted update. Of `after`, only weights, masters and optimizer state are read.
struct StepRecord {
  int64_t step;
  const Snapshot& before;
  const Snapshot& after;
};

// The names of a snapshot's tensors.
namespace keys {

std::string weight(std::string_view name);
std::string master(std::string_view name);
// `kind` is kExpAvg, kExpAvgSq or kMomentum.
std::string state(std::string_view kind, std::string_view name);
std::string grad(int64_t micro_batch, std::string_view name);
// Rank 0, optional: the gradient of the whole update as the optimizer received it. It is averaged over ranks
// and micro-batches, times gradient_factor, and neither loss-scaled nor clipped. It may stand beside `grad`,
// or in its place.
std::string reduced_grad(std::string_view name);
std::string loss_weight(int64_t micro_batch);
std::string loss(int64_t micro_batch);
std::string input_ids(int64_t micro_batch);
std::string labels(int64_t micro_batch);
// Optional, and shaped like input_ids.
std::string attention_mask(int64_t micro_batch);
std::string position_ids(int64_t micro_batch);
std::string document_ids(int64_t micro_batch);
// Optional, int64 [batch · length, per_token]: the experts that a sparse layer chose for each token, and
// beside each 1 if it was dropped for lack of capacity, else 0.
std::string expert_choices(int64_t micro_batch, int64_t layer);
std::string expert_drops(int64_t micro_batch, int64_t layer);
// Under ZenFlow, on rank 0 and after the warm-up: int64, the matrix's selected columns in this step,
// ascending.
std::string zenflow_columns(std::string_view name);
// Forward-only records: [batch, vocabulary], the logits at each sample's last position.
std::string last_logits(int64_t micro_batch);

inline constexpr const char* kExpAvg = "exp_avg";
inline constexpr const char* kExpAvgSq = "exp_avg_sq";
inline constexpr const char* kMomentum = "momentum";
// ZenFlow's state: the sum A, shaped like the tensor, and each column's count of updates (one number for a
// tensor with one axis). Its boundary is a scalar on rank 0: 1 if the step updated the unselected columns.
inline constexpr const char* kAccumulated = "accumulated";
inline constexpr const char* kUpdates = "updates";
inline constexpr const char* kZenFlowBoundary = "zenflow_boundary";
inline constexpr const char* kGradNorm = "grad_norm";
inline constexpr const char* kSkipped = "skipped";
inline constexpr const char* kLossScale = "loss_scale";  // Optional scalar: the scale that backward used.

}  // namespace keys

inline constexpr int64_t kIgnoredLabel = -100;

}  // namespace lockstep
