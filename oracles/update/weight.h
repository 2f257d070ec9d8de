// What a step did to one weight, and what a direction should have done to it.
#pragma once

#include "oracles/update/formula.h"
#include "oracles/update/gauge.h"
#include "oracles/update/step.h"

namespace lockstep::oracles::update {

// Throws InputError if rank 0 has no such weight.
Tensor find_weight(const Snapshot& snapshot, const std::string& name);

class WeightChange {
 public:
  // Uses the master where both snapshots hold it.
  WeightChange(const Step& step, int parameter, const ParameterFormula& formula);

  // gradient += decay * weight, for optimizers that couple the two.
  void add_coupled_decay(const Range& range, Tile& gradient) const;

  // Turns a direction into the change of the weight, and overwrites `recorded` with the trainer's change.
  void apply(const Range& range, Tile& direction, Lane& recorded) const;

  // The comparison of a step that must leave the weight as it is.
  Comparison unchanged() const { return compare_exactly(kUpdate, after_, before_); }

  DType stored_type() const { return coarser(before_.dtype(), after_.dtype()); }
  const Tensor& before() const { return before_; }
  double rate() const { return rate_.value; }

 private:
  const Step& step_;
  Tensor before_;
  Tensor after_;
  Scalar rate_;
  double coupled_decay_;
  double decoupled_decay_;
  Rounding arithmetic_;
  Rounding master_;
  Rounding stored_;
  bool master_hidden_ = false;  // The record holds only a rounded copy of what the optimizer updates.
};

}  // namespace lockstep::oracles::update
