// A run and its steps, as the checks of the update see them.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/record.h"
#include "oracles/update/estimate.h"
#include "oracles/update/layout.h"
#include "oracles/verifier.h"

namespace lockstep::oracles::update {

// A sampled parameter is a vector of its sample. Positions in findings are its indices until the ledger takes
// them.
struct Parameter {
  std::string name;
  Shape shape;
  int64_t count;
  int group;
  int64_t whole_count;
};

// What holds for all steps.
class Run {
 public:
  Run(RunHeader run_header, VerifierOptions verifier_options);

  const ParameterGroup& group_of(int parameter) const {
    return header.recipe.groups[parameters[parameter].group];
  }

  // The coarsest type that Newton-Schulz's input and result may pass through.
  DType muon_type(std::optional<DType> lowered) const {
    return coarser(lowered.value_or(header.precision),
                   coarser(header.recipe.types.state, header.recipe.types.master));
  }

  // Calls work(parameter) for each parameter, on several threads if the run is large enough to gain by it.
  void for_each_parameter(std::string_view activity, const std::function<void(int)>& work) const;

  RunHeader header;
  VerifierOptions options;
  std::vector<Parameter> parameters;
  std::vector<std::string> frozen;  // The recorded parameters that are in no group.
  int64_t element_count = 0;
  DType arithmetic;  // The type that kernels compute, and hold hyperparameters, in.
  Layout layout;     // Of the whole tensors. Empty if the header states none.
  bool has_zenflow;  // In the recipe, or only in the DeepSpeed config.

 private:
  std::vector<int> largest_first_;
  mutable std::mutex mutex_;
};

// The rate asked of one group at one step. Its neighbours in the schedule serve diagnosis.
struct Rate {
  Scalar now;
  double previous = 0;
  double next = 0;
};

// One rank's gradient of one micro-batch.
struct Part {
  Tensor tensor;
  int rank;
  int64_t micro_batch;
};

struct ZenFlowStep;

struct Step {
  Step(const Run& of_run, const StepRecord& record, std::vector<Rate> group_rates, double assumed_loss_scale);

  // The same step, holding its own copy of the tensors that a replay reads.
  Step retained() const;

  std::vector<Part> parts(const Parameter& parameter) const;
  std::optional<double> scalar(int rank, const std::string& key) const;
  // Whether any rank says that it skipped this update; empty if none says.
  std::optional<bool> skipped() const;
  // The weighted mean of the recorded losses, if all that count are recorded.
  std::optional<double> recorded_loss() const;

  // The share of one rank's micro-batch in the mean.
  double share(int rank, int64_t micro_batch) const {
    return shares[rank * run->header.micro_batches + micro_batch];
  }

  bool weighs_equally() const { return std::equal(shares.begin() + 1, shares.end(), shares.begin()); }

  const Run* run;
  int64_t index;
  const Snapshot* before;
  const Snapshot* after;
  std::vector<Rate> rates;  // By group.
  double loss_scale;
  std::vector<double> shares;
  bool holds_parts = false;                    // Whether any rank recorded a gradient of its own.
  std::shared_ptr<const ZenFlowStep> zenflow;  // Null without ZenFlow, or if it cannot be followed.
  // If set, it is shown each tile of an update or a reduction as that is compared.
  std::function<void(std::string_view quantity, const Range&, const Lane& recorded, const Lane& expected)>
      watch;

 private:
  std::shared_ptr<const Snapshot> own_before_;
  std::shared_ptr<const Snapshot> own_after_;
};

// Calls work(range) for the tiles of a tensor, in order. With `shards`, no tile crosses from one to the next.
template <typename Work>
void for_each_tile(int64_t count, const std::vector<Shard>* shards, const Work& work) {
  const Shard whole = {0, 0, count};
  for (const Shard& shard : shards != nullptr ? std::span<const Shard>(*shards) : std::span(&whole, 1)) {
    for (int64_t begin = shard.begin; begin < shard.end; begin += kTileSize) {
      work(Range{begin, static_cast<int>(std::min<int64_t>(kTileSize, shard.end - begin)), shard.rank});
    }
  }
}

}  // namespace lockstep::oracles::update
