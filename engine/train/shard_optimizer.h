// Updates the master values that one rank owns.
#pragma once

#include <optional>
#include <vector>

#include "engine/train/orthogonaliser.h"
#include "engine/train/zenflow_optimizer.h"

namespace lockstep::engine {

class ShardOptimizer {
 public:
  // The gradient is laid out as the rank's Shard. A step may overwrite it.
  ShardOptimizer(Rank& rank, const WeightStore& weights, const Span& gradient);

  // What the next step would take.
  double rate_of(const ParameterGroup& group) const;

  void reset();
  // Once the gradient is complete. The host must wait for compute between this and step().
  void prepare_step();
  // `recording` may be null.
  void step(double gradient_scale, Recording* recording);

  // The masters, unless the weights say it all.
  void record_state(Recording& recording, bool with_optimizer_state);

  // This rank's part of a tensor, for any kind that a checkpoint holds.
  Span values(std::string_view kind, int tensor) const;
  // Makes values() whole and current, and adds the rest of the state.
  void save(RankState& state);
  // Once values() are filled in.
  void restore(const Checkpoint& checkpoint);

 private:
  struct State {
    const char* kind;  // As traces name it.
    Span values;       // Laid out as the group's part of the Shard.
  };

  struct Group {
    const ParameterGroup& settings;
    Interval range;  // In the Shard.
    std::vector<State> states;
    std::optional<Orthogonaliser> orthogonaliser;

    // Empty if the group keeps no such state.
    Span state(size_t index, Interval part) const {
      return index < states.size() ? states[index].values.slice(part.begin - range.begin, part.size())
                                   : Span{};
    }
  };

  void step_group(Group& group, double gradient_scale);

  Rank& rank_;
  UpdateSite site_;
  std::vector<Group> groups_;
  std::optional<ZenFlowOptimizer> zenflow_;
  int64_t applied_updates_ = 0;
};

}  // namespace lockstep::engine
