#include "engine/train/trainer.h"

#include <algorithm>
#include <cmath>

#include "engine/train/loader.h"

namespace lockstep::engine {
namespace {

// Each rank's gradient of each micro-batch lets the oracles check the reduction apart from backward, and name
// its faults. Beyond this many elements in all, only the reduced gradient is recorded.
constexpr double kMostOwnGradientElements = 1 << 26;

// Under expert or sequence parallelism no rank has the gradient of its own samples.
bool has_own_gradients(const Setup& setup) {
  if (setup.table.expert_positions() > 1 || setup.plan.sequence_parallel_size > 1) return false;
  double elements = 0;
  for (const LogicalTensor& tensor : setup.table.tensors())
    elements += tensor.trainable() ? static_cast<double>(tensor.count) : 0;
  return elements * setup.plan.ranks * static_cast<double>(setup.plan.micro_batches) <=
         kMostOwnGradientElements;
}

}  // namespace

Trainer::Trainer(Rank& rank)
    : rank_(rank),
      records_own_gradients_(has_own_gradients(rank.setup)),
      weights_(rank),
      gradients_(rank),
      counted_gradients_(gradients_.counted_once()),
      transformer_(rank, weights_, &gradients_),
      optimizer_(rank, weights_, gradients_.shard()),
      batches_(rank, std::ssize(counted_gradients_)),
      scaler_(rank.setup.recipe.loss_scaling) {}

void Trainer::load(const WeightSource& source) {
  transformer_.upload_tables();
  optimizer_.reset();
  weights_.load(source, /*keeps_digits=*/false);
  weights_.publish();
}

void Trainer::restore(const Checkpoint& checkpoint) {
  transformer_.upload_tables();
  weights_.load(SavedWeights(checkpoint, kMasterKind), /*keeps_digits=*/true);
  Loader loader(rank_.scheduler);
  for (const std::vector<int>& members : rank_.table.groups()) {
    for (const int tensor : members) {
      const std::string& name = rank_.table.tensors()[tensor].spec.name;
      for (const std::string& kind : checkpoint.manifest().tensors.at(name).kinds) {
        if (kind == kMasterKind) continue;
        loader.load(rank_.table.owned(tensor, rank_.index), {optimizer_.values(kind, tensor)},
                    [&](Interval chunk) { return checkpoint.read(kind, name, chunk.begin, chunk.end); });
      }
    }
  }
  optimizer_.restore(checkpoint);
  if (checkpoint.manifest().precision == rank_.types.compute) scaler_.restore(checkpoint.manifest().counters);
  weights_.publish();
}

RankState Trainer::capture(const SavedTensors& layout) {
  RankState state;
  scaler_.save(state.counters);
  optimizer_.save(state);
  const TensorTable& table = rank_.table;
  for (int index = 0; index < std::ssize(table.tensors()); ++index) {
    const LogicalTensor& tensor = table.tensors()[index];
    const SavedTensor& saved = layout.at(tensor.spec.name);
    const bool whole = !table.has_master(index);
    const Interval own = whole ? Interval{0, tensor.count} : table.owned(index, rank_.index);
    if (own.size() == 0 || saved.piece_at(own.begin).rank != rank_.index) continue;
    for (const std::string& kind : saved.kinds) {
      const Span values = whole ? weights_.block(tensor.block).slice(tensor.offset_in_block, tensor.count)
                                : optimizer_.values(kind, index);
      const Tensor copy(values.dtype, {values.count});
      rank_.scheduler.run_at(values.memory, Download{values, copy});
      state.tensors.emplace(saved_key(kind, tensor.spec.name), copy);
    }
  }
  rank_.scheduler.synchronize_all();
  return state;
}

double Trainer::validate(const SampleSource& samples, Interval taken) {
  double loss_sum = 0;
  double labels = 0;
  for (int64_t first = taken.begin; first < taken.end; first += rank_.setup.batch_size) {
    const std::vector<MicroBatch> batches =
        batches_.upload({first, std::min(first + rank_.setup.batch_size, taken.end)}, samples, nullptr);
    for (const MicroBatch& batch : batches) transformer_.run(batch);
    const StepResult result = batches_.finish(batches, {}, nullptr);
    loss_sum += result.loss_sum;
    labels += result.labels;
  }
  return loss_sum / labels;
}

StepResult Trainer::step(int64_t step, const SampleSource& samples, Recording* recording) {
  std::vector<MicroBatch> batches = batches_.upload(rank_.setup.samples_of(step), samples, recording);
  const bool records_own = recording != nullptr && records_own_gradients_;
  const double all_labels = records_own ? batches_.labels_of_all_ranks() : 0;
  gradients_.begin_update();
  for (int64_t index = 0; index < std::ssize(batches); ++index) {
    MicroBatch& batch = batches[index];
    batch.scale = scaler_.scale() * rank_.setup.recipe.gradient_factor;
    transformer_.run(batch, [&](int unit) {
      // A record holds the gradient of the micro-batch's own mean loss.
      if (records_own)
        record_own(index, unit, batch.labels == 0 ? 1 : batch.scale * batch.labels / all_labels, *recording);
      gradients_.submit(unit, index);
    });
    batches_.count(index, batch, transformer_.assignments(), recording);
  }

  optimizer_.prepare_step();
  // The host must wait here: whether to skip, and so the scale and the schedule, depend on the norm.
  StepResult result = batches_.finish(batches, counted_gradients_, recording);
  result.loss_scale = scaler_.scale();
  result.rate = optimizer_.rate_of(rank_.setup.recipe.groups.front());
  result.grad_norm /= result.loss_scale;
  result.skipped = !std::isfinite(result.grad_norm);
  if (recording != nullptr) record_reduced(result, *recording);
  scaler_.update(result.skipped);
  if (result.skipped) return result;

  const double clip = rank_.setup.recipe.clip;
  const double shrink = clip > 0 ? std::max(1.0, (result.grad_norm + 1e-6) / clip) : 1;
  optimizer_.step(1 / (result.loss_scale * shrink), recording);
  weights_.publish();
  return result;
}

void Trainer::record_own(int64_t micro_batch, int unit, double divisor, Recording& recording) {
  const TensorTable& table = rank_.table;
  for (const int block : table.units()[unit].blocks) {
    if (table.blocks()[block].unit != unit) continue;
    for (const int tensor : table.blocks()[block].tensors) {
      if (!table.tensors()[tensor].trainable()) continue;
      recording.add_whole(keys::grad(micro_batch, table.tensors()[tensor].spec.name), tensor,
                          gradients_.staged_tensor(tensor), divisor);
    }
  }
}

void Trainer::record_reduced(const StepResult& result, Recording& recording) {
  recording.add(keys::kGradNorm, Tensor::scalar(result.grad_norm));
  recording.add(keys::kSkipped, Tensor::scalar(result.skipped ? 1 : 0));
  recording.add(keys::kLossScale, Tensor::scalar(result.loss_scale));
  for (const std::vector<int>& members : rank_.table.groups()) {
    for (const int tensor : members) {
      recording.add_owned(keys::reduced_grad(rank_.table.tensors()[tensor].spec.name), tensor,
                          slice(gradients_.shard(), rank_.shard.tensors[tensor]), result.loss_scale);
    }
  }
}

void Trainer::record_state(Recording& recording, bool with_optimizer_state) {
  recording.add_weights(weights_);
  optimizer_.record_state(recording, with_optimizer_state);
}

}  // namespace lockstep::engine
