#include "engine/train/zenflow_optimizer.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "engine/kernels/element_math.h"
#include "engine/train/rates.h"

namespace lockstep::engine {
namespace {

Rows as_rows(const Span& span) { return {span, span.count, 1}; }

Tensor as_list(const std::vector<int64_t>& values) { return Tensor::from(values, {std::ssize(values)}); }

}  // namespace

ZenFlowOptimizer::ZenFlowOptimizer(Rank& rank, UpdateSite& site, const StateOf& state_of)
    : rank_(rank), site_(site), clock_(rank.setup, rank.setup.recipe.zenflow.value()) {
  LOCKSTEP_CHECK(rank.setup.plan.stage > 0 && rank.state_memory() == kHostMemory);
  Interval columns;
  Interval compact;
  int64_t sum_count = 0;
  int64_t widest = 0;
  int64_t largest = 0;
  for (const Member& member : clock_.members()) {
    const Interval owned = rank.table.owned(member.tensor, rank.index);
    const Interval own{std::max(owned.begin, member.elements.begin),
                       std::min(owned.end, member.elements.end)};
    if (own.size() <= 0) continue;
    const Interval place{rank.shard_offset(member.tensor, own.begin),
                         rank.shard_offset(member.tensor, own.end)};
    const StretchShape shape{member.width(), own.begin % member.width()};
    columns = {columns.end, columns.end + std::ssize(member.selected)};
    compact = {compact.end, compact.end + rows_of(shape, place.size()) * columns.size()};
    const int group = rank.table.tensors()[member.tensor].group;
    parts_.push_back({member, rank.setup.recipe.groups[group], place, shape, state_of(group, place), columns,
                      compact, sum_count});
    sum_count += place.size();
    widest = std::max(widest, shape.width);
    largest = std::max(largest, compact.size());
  }

  sum_offsets_.resize(rank.table.tensors().size());
  for (int64_t offset = 0; const int tensor : clock_.tensors())
    sum_offsets_[tensor] = std::exchange(offset, offset + rank.shard.tensors[tensor].size());

  Scheduler& scheduler = rank.scheduler;
  scores_ = scheduler.allocate("ZenFlow workspace", DType::kF64, clock_.column_count());
  compact_gradient_ = scheduler.allocate("ZenFlow workspace", site.gradient({}).dtype, largest);
  for (const Memory memory : {kDeviceMemory, kHostMemory}) {
    columns_[memory] = scheduler.allocate("ZenFlow workspace", DType::kI64, columns.end, memory);
    corrections_[memory] = scheduler.allocate("ZenFlow workspace", rank.wide(),
                                              2 * (memory == kHostMemory ? widest : columns.end), memory);
  }
  for (size_t i = 0; i < compact_.size(); ++i) {
    const DType dtype = i == 0 ? rank.types.master : rank.types.state;
    parked_[i] = scheduler.allocate("selected columns", dtype, compact.end, kHostMemory);
    compact_[i] = rank.setup.plan.offload_selected
                      ? parked_[i]
                      : scheduler.allocate("selected columns", dtype, compact.end);
    windows_.emplace_back(scheduler, as_rows(compact_[i]), largest);
  }
  const auto allocate_sums = [&] {
    return scheduler.allocate("gradient sums", rank.wide(), sum_count, kHostMemory);
  };
  sums_[0] = allocate_sums();
  sums_[1] = rank.setup.recipe.zenflow.value().overlap ? allocate_sums() : sums_[0];
}

// Each element has one owner, so the sum over all ranks counts it once.
void ZenFlowOptimizer::measure() {
  if (!clock_.needs_scores()) return;
  Scheduler& scheduler = rank_.scheduler;
  scheduler.compute(Zero{scores_});
  for (const Part& part : parts_) {
    if (part.member.is_matrix)
      scheduler.compute(
          SumMagnitudes{site_.gradient(part.place), slice(scores_, part.member.scores), part.shape});
  }
  scheduler.communicate(AllReduce{scores_});
  fetched_scores_ = Tensor(DType::kF64, {scores_.count});
  scheduler.compute(Download{scores_, fetched_scores_});
}

// Selected columns are published after the others, whose copy overwrites them. But unless the step awaits
// the host, they go before the sums, which the next step need not wait for.
void ZenFlowOptimizer::step(double gradient_scale, Recording* recording) {
  const bool warm_up = warms_up();
  if (clock_.selects()) hand_back();
  const ZenFlowClock::Tick tick = clock_.advance(
      clock_.needs_scores() ? fetched_scores_.values() : std::vector<double>(), gradient_scale);
  if (recording != nullptr && rank_.index == 0) {
    recording->add(keys::kZenFlowBoundary, Tensor::scalar(tick.boundary ? 1 : 0));
    for (const auto& [tensor, columns] : clock_.by_tensor(&Member::selected)) {
      const ParameterSpec& spec = rank_.table.tensors()[tensor].spec;
      if (!warm_up && spec.shape.size() > 1)
        recording->add(keys::zenflow_columns(spec.name), as_list(columns));
    }
  }
  if (warm_up) return;

  if (tick.selects) take_selected();
  if (tick.boundary && std::exchange(has_unpublished_, !tick.awaited) && !tick.awaited) publish_unselected();
  if (!tick.awaited) update_selected(gradient_scale);
  accumulate(tick, gradient_scale);
  if (tick.awaited) update_selected(gradient_scale);
}

void ZenFlowOptimizer::hand_back() {
  if (!has_selection_) return;
  for (size_t i = 0; i < compact_.size(); ++i) {
    if (compact_[i].memory == kDeviceMemory) rank_.scheduler.transfer(compact_[i], parked_[i]);
    for (const Part& part : parts_) {
      rank_.scheduler.run_at(
          kHostMemory, ScatterColumns{slice(parked_[i], part.compact),
                                      slice(columns_[kHostMemory], part.columns), part.state[i], part.shape});
    }
  }
}

void ZenFlowOptimizer::take_selected() {
  has_selection_ = true;
  Scheduler& scheduler = rank_.scheduler;
  std::vector<int64_t> columns;
  for (const Part& part : parts_)
    columns.insert(columns.end(), part.member.selected.begin(), part.member.selected.end());
  for (const Memory memory : {kDeviceMemory, kHostMemory})
    scheduler.run_at(memory, Upload{as_list(columns), columns_[memory]});
  for (size_t i = 0; i < compact_.size(); ++i) {
    for (const Part& part : parts_) {
      scheduler.run_at(kHostMemory, GatherColumns{part.state[i], slice(columns_[kHostMemory], part.columns),
                                                  slice(parked_[i], part.compact), part.shape});
    }
    if (compact_[i].memory == kDeviceMemory) scheduler.transfer(parked_[i], compact_[i]);
  }
}

void ZenFlowOptimizer::update_selected(double gradient_scale) {
  Scheduler& scheduler = rank_.scheduler;
  std::vector<double> corrections;
  for (const Part& part : parts_) add_corrections(part, part.member.selected, corrections);
  scheduler.compute(
      Upload{Tensor::from(corrections, {std::ssize(corrections)}), corrections_[kDeviceMemory]});
  for (const Part& part : parts_) {
    if (part.compact.size() == 0) continue;
    const Span columns = slice(columns_[kDeviceMemory], part.columns);
    const Span gradient = compact_gradient_.first(part.compact.size());
    AdamState state;
    for (size_t i = 0; i < state.size(); ++i)
      state[i] = windows_[i].update(as_rows(compact_[i]).of(part.compact)).span;
    scheduler.compute(GatherColumns{site_.gradient(part.place), columns, gradient, part.shape});
    scheduler.compute(
        ColumnAdamStep{gradient,
                       state[0],
                       state[1],
                       state[2],
                       corrections_[kDeviceMemory].slice(2 * part.columns.begin, 2 * columns.count),
                       {columns.count},
                       adam_settings(part.group, rate_of(part), gradient_scale, 1)});
    for (Window& window : windows_) window.flush();

    const Memory memory = rank_.weight_memory();
    const Span masters = memory == kHostMemory ? slice(parked_[0], part.compact) : state[0];
    if (memory == kHostMemory && compact_[0].memory == kDeviceMemory) scheduler.transfer(state[0], masters);
    scheduler.run_at(memory, ScatterColumns{masters, slice(columns_[memory], part.columns),
                                            site_.published(part.place), part.shape});
  }
}

// From the shard's end, as the next backward pass overwrites the gradient in that order.
void ZenFlowOptimizer::accumulate(const ZenFlowClock::Tick& tick, double gradient_scale) {
  Scheduler& scheduler = rank_.scheduler;
  for (auto part = parts_.rbegin(); part != parts_.rend(); ++part) {
    if (!part->has_unselected()) continue;
    const int64_t width = part->shape.width;
    const Span corrections = corrections_[kHostMemory].first(2 * width);
    if (tick.boundary) {
      std::vector<int64_t> all(width);
      std::iota(all.begin(), all.end(), 0);
      std::vector<double> values;
      add_corrections(*part, all, values);
      scheduler.in_background(Upload{Tensor::from(values, {2 * width}), corrections});
    }
    const AdamSettings adam =
        adam_settings(part->group, rate_of(*part), 1 / static_cast<double>(tick.summed), 1);
    for (const Interval chunk : site_.chunks(part->place)) {
      const Span gradient = site_.download(chunk);
      const Span sum = part->sum(sums_[0], chunk);
      // To descend at a negative rate is to add.
      scheduler.run_at(kHostMemory, tick.summed == 1 ? Kernel(Copy{gradient, sum, gradient_scale})
                                                     : Kernel(Descend{gradient, sum, -gradient_scale}));
      if (!tick.boundary) continue;
      const int64_t offset = chunk.begin - part->place.begin;
      const auto state = [&](int i) { return part->state[i].slice(offset, chunk.size()); };
      scheduler.in_background(ColumnAdamStep{sum,
                                             state(0),
                                             state(1),
                                             state(2),
                                             corrections,
                                             {width, (part->shape.first_column + offset) % width},
                                             adam});
      scheduler.in_background(site_.rounding(chunk));
      if (tick.awaited) site_.publish(chunk);
    }
  }
  has_sums_ = !tick.boundary;
  if (tick.boundary) std::swap(sums_[0], sums_[1]);
}

void ZenFlowOptimizer::publish_unselected() {
  for (const Part& part : parts_) {
    if (part.has_unselected()) site_.publish(part.place);
  }
}

// The clock has already advanced.
double ZenFlowOptimizer::rate_of(const Part& part) const {
  return learning_rate(rank_.setup.recipe.schedule, part.group, clock_.step() - 1);
}

void ZenFlowOptimizer::add_corrections(const Part& part, std::span<const int64_t> columns,
                                       std::vector<double>& to) const {
  const double rate = rate_of(part);
  std::map<int64_t, AdamSettings> by_count;  // Columns share a few counts.
  const size_t first = to.size();
  to.resize(first + 2 * columns.size());
  for (size_t i = 0; i < columns.size(); ++i) {
    const auto [entry, fresh] = by_count.try_emplace(part.member.updates[columns[i]]);
    if (fresh) entry->second = adam_settings(part.group, rate, 1, entry->first);
    to[first + i] = entry->second.step_size;
    to[first + columns.size() + i] = entry->second.second_correction;
  }
}

void ZenFlowOptimizer::settle() {
  Scheduler& scheduler = rank_.scheduler;
  hand_back();
  if (has_sums_) {
    for (const Part& part : parts_) {
      scheduler.run_at(
          kHostMemory,
          ScatterColumns{
              {}, slice(columns_[kHostMemory], part.columns), part.sum(sums_[0], part.place), part.shape});
    }
  } else {
    scheduler.run_at(kHostMemory, Zero{sums_[0]});
  }
}

void ZenFlowOptimizer::record_state(Recording& recording) {
  settle();
  for (const auto& [tensor, updates] : clock_.by_tensor(&Member::updates)) {
    const std::string& name = rank_.table.tensors()[tensor].spec.name;
    if (rank_.index == 0) recording.add(keys::state(keys::kUpdates, name), as_list(updates));
    recording.add_owned(keys::state(keys::kAccumulated, name), tensor, sums(tensor));
  }
}

void ZenFlowOptimizer::save(RankState& state) {
  settle();
  if (rank_.index == 0) clock_.save(rank_.table, state);
}

// Unselected masters move only at a boundary, so rounding them gives what the last one left to be published.
// If it left nothing, they are published already, and publishing them again changes no bit.
void ZenFlowOptimizer::restore(const Checkpoint& checkpoint) {
  clock_.restore(rank_.table, checkpoint);
  const ZenFlow& settings = rank_.setup.recipe.zenflow.value();
  if (clock_.step() > settings.warm_up_steps) take_selected();
  has_sums_ = checkpoint.manifest().counters.window_steps > 0;
  has_unpublished_ = settings.overlap;
  for (const Part& part : parts_) {
    if (has_unpublished_) rank_.scheduler.run_at(kHostMemory, site_.rounding(part.place));
  }
}

}  // namespace lockstep::engine
