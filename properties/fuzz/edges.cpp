#include "properties/fuzz/edges.h"

#include <algorithm>
#include <cmath>

#include "engine/train/buckets.h"
#include "oracles/model_oracle.h"

namespace lockstep::properties::fuzz {
namespace {

using O = const Observation&;
using engine::LogicalTensor;
using engine::StepResult;

template <typename Items, typename Predicate>
bool any(const Items& items, Predicate predicate) {
  return std::any_of(items.begin(), items.end(), predicate);
}

// `predicate` takes a tensor, and the number of ranks that own part of it; 0 if nothing is sharded.
template <typename Predicate>
bool any_tensor(O o, Predicate predicate) {
  const engine::TensorTable& table = o.setup.table;
  for (int i = 0; i < std::ssize(table.tensors()); ++i) {
    if (predicate(table.tensors()[i], table.placement_of(i).parts == 1 ? 0 : std::ssize(table.pieces(i))))
      return true;
  }
  return false;
}

// A rule on this step and the next.
template <typename Predicate>
bool any_two_steps(O o, Predicate predicate) {
  return std::adjacent_find(o.steps.begin(), o.steps.end(), predicate) != o.steps.end();
}

bool under_muon(O o, const LogicalTensor& tensor) {
  return tensor.trainable() && o.setup.recipe.groups[tensor.group].optimizer == Optimizer::kMuon;
}

bool has_idle_rank(O o) {
  for (int rank = 0; rank < o.setup.plan.ranks; ++rank) {
    const std::vector<engine::Interval> groups = engine::Shard(o.setup.table, rank).groups;
    if (any(groups, [](engine::Interval group) { return group.size() == 0; })) return true;
  }
  return false;
}

int64_t bucket_count(O o) { return std::ssize(engine::gradient_buckets(o.setup.table, o.setup.plan, 0)); }

bool clips(O o, bool active) {
  const double limit = o.setup.recipe.clip;
  return limit > 0 &&
         any(o.steps, [&](const StepResult& s) { return !s.skipped && (s.grad_norm > limit) == active; });
}

bool has_finite_shard(const engine::TensorTable& table, const MemorySnapshot& record) {
  std::vector<bool> finite(table.ranks(), true);
  for (int i = 0; i < std::ssize(table.tensors()); ++i) {
    const auto gradient = record.find(0, keys::reduced_grad(table.tensors()[i].spec.name));
    if (!gradient) continue;
    const std::vector<double> values = gradient->values();
    for (const engine::Piece& piece : table.pieces(i)) {
      const std::span<const double> part = std::span(values).subspan(piece.range.begin, piece.range.size());
      if (any(part, [](double value) { return !std::isfinite(value); })) finite[piece.rank] = false;
    }
  }
  return any(finite, std::identity());
}

int64_t applied_updates(O o) {
  return std::count_if(o.steps.begin(), o.steps.end(), [](const StepResult& s) { return !s.skipped; });
}

// A rule on how many tokens chose each expert of a layer, in one step.
template <typename Predicate>
bool any_load(O o, Predicate predicate) {
  return any(o.steps, [&](const StepResult& step) { return any(step.expert_load, predicate); });
}

bool starves_a_rank(O o, const std::vector<int64_t>& load) {
  for (int position = 0; position < o.setup.table.expert_positions(); ++position) {
    const engine::Interval held = o.setup.table.experts_at(position);
    if (held.size() > 0 &&
        !any(std::span(load).subspan(held.begin, held.size()), [](int64_t n) { return n > 0; }))
      return true;
  }
  return false;
}

int64_t stretch_length(O o) {
  return engine::TokenLimits(o.setup).stretch_team_rows / o.setup.plan.micro_batch_size;
}

bool cuts_a_zenflow_row(O o) {
  const engine::TensorTable& table = o.setup.table;
  for (int i = 0; o.setup.recipe.zenflow && i < std::ssize(table.tensors()); ++i) {
    const LogicalTensor& t = table.tensors()[i];
    if (t.trainable() && !under_muon(o, t) && t.spec.shape.size() > 1 &&
        any(table.pieces(i),
            [&](const engine::Piece& piece) { return piece.range.begin % t.spec.shape.back() != 0; }))
      return true;
  }
  return false;
}

// The last step before the restart, if the run got past it.
const StepResult* saved_step(O o) {
  return o.restart && o.restart->step < std::ssize(o.steps) ? &o.steps[o.restart->step - 1] : nullptr;
}

// clang-format off
constexpr Edge kEdges[] = {
    {"straddling-matrix", [](O o) { return o.setup.plan.stage < 3 && any_tensor(o,
        [](const LogicalTensor& t, int64_t owners) { return t.spec.shape.size() > 1 && owners > 1; }); }},
    {"straddling-muon-matrix", [](O o) { return o.setup.plan.stage < 3 && any_tensor(o,
        [&](const LogicalTensor& t, int64_t owners) { return under_muon(o, t) && owners > 1; }); }},
    {"gathered-weights", [](O o) { return any(o.setup.table.blocks(),
        [](const engine::Block& block) { return !block.resident; }); }},
    {"gathered-muon-matrix", [](O o) { return any_tensor(o, [&](const LogicalTensor& t, int64_t) {
        return under_muon(o, t) && !o.setup.table.blocks()[t.block].resident; }); }},
    {"gathered-frozen-weight", [](O o) { return any_tensor(o, [&](const LogicalTensor& t, int64_t) {
        return !t.trainable() && !o.setup.table.blocks()[t.block].resident; }); }},
    {"padded-shard", [](O o) { return o.setup.plan.stage == 3 && any_tensor(o,
        [&](const LogicalTensor& t, int64_t owners) { return owners > 0 && t.count % o.setup.plan.ranks != 0; }); }},
    {"shard-all-padding", [](O o) { return o.setup.plan.stage == 3 && any_tensor(o,
        [&](const LogicalTensor&, int64_t owners) { return owners > 0 && owners < o.setup.plan.ranks; }); }},
    {"empty-partition", has_idle_rank},
    {"zero-sized-parameter", [](O o) { return any_tensor(o,
        [](const LogicalTensor& t, int64_t) { return t.trainable() && t.count == 0; }); }},
    {"trailing-empty-parameter", [](O o) { return any(o.setup.table.groups(),
        [&](const std::vector<int>& group) { return o.setup.table.tensors()[group.back()].count == 0; }); }},
    {"unused-parameter", [](O o) { return !o.setup.table.units().back().blocks.empty(); }},
    {"frozen-parameter", [](O o) { return any_tensor(o,
        [](const LogicalTensor& t, int64_t) { return !t.trainable(); }); }},
    {"sharded-tied-weights", [](O o) { return o.setup.model.tied_head && o.setup.table.placements()[0].parts > 1; }},
    {"three-buckets-overlapped", [](O o) {
        return o.setup.plan.overlap_comm && o.setup.plan.ranks > 1 && bucket_count(o) >= 3; }},
    {"uneven-label-counts", [](O o) { return any(o.facts,
        [](const StepFacts& f) { return f.fewest_labels < f.most_labels; }); }},
    {"micro-batch-without-labels", [](O o) { return any(o.facts,
        [](const StepFacts& f) { return f.fewest_labels == 0 && f.most_labels > 0; }); }},
    {"update-without-labels", [](O o) { return any(o.facts, [](const StepFacts& f) { return f.most_labels == 0; }); }},
    {"clipping-active", [](O o) { return clips(o, true); }},
    {"clipping-inactive", [](O o) { return clips(o, false); }},
    {"clipping-both-ways", [](O o) { return clips(o, true) && clips(o, false); }},
    {"update-after-overflow", [](O o) { return any_two_steps(o,
        [](const StepResult& a, const StepResult& b) { return a.skipped && !b.skipped; }); }},
    {"overflow-after-update", [](O o) { return any_two_steps(o,
        [](const StepResult& a, const StepResult& b) { return !a.skipped && b.skipped; }); }},
    {"overflow-in-some-shards", [](O o) { return any(o.facts,
        [](const StepFacts& f) { return f.overflows_in_some_shards; }); }},
    {"loss-scale-grows", [](O o) { return any_two_steps(o,
        [](const StepResult& a, const StepResult& b) { return a.loss_scale < b.loss_scale; }); }},
    {"rate-past-warm-up", [](O o) { return o.setup.recipe.schedule.kind != Schedule::Kind::kConstant &&
        applied_updates(o) > o.setup.recipe.schedule.warmup_steps + 1; }},
    {"idle-expert", [](O o) { return any_load(o,
        [](const auto& load) { return any(load, [](int64_t n) { return n == 0; }); }); }},
    {"all-tokens-on-one-expert", [](O o) { return any_load(o, [](const auto& load) {
        return load.size() > 1 && std::count(load.begin(), load.end(), 0) + 1 == std::ssize(load); }); }},
    {"rank-without-tokens", [](O o) { return any_load(o, [&](const auto& load) { return starves_a_rank(o, load); }); }},
    {"uneven-experts", [](O o) { return o.setup.model.experts.count % o.setup.table.expert_positions() != 0; }},
    {"weight-parallel-expert-cut", [](O o) { return any_tensor(o, [&](const LogicalTensor& t, int64_t owners) {
        return owners > 1 && o.setup.table.placements()[t.placement].weight_parallel; }); }},
    {"dropped-assignment", [](O o) { return any(o.steps, [](const StepResult& s) { return s.dropped > 0; }); }},
    {"choice-flipped-by-rounding", [](O o) { return any(o.report.quantities, [](const auto& quantity) {
        return quantity.first == oracles::quantities::kChoices && quantity.second.worst_error > 0; }); }},
    {"uneven-sequence-pieces", [](O o) { return stretch_length(o) % o.setup.plan.sequence_parallel_size != 0; }},
    {"empty-sequence-piece", [](O o) { return stretch_length(o) < o.setup.plan.sequence_parallel_size; }},
    {"more-ranks-than-heads", [](O o) { return o.setup.plan.sequence_parallel_size > o.setup.model.head_count; }},
    {"shared-key-head", [](O o) { return o.setup.plan.sequence_parallel_size > o.setup.model.kv_head_count &&
        o.setup.model.head_count > o.setup.model.kv_head_count; }},
    {"three-offloaded-stretches", [](O o) {
        return o.setup.plan.fpdt_offload && o.setup.sample_length > 2 * stretch_length(o); }},
    {"window-across-stretches", [](O o) {
        return !o.setup.model.sliding_windows.empty() && o.setup.sample_length > stretch_length(o); }},
    {"offloaded-muon-matrix", [](O o) { return o.setup.plan.offload_optimizer && any_tensor(o,
        [&](const LogicalTensor& t, int64_t) { return under_muon(o, t); }); }},
    {"weights-fetched-from-host", [](O o) { return o.setup.plan.offload_parameters && any(o.setup.table.blocks(),
        [](const engine::Block& block) { return !block.resident; }); }},
    {"zenflow-row-cut", cuts_a_zenflow_row},
    {"zenflow-reselection", [](O o) { const auto& z = o.setup.recipe.zenflow;
        return z && z->select_interval > z->warm_up_steps && applied_updates(o) > z->select_interval; }},
    {"zenflow-stale-weights", [](O o) { return o.setup.recipe.zenflow && o.setup.recipe.zenflow->overlap &&
        std::count_if(o.facts.begin(), o.facts.end(), [](const StepFacts& f) { return f.closes_window; }) > 1; }},
    {"zenflow-overflow", [](O o) { return o.setup.recipe.zenflow && any_two_steps(o,
        [](const StepResult& a, const StepResult& b) { return a.skipped != b.skipped; }); }},
    {"saved-in-zenflow-window", [](O o) { return o.setup.recipe.zenflow && saved_step(o) != nullptr &&
        !saved_step(o)->skipped && !o.facts[o.restart.value().step - 1].closes_window; }},
    {"saved-after-overflow", [](O o) { return saved_step(o) != nullptr && saved_step(o)->skipped; }},
    {"resumed-batch-uneven", [](O o) {
        return saved_step(o) != nullptr && o.setup.batch_size % o.restart.value().ranks.value_or(1) != 0; }},
    {"over-100-ranks", [](O o) { return o.setup.plan.ranks > 100; }},
};
// clang-format on

}  // namespace

StepFacts::StepFacts(const engine::Setup& setup, const MemorySnapshot& record) {
  for (int64_t index = 0; index < setup.plan.micro_batches; ++index) {
    for (int rank = 0; rank < setup.plan.ranks; rank += setup.plan.sequence_parallel_size) {
      const double labels = record.tensors(rank).at(keys::loss_weight(index)).item();
      fewest_labels = std::min(fewest_labels, labels);
      most_labels = std::max(most_labels, labels);
    }
  }
  const std::optional<Tensor> boundary = record.find(0, keys::kZenFlowBoundary);
  closes_window = boundary && boundary->item() != 0;
  overflows_in_some_shards = !setup.evaluated_samples && record.tensors(0).at(keys::kSkipped).item() != 0 &&
                             setup.table.placements()[0].parts > 1 && has_finite_shard(setup.table, record);
}

std::span<const Edge> edges() { return kEdges; }

}  // namespace lockstep::properties::fuzz
