// ZenFlow's decisions: which columns are selected, and which steps are boundaries. Every rank makes the same
// ones, for all tensors. docs/zenflow.md has the algorithm.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "engine/train/rank.h"
#include "engine/train/saved_state.h"

namespace lockstep::engine {

class ZenFlowClock {
 public:
  // A matrix that ZenFlow updates, alone in its tensor or one of a stack. A tensor with one axis counts as a
  // single column, which is always selected.
  struct Member {
    int tensor;
    Interval elements;  // Of the tensor.
    bool is_matrix;
    Interval scores;                // Its columns, among those of all members.
    std::vector<int64_t> selected;  // Ascending. Its length never changes.
    std::vector<int64_t> updates;   // By column.
    double selected_weight = 0;     // The vote's K and N.
    double other_weight = 0;

    int64_t width() const { return scores.size(); }
  };

  // What a step after the warm-up does, besides updating the selected columns.
  struct Tick {
    bool selects = false;
    bool boundary = false;
    bool awaited = false;  // A boundary whose update shows at once.
    int64_t summed = 0;    // Steps in the window so far, this one included.
  };

  ZenFlowClock(const Setup& setup, const ZenFlow& settings);

  const std::vector<int>& tensors() const { return tensors_; }
  // Each tensor's members' lists, end to end.
  std::map<int, std::vector<int64_t>> by_tensor(std::vector<int64_t> Member::*list) const;
  // In the order of their tensors.
  const std::vector<Member>& members() const { return members_; }
  int64_t column_count() const { return members_.empty() ? 0 : members_.back().scores.end; }

  // Of the step to come.
  int64_t step() const { return step_; }
  bool warms_up() const { return step_ < settings_.warm_up_steps; }
  bool selects() const;
  bool needs_scores() const { return selects() || (!warms_up() && settings_.update_interval == 0); }

  // Takes that step. If it needs them, `scores` times `scale` is each column's Σ|g|.
  Tick advance(std::span<const double> scores, double scale);

  void save(const TensorTable& table, RankState& state) const;
  void restore(const TensorTable& table, const Checkpoint& checkpoint);

 private:
  void add_members(int tensor, const Shape& shape);
  bool divides_selection(int64_t step) const;
  bool vote(std::span<const double> scores, double scale);

  const ZenFlow& settings_;
  std::vector<int> tensors_;
  std::vector<Member> members_;
  int64_t step_ = 0;
  int64_t summed_ = 0;
  int64_t ballots_ = 0;  // The vote's q.
  bool voted_ = false;   // For the step to come to be a boundary.
};

}  // namespace lockstep::engine
