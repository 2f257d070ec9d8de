// The numbers that the host steers each update by: the learning rate, Adam's corrections and the loss scale.
#pragma once

#include <cstdint>

#include "common/checkpoint/manifest.h"
#include "common/recipe.h"
#include "engine/device/kernels.h"

namespace lockstep::engine {

// The rate of the update that follows `applied_updates` others.
double learning_rate(const Schedule& schedule, const ParameterGroup& group, int64_t applied_updates);

inline bool is_adam(const ParameterGroup& group) {
  return group.optimizer == Optimizer::kAdam || group.optimizer == Optimizer::kAdamW;
}

// The optimizer's state for each element, as traces name it.
std::vector<const char*> state_kinds(const ParameterGroup& group);

// For an element's `update`-th update, counted from 1.
AdamSettings adam_settings(const ParameterGroup& adam, double rate, double gradient_scale, int64_t update);

class LossScaler {
 public:
  explicit LossScaler(const LossScaling& settings)
      : settings_(settings), scale_(settings.initial), overflows_left_(settings.hysteresis) {}

  double scale() const { return scale_; }
  // Whether an overflow came that the scale was too low to back off from.
  bool exhausted() const { return exhausted_; }
  void update(bool overflow);

  void save(Counters& counters) const;
  // A fixed scale stays what the recipe says.
  void restore(const Counters& counters);

 private:
  LossScaling settings_;
  double scale_;
  int64_t overflows_left_;
  int64_t clean_updates_ = 0;
  bool exhausted_ = false;
};

}  // namespace lockstep::engine
