#include "oracles/update/weight.h"

#include <fmt/core.h>

#include "common/error.h"

namespace lockstep::oracles::update {

Tensor find_weight(const Snapshot& snapshot, const std::string& name) {
  std::optional<Tensor> weight = snapshot.find(0, keys::weight(name));
  if (!weight) throw InputError(fmt::format("{}: {} is missing", snapshot.origin(0), keys::weight(name)));
  return std::move(*weight);
}

WeightChange::WeightChange(const Step& step, int parameter, const ParameterFormula& formula)
    : step_(step),
      coupled_decay_(formula.decoupled_decay ? 0 : formula.rule.weight_decay),
      decoupled_decay_(formula.decoupled_decay ? formula.rule.weight_decay : 0),
      arithmetic_(step.run->arithmetic),
      master_(arithmetic_),
      stored_(arithmetic_) {
  const RunHeader& header = step.run->header;
  const std::string& name = step.run->parameters[parameter].name;
  const std::string key = keys::master(name);
  const std::optional<Tensor> old_master = step.before->find(0, key);
  const std::optional<Tensor> new_master = step.after->find(0, key);
  const bool has_master = old_master && new_master;
  before_ = has_master ? *old_master : find_weight(*step.before, name);
  after_ = has_master ? *new_master : find_weight(*step.after, name);

  const DType stored = stored_type();
  DType master = formula.master_type.value_or(header.recipe.types.master);
  if (has_master && !header.types_stated) master = coarser(master, stored);
  master_ = Rounding(master);
  stored_ = Rounding(stored);
  master_hidden_ = !has_master && coarser(master, stored) != master;

  const Rate& rate = step.rates[formula.rate_group];
  rate_ = rate.now;
  if (formula.schedule_offset != 0) rate_.value = formula.schedule_offset < 0 ? rate.previous : rate.next;
  rate_ = {rate_.value * formula.rate_scale.value, rate_.bound + rate_.value * formula.rate_scale.bound};
}

void WeightChange::add_coupled_decay(const Range& range, Tile& gradient) const {
  if (coupled_decay_ == 0) return;
  Lane weight;
  read(before_, range, weight);
  const double unit = master_.unit + 2 * arithmetic_.unit + (master_hidden_ ? stored_.unit : 0);
  for (int i = 0; i < range.count; ++i) {
    const double decay = coupled_decay_ * weight[i];
    gradient.value[i] += decay;
    gradient.bias[i] += unit * (std::abs(decay) + std::abs(gradient.value[i]));
  }
}

// Rounding to the master's type is bias, not noise: equal steps from weights of one binade err alike.
void WeightChange::apply(const Range& range, Tile& direction, Lane& recorded) const {
  Lane old;
  read(before_, range, old);
  read(after_, range, recorded);
  const double rate = rate_.value;
  const double relative = rate_.bound + std::abs(rate) * (4 * arithmetic_.unit + master_.unit);
  const double decays = decoupled_decay_ != 0 ? 1 : 0;
  const double hidden = master_hidden_ ? 1 : 0;
  // The loop is not vectorised if it reads members, which its stores might change.
  const Rounding master = master_, arithmetic = arithmetic_, stored = stored_;
  const double decay_rate = decoupled_decay_;
#pragma omp simd
  for (int i = 0; i < range.count; ++i) {
    const double from = std::abs(old[i]);
    const double to = std::abs(recorded[i]);
    const double decay = decay_rate * old[i];
    // A step may be added in two terms. Decay rounds the factor 1 - rate * decay, and then the product.
    const double storage = master.half_ulp(to) + arithmetic.half_ulp(from) +
                           decays * (arithmetic.unit / 2 * from + master.half_ulp(from)) +
                           hidden * (stored.half_ulp(from) + stored.half_ulp(to));
    direction.bias[i] = std::abs(rate) * direction.bias[i] + storage +
                        relative * (std::abs(direction.value[i]) + std::abs(decay));
    direction.variance[i] *= rate * rate;
    direction.value[i] = -rate * (direction.value[i] + decay);
    recorded[i] -= old[i];
  }
  if (step_.watch) step_.watch(kUpdate, range, recorded, direction.value);
}

}  // namespace lockstep::oracles::update
