#include "engine/train/batches.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lockstep::engine {
namespace {

constexpr int64_t kRequestCount = 3;

int64_t load_count(const ExpertSpec& experts) {
  return experts.layers.empty()
             ? 0
             : std::count(experts.layers.begin(), experts.layers.end(), true) * experts.count + 1;
}

double count_labels(std::span<const int64_t> targets) {
  return static_cast<double>(std::ssize(targets) - std::count(targets.begin(), targets.end(), kIgnoredLabel));
}

}  // namespace

Batches::Batches(Rank& rank, int64_t squared_parts)
    : rank_(rank),
      plan_(rank.setup.plan),
      rows_(TokenLimits(rank.setup).rows),
      loads_(load_count(rank.setup.model.experts)),
      ids_(rank.scheduler.allocate("tokens", DType::kI64, plan_.micro_batches * rows_)),
      targets_(rank.scheduler.allocate("tokens", DType::kI64, ids_.count)),
      label_count_(rank.scheduler.allocate("loss workspace", DType::kF64, 1)),
      loss_sums_(rank.scheduler.allocate("loss workspace", DType::kF64, plan_.micro_batches)),
      totals_(rank.scheduler.allocate("loss workspace", DType::kF64,
                                      1 + squared_parts + std::ssize(loads_) + kRequestCount)) {}

std::vector<MicroBatch> Batches::upload(Interval taken, const SampleSource& samples, Recording* recording) {
  const int64_t length = samples.length();
  const Team team = rank_.sequence_team();
  std::vector<int64_t> own_ids(ids_.count);
  std::vector<int64_t> own_targets(ids_.count, kIgnoredLabel);
  std::vector<MicroBatch> batches;
  for (int64_t index = 0; index < plan_.micro_batches; ++index) {
    const int64_t first =
        taken.begin + (index * plan_.data_ranks() + rank_.index / team.size) * plan_.micro_batch_size;
    const int64_t count = std::clamp<int64_t>(taken.end - first, 0, plan_.micro_batch_size);
    std::vector<int64_t> ids(count * length);
    std::vector<int64_t> labels(ids.size());
    std::vector<int64_t> targets(ids.size(), kIgnoredLabel);
    for (int64_t row = 0; row < count; ++row) {
      const std::span<int64_t> row_labels = std::span(labels).subspan(row * length, length);
      samples.read(first + row, std::span(ids).subspan(row * length, length), row_labels);
      std::copy(row_labels.begin() + 1, row_labels.end(), targets.begin() + row * length);
    }
    const TokenLayout layout(rank_.setup, team.index_of(rank_.index), count);
    int64_t row = index * rows_;
    const MicroBatch& batch = batches.emplace_back(
        MicroBatch{layout, ids_.slice(row, layout.rows), targets_.slice(row, layout.rows),
                   count_labels(targets), label_count_, loss_sums_.slice(index, 1)});
    for (const int64_t token : layout.tokens()) {
      own_ids[row] = ids[token];
      own_targets[row++] = targets[token];
    }
    if (recording == nullptr) continue;
    const int64_t recorded = leads() ? count : 0;
    recording->add(keys::input_ids(index),
                   Tensor::from(std::span(ids).first(recorded * length), {recorded, length}));
    recording->add(keys::labels(index),
                   Tensor::from(std::span(labels).first(recorded * length), {recorded, length}));
    recording->add(keys::loss_weight(index), Tensor::scalar(leads() ? batch.labels : 0));
  }
  Scheduler& scheduler = rank_.scheduler;
  scheduler.compute(Upload{Tensor::from(own_ids, {ids_.count}), ids_});
  scheduler.compute(Upload{Tensor::from(own_targets, {ids_.count}), targets_});
  scheduler.compute(Upload{Tensor::scalar(count_labels(own_targets)), label_count_});
  scheduler.communicate(AllReduce{label_count_});
  std::fill(loads_.begin(), loads_.end(), 0);
  return batches;
}

Tensor Batches::fetch(const Span& values) {
  Tensor host(DType::kF64, {values.count});
  rank_.scheduler.compute(Download{values, host});
  return host;
}

double Batches::labels_of_all_ranks() {
  const Tensor count = fetch(label_count_);
  rank_.scheduler.synchronize_compute();
  return count.item();
}

void Batches::count(int64_t index, const MicroBatch& batch, std::span<const Assignments> assignments,
                    Recording* recording) {
  if (!leads()) return;
  const ModelSpec& model = rank_.setup.model;
  const Shape shape = {batch.layout.samples * batch.layout.length, model.experts.per_token};
  auto load = loads_.begin();
  for (int64_t layer = 0; layer < std::ssize(assignments); ++layer) {
    if (!model.is_sparse(layer)) continue;
    const Assignments& own = assignments[layer];
    for (const int64_t expert : own.choices) ++load[expert];
    load += model.experts.count;
    loads_.back() += std::accumulate(own.drops.begin(), own.drops.end(), 0.0);
    if (recording == nullptr) continue;
    recording->add(keys::expert_choices(index, layer), Tensor::from(own.choices, shape));
    if (rank_.setup.recipe.expert_capacity_factor > 0)
      recording->add(keys::expert_drops(index, layer), Tensor::from(own.drops, shape));
  }
}

StepResult Batches::finish(std::span<const MicroBatch> batches, std::span<const Span> squared,
                           Recording* recording) {
  Scheduler& scheduler = rank_.scheduler;
  const int64_t first_load = 1 + std::ssize(squared);
  scheduler.compute(Sum{loss_sums_, totals_.first(1)});
  for (int64_t i = 0; i < std::ssize(squared); ++i)
    scheduler.compute(Sum{squared[i], totals_.slice(1 + i, 1), /*squares=*/true});
  std::vector<double> tallies = loads_;
  if (poll_) {
    const Requests own = poll_();
    for (const bool request : {own.stop, own.save, own.still_writing}) tallies.push_back(request ? 1 : 0);
  }
  const Span used = totals_.first(first_load + std::ssize(tallies));
  if (!tallies.empty())
    scheduler.compute(
        Upload{Tensor::from(tallies, {std::ssize(tallies)}), slice(used, {first_load, used.count})});
  scheduler.communicate(AllReduce{used});
  if (recording != nullptr) scheduler.communicate(AllReduce{loss_sums_, rank_.sequence_team()});
  const Tensor totals = fetch(used);
  const Tensor loss_sums = fetch(loss_sums_);
  StepResult result{.labels = labels_of_all_ranks()};

  const std::vector<double> sums = loss_sums.values();
  for (int64_t index = 0; recording != nullptr && leads() && index < plan_.micro_batches; ++index) {
    if (batches[index].labels > 0)
      recording->add(keys::loss(index), Tensor::scalar(sums[index] / batches[index].labels));
  }
  std::vector<double> total = totals.values();
  if (poll_) {
    const auto requests = total.end() - kRequestCount;
    result.requests = {requests[0] > 0, requests[1] > 0, requests[2] > 0};
    total.erase(requests, total.end());
  }
  result.loss_sum = total[0];
  result.loss = total[0] / result.labels;
  result.grad_norm = std::sqrt(std::accumulate(total.begin() + 1, total.begin() + first_load, 0.0));
  if (loads_.empty()) return result;
  const int64_t experts = rank_.setup.model.experts.count;
  for (auto load = total.begin() + first_load; load + 1 < total.end(); load += experts)
    result.expert_load.emplace_back(load, load + experts);
  result.dropped = static_cast<int64_t>(total.back());
  return result;
}

}  // namespace lockstep::engine
