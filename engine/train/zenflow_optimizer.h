// Carries out ZenFlow's steps on one rank's shard. The selected columns have a compact copy of their state,
// which the device updates. The host sums and updates whole rows; what it does to selected columns is never
// used, and is overwritten when they are handed back.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "engine/model/rows.h"
#include "engine/train/recording.h"
#include "engine/train/update_site.h"
#include "engine/train/zenflow_clock.h"

namespace lockstep::engine {

using AdamState = std::array<Span, 3>;  // Masters, and the two moments.

class ZenFlowOptimizer {
 public:
  // Gives the host's state of a stretch of the Shard.
  using StateOf = std::function<AdamState(int group, Interval place)>;

  ZenFlowOptimizer(Rank& rank, UpdateSite& site, const StateOf& state_of);

  // Whether the caller must give the step to come to plain Adam. step() then only counts it.
  bool warms_up() const { return clock_.warms_up(); }
  // Scores the columns, if the step needs that. The host must wait for compute before step().
  void measure();
  // `recording` may be null.
  void step(double gradient_scale, Recording* recording);

  // Records the sums and counts, and makes the host's masters and moments whole. It publishes nothing.
  void record_state(Recording& recording);
  // The same, for a checkpoint, which takes the sums from sums().
  void save(RankState& state);
  // Once the host's masters and moments, the sums and the published weights are filled in.
  void restore(const Checkpoint& checkpoint);
  Span sums(int tensor) const {
    return sums_[0].slice(sum_offsets_.at(tensor), rank_.shard.tensors[tensor].size());
  }

 private:
  using Member = ZenFlowClock::Member;

  // The rank's part of a member, which is not empty.
  struct Part {
    const Member& member;
    const ParameterGroup& group;
    Interval place;  // In the Shard.
    StretchShape shape;
    AdamState state;
    Interval columns;  // Among the selected columns of all parts.
    Interval compact;
    int64_t sum_offset;

    bool has_unselected() const { return columns.size() < shape.width; }
    Span sum(const Span& sums, Interval chunk) const {
      return sums.slice(sum_offset + chunk.begin - place.begin, chunk.size());
    }
  };

  void settle();
  void hand_back();
  void take_selected();
  void update_selected(double gradient_scale);
  void accumulate(const ZenFlowClock::Tick& tick, double gradient_scale);
  void publish_unselected();
  double rate_of(const Part& part) const;
  // Appends ColumnAdamStep's operand for these columns.
  void add_corrections(const Part& part, std::span<const int64_t> columns, std::vector<double>& to) const;

  Rank& rank_;
  UpdateSite& site_;
  ZenFlowClock clock_;
  std::vector<Part> parts_;
  std::vector<int64_t> sum_offsets_;  // By tensor.
  bool has_selection_ = false;
  bool has_sums_ = false;
  bool has_unpublished_ = false;

  Span scores_;
  Tensor fetched_scores_;
  std::array<Span, 2> columns_;      // By Memory.
  std::array<Span, 2> corrections_;  // By Memory: of all selected columns, and of one part's columns.
  Span compact_gradient_;
  AdamState compact_;  // It is `parked_` if the selected columns' state is offloaded.
  AdamState parked_;   // On the host.
  std::vector<Window> windows_;
  std::array<Span, 2> sums_;  // This window's first. Under overlap, the worker may be reading the other.
};

}  // namespace lockstep::engine
