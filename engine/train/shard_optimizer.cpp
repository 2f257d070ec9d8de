#include "engine/train/shard_optimizer.h"

#include "common/record.h"
#include "engine/train/rates.h"

namespace lockstep::engine {

ShardOptimizer::ShardOptimizer(Rank& rank, const WeightStore& weights, const Span& gradient)
    : rank_(rank), site_(rank, weights, gradient) {
  const std::vector<ParameterGroup>& groups = rank.setup.recipe.groups;
  groups_.reserve(groups.size());
  for (int index = 0; index < std::ssize(groups); ++index) {
    Group& group = groups_.emplace_back(Group{groups[index], rank.shard.groups[index]});
    for (const char* kind : state_kinds(group.settings)) {
      group.states.push_back({kind, rank.scheduler.allocate("optimizer state", rank.types.state,
                                                            group.range.size(), rank.state_memory())});
    }
    if (group.settings.optimizer == Optimizer::kMuon) group.orthogonaliser.emplace(rank, index, gradient);
  }
  if (!rank.setup.recipe.zenflow) return;
  zenflow_.emplace(rank, site_, [&](int group, Interval place) {
    return AdamState{site_.master(place), groups_[group].state(0, place), groups_[group].state(1, place)};
  });
}

double ShardOptimizer::rate_of(const ParameterGroup& group) const {
  return learning_rate(rank_.setup.recipe.schedule, group, applied_updates_);
}

void ShardOptimizer::reset() {
  for (const Group& group : groups_) {
    for (const State& state : group.states) rank_.scheduler.run_at(rank_.state_memory(), Zero{state.values});
  }
}

void ShardOptimizer::prepare_step() {
  if (zenflow_) zenflow_->measure();
}

// ZenFlow comes last, so that nothing that the next step needs queues behind its sums.
void ShardOptimizer::step(double gradient_scale, Recording* recording) {
  for (Group& group : groups_) {
    if (!zenflow_ || zenflow_->warms_up() || !is_adam(group.settings)) step_group(group, gradient_scale);
  }
  if (zenflow_) zenflow_->step(gradient_scale, recording);
  ++applied_updates_;
}

void ShardOptimizer::step_group(Group& group, double gradient_scale) {
  const ParameterGroup& settings = group.settings;
  const double rate = rate_of(settings);
  const MomentumSettings momentum{gradient_scale, settings.momentum, settings.nesterov};
  if (group.orthogonaliser) {
    site_.transform(group.range, [&](Interval part, const Span& gradient) {
      return MuonMomentum{gradient, group.state(0, part), momentum};
    });
    group.orthogonaliser->run();
    site_.update(group.range, [&](Interval part, const Span& direction) {
      return Descend{direction, site_.master(part), rate, rate * settings.weight_decay};
    });
  } else if (settings.optimizer == Optimizer::kSgd) {
    site_.update(group.range, [&](Interval part, const Span& gradient) {
      return SgdStep{gradient, site_.master(part),   group.state(0, part), momentum,
                     rate,     settings.weight_decay};
    });
  } else {
    const AdamSettings adam = adam_settings(settings, rate, gradient_scale, applied_updates_ + 1);
    site_.update(group.range, [&](Interval part, const Span& gradient) {
      return AdamStep{gradient, site_.master(part), group.state(0, part), group.state(1, part), adam};
    });
  }
}

void ShardOptimizer::record_state(Recording& recording, bool with_optimizer_state) {
  if (zenflow_ && with_optimizer_state) zenflow_->record_state(recording);
  for (size_t index = 0; index < groups_.size(); ++index) {
    const Group& group = groups_[index];
    for (const int tensor : rank_.table.groups()[index]) {
      const std::string& name = rank_.table.tensors()[tensor].spec.name;
      const Interval place = rank_.shard.tensors[tensor];
      if (zenflow_ || rank_.types.master != rank_.types.compute)
        recording.add_owned(keys::master(name), tensor, site_.master(place));
      for (size_t i = 0; with_optimizer_state && i < group.states.size(); ++i)
        recording.add_owned(keys::state(group.states[i].kind, name), tensor, group.state(i, place));
    }
  }
}

Span ShardOptimizer::values(std::string_view kind, int tensor) const {
  const Interval place = rank_.shard.tensors[tensor];
  if (kind == kMasterKind) return site_.master(place);
  if (kind == kWeightKind) return site_.published(place);
  if (kind == keys::kAccumulated) return zenflow_.value().sums(tensor);
  const Group& group = groups_.at(rank_.table.tensors()[tensor].group);
  for (size_t i = 0; i < group.states.size(); ++i) {
    if (kind == group.states[i].kind) return group.state(i, place);
  }
  throw InternalError("a tensor was asked for state that its optimizer does not keep");
}

void ShardOptimizer::save(RankState& state) {
  state.counters.applied_updates = applied_updates_;
  if (zenflow_) zenflow_->save(state);
}

void ShardOptimizer::restore(const Checkpoint& checkpoint) {
  applied_updates_ = checkpoint.manifest().counters.applied_updates;
  if (zenflow_) zenflow_->restore(checkpoint);
}

}  // namespace lockstep::engine
