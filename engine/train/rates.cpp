#include "engine/train/rates.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "common/record.h"

namespace lockstep::engine {

double learning_rate(const Schedule& schedule, const ParameterGroup& group, int64_t applied_updates) {
  using Kind = Schedule::Kind;
  if (schedule.kind == Kind::kConstant) return group.lr;
  const bool cosine = schedule.kind == Kind::kWarmupCosine;
  if (applied_updates == 0) return cosine ? 0 : group.warmup_min_lr;

  // DeepSpeed's counter starts at −1, so the second update is the ramp's step 0.
  const auto step = static_cast<double>(applied_updates - 1);
  const auto warmup = static_cast<double>(std::max<int64_t>(2, schedule.warmup_steps));
  const double decay_steps = std::max(1.0, static_cast<double>(schedule.total_steps) - warmup);
  const auto blend = [](double low, double high, double share) { return low + (high - low) * share; };
  if (step < warmup) {
    const double ramp = schedule.linear_warmup ? step / warmup : std::log(step + 1) / std::log(warmup);
    return cosine ? group.lr * blend(schedule.warmup_min_ratio, 1, ramp)
                  : blend(group.warmup_min_lr, group.warmup_max_lr, ramp);
  }
  if (schedule.kind == Kind::kWarmup) return group.warmup_max_lr;
  if (cosine) {
    const double progress = std::min(1.0, (step - warmup + 1) / decay_steps);
    return group.lr *
           std::max(0.0, blend(schedule.cos_min_ratio, 1, (1 + std::cos(std::numbers::pi * progress)) / 2));
  }
  const double remaining = std::max(0.0, (static_cast<double>(schedule.total_steps) - step) / decay_steps);
  return blend(group.warmup_min_lr, group.warmup_max_lr, remaining);
}

std::vector<const char*> state_kinds(const ParameterGroup& group) {
  if (is_adam(group)) return {keys::kExpAvg, keys::kExpAvgSq};
  if (group.optimizer == Optimizer::kSgd && group.momentum == 0) return {};
  return {keys::kMomentum};
}

AdamSettings adam_settings(const ParameterGroup& adam, double rate, double gradient_scale, int64_t update) {
  const auto correction = [&](double beta) {
    return adam.bias_correction ? 1 - std::pow(beta, static_cast<double>(update)) : 1;
  };
  const bool coupled = adam.optimizer == Optimizer::kAdam;
  return {.gradient_scale = gradient_scale,
          .beta1 = adam.beta1,
          .beta2 = adam.beta2,
          .eps = adam.eps,
          .step_size = rate / correction(adam.beta1),
          .second_correction = 1 / std::sqrt(correction(adam.beta2)),
          .coupled_decay = coupled ? adam.weight_decay : 0,
          .decoupled_decay = coupled ? 0 : rate * adam.weight_decay};
}

void LossScaler::update(bool overflow) {
  if (!settings_.dynamic) return;
  if (overflow) {
    clean_updates_ = 0;
    if (overflows_left_ > 1) {
      --overflows_left_;
      return;
    }
    exhausted_ = scale_ == settings_.minimum;
    scale_ = std::max(scale_ / 2, settings_.minimum);
    return;
  }
  const bool grow = clean_updates_ > 0 && clean_updates_ % settings_.window == 0;
  if (grow) scale_ *= 2;
  if (grow || settings_.consecutive_hysteresis) overflows_left_ = settings_.hysteresis;
  ++clean_updates_;
}

void LossScaler::save(Counters& counters) const {
  counters.loss_scale = scale_;
  counters.overflows_left = overflows_left_;
  counters.clean_updates = clean_updates_;
}

void LossScaler::restore(const Counters& counters) {
  if (!settings_.dynamic) return;
  scale_ = std::max(counters.loss_scale, settings_.minimum);
  overflows_left_ = counters.overflows_left;
  clean_updates_ = counters.clean_updates;
}

}  // namespace lockstep::engine
