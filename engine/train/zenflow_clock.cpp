#include "engine/train/zenflow_clock.h"

#include <algorithm>
#include <numeric>

#include "engine/train/rates.h"

namespace lockstep::engine {
namespace {

// For each member of a tensor in turn: the vote's K and N, each column's count of updates, and the selected
// columns.
constexpr const char* kClockKind = "zenflow_clock";

int64_t share_of(int64_t count, double ratio) {
  return static_cast<int64_t>(ratio * static_cast<double>(count));
}

std::span<const double> scores_of(const ZenFlowClock::Member& member, std::span<const double> scores) {
  return scores.subspan(member.scores.begin, member.width());
}

void select(std::vector<int64_t>& selected, std::span<const double> scores) {
  std::vector<int64_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return scores[a] > scores[b]; });
  std::copy_n(order.begin(), selected.size(), selected.begin());
  std::sort(selected.begin(), selected.end());
}

}  // namespace

ZenFlowClock::ZenFlowClock(const Setup& setup, const ZenFlow& settings) : settings_(settings) {
  for (size_t group = 0; group < setup.recipe.groups.size(); ++group) {
    if (!is_adam(setup.recipe.groups[group])) continue;
    for (const int tensor : setup.table.groups()[group])
      add_members(tensor, setup.table.tensors()[tensor].spec.shape);
  }
}

void ZenFlowClock::add_members(int tensor, const Shape& shape) {
  tensors_.push_back(tensor);
  const bool is_matrix = shape.size() > 1;
  const int64_t width = is_matrix ? shape.back() : 1;
  const int64_t fewest = !is_matrix || (settings_.topk_ratio > 0 && width > 0) ? 1 : 0;
  const int64_t selected = std::max(fewest, share_of(width, settings_.topk_ratio));
  const int64_t stacked = is_matrix ? element_count({shape.begin(), shape.end() - 2}) : 1;
  for (int64_t index = 0; index < stacked; ++index) {
    members_.push_back({tensor,
                        Interval{0, element_count(shape)}.part(index, stacked),
                        is_matrix,
                        {column_count(), column_count() + width},
                        std::vector<int64_t>(selected),
                        std::vector<int64_t>(width)});
  }
}

std::map<int, std::vector<int64_t>> ZenFlowClock::by_tensor(std::vector<int64_t> Member::*list) const {
  std::map<int, std::vector<int64_t>> lists;
  for (const int tensor : tensors_) lists.try_emplace(tensor);
  for (const Member& member : members_) {
    std::vector<int64_t>& joined = lists[member.tensor];
    joined.insert(joined.end(), (member.*list).begin(), (member.*list).end());
  }
  return lists;
}

bool ZenFlowClock::divides_selection(int64_t step) const {
  return settings_.select_interval > 0 && step % settings_.select_interval == 0;
}

bool ZenFlowClock::selects() const {
  return step_ == settings_.warm_up_steps || (!warms_up() && divides_selection(step_));
}

ZenFlowClock::Tick ZenFlowClock::advance(std::span<const double> scores, double scale) {
  const int64_t window = settings_.update_interval;
  const bool closes = warms_up() || divides_selection(step_ + 1);
  Tick tick{.selects = selects(), .summed = ++summed_};
  tick.boundary = closes || (window > 0 ? (step_ + 1 - settings_.warm_up_steps) % window == 0 : voted_);
  tick.awaited = closes || (tick.boundary && !settings_.overlap);
  for (Member& member : members_) {
    if (tick.selects && member.is_matrix) select(member.selected, scores_of(member, scores));
    if (tick.boundary) {
      for (int64_t& count : member.updates) ++count;
    } else {
      for (const int64_t column : member.selected) ++member.updates[column];
    }
  }
  if (window == 0 && !warms_up()) voted_ = vote(scores, scale);
  if (tick.boundary) summed_ = 0;
  ++step_;
  return tick;
}

bool ZenFlowClock::vote(std::span<const double> scores, double scale) {
  ballots_ = voted_ ? 1 : ballots_ + 1;
  int64_t matrices = 0;
  int64_t votes = 0;
  for (Member& member : members_) {
    if (!member.is_matrix) continue;
    if (voted_) member.selected_weight = member.other_weight = 0;
    const std::span<const double> own = scores_of(member, scores);
    double selected = 0;
    double others = 0;
    for (int64_t column = 0, next = 0; column < member.width(); ++column) {
      const bool is_selected = next < std::ssize(member.selected) && member.selected[next] == column;
      (is_selected ? selected : others) += own[column];
      next += is_selected ? 1 : 0;
    }
    member.selected_weight += scale * selected / settings_.topk_ratio;
    member.other_weight += scale * others / (1 - settings_.topk_ratio);
    ++matrices;
    if (member.other_weight >= member.selected_weight / static_cast<double>(ballots_)) ++votes;
  }
  return votes >= share_of(matrices, settings_.auto_ratio);
}

void ZenFlowClock::save(const TensorTable& table, RankState& state) const {
  state.counters.window_steps = summed_;
  state.counters.ballots = ballots_;
  state.counters.voted = voted_;
  std::map<int, std::vector<double>> lists;
  for (const Member& member : members_) {
    std::vector<double>& list = lists[member.tensor];
    list.insert(list.end(), {member.selected_weight, member.other_weight});
    list.insert(list.end(), member.updates.begin(), member.updates.end());
    list.insert(list.end(), member.selected.begin(), member.selected.end());
  }
  for (const auto& [tensor, list] : lists)
    state.tensors[saved_key(kClockKind, table.tensors()[tensor].spec.name)] =
        Tensor::from(list, {std::ssize(list)});
}

void ZenFlowClock::restore(const TensorTable& table, const Checkpoint& checkpoint) {
  const Counters& counters = checkpoint.manifest().counters;
  step_ = counters.applied_updates;
  summed_ = counters.window_steps;
  ballots_ = counters.ballots;
  voted_ = counters.voted;
  for (auto member = members_.begin(); member != members_.end();) {
    const int tensor = member->tensor;
    const auto end =
        std::find_if(member, members_.end(), [&](const Member& m) { return m.tensor != tensor; });
    const int64_t count = (end - member) * (2 + member->width() + std::ssize(member->selected));
    const std::vector<double> list =
        checkpoint.read_shared(kClockKind, table.tensors()[tensor].spec.name, count).values();
    for (auto next = list.begin(); member != end; ++member) {
      member->selected_weight = *next++;
      member->other_weight = *next++;
      for (int64_t& updates : member->updates) updates = static_cast<int64_t>(*next++);
      for (int64_t& column : member->selected) column = static_cast<int64_t>(*next++);
    }
  }
}

}  // namespace lockstep::engine
