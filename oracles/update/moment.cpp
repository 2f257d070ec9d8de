#include "oracles/update/moment.h"

namespace lockstep::oracles::update {
namespace {

double error_of_holding(double value, DType type) { return std::abs(round_to(type, value) - value); }

// The relative error of 1 - beta^t.
double correction_error(double beta, int64_t t, DType arithmetic) {
  const double power = std::pow(beta, t);
  const double drift = static_cast<double>(t) * std::pow(beta, t - 1) * error_of_holding(beta, arithmetic);
  // Powers may be built by repeated multiplication.
  const double roundings =
      1 + std::min(static_cast<double>(t), kSigmas * std::sqrt(static_cast<double>(t) / 3));
  return (drift + roundings * Rounding(arithmetic).unit * power) / (1 - power);
}

bool is_zero(int count, const Lane& values) {
  uint64_t bits = 0;
  for (int i = 0; i < count; ++i) bits |= std::bit_cast<uint64_t>(values[i]);
  return bits == 0;
}

}  // namespace

NoisyRecurrence::NoisyRecurrence(reference::Recurrence exact, DType arithmetic_type, DType stored_type,
                                 bool averaging)
    : recurrence(exact),
      arithmetic(arithmetic_type),
      stored(coarser(stored_type, arithmetic_type)),
      beta_error(error_of_holding(exact.keep, arithmetic_type)),
      averages_out(averaging) {}

void NoisyRecurrence::operator()(int count, const Tile& state, const Tile& x, Tile& out) const {
  const double keep = recurrence.keep;
  const double take = recurrence.take;
  const double as_bias = stored.unit * (averages_out ? 0.25 : 1);
  const double as_variance = averages_out ? stored.variance() : 0;
  // The loop is not vectorised if it reads members, which its stores might change.
  const NoisyRecurrence own = *this;
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    const double old = std::abs(state.value[i]);
    const double fresh = std::abs(x.value[i]);
    const double value = own.recurrence(state.value[i], x.value[i]);
    const double kept = keep * old;
    const double taken = take * fresh;
    out.variance[i] = keep * keep * state.variance[i] + take * take * x.variance[i] +
                      as_variance * (kept * kept + 2 * taken * taken + value * value);
    // The second term covers the reference's own arithmetic, and the form  s + (1 - beta)(x - s).
    out.bias[i] = keep * state.bias[i] + take * x.bias[i] + 2 * own.arithmetic.unit * (old + taken) +
                  as_bias * (kept + 2 * taken + std::abs(value)) + own.beta_error * (old + fresh) +
                  3 * own.stored.underflow;
    out.value[i] = value;
  }
}

Moment::Moment(const NoisyRecurrence& recurrence, int64_t count, std::optional<Tensor> before,
               std::shared_ptr<const Estimates> carried, std::optional<Tensor> after)
    : recurrence_(recurrence),
      count_(count),
      before_(std::move(before)),
      carried_(std::move(carried)),
      after_(std::move(after)),
      next_(after_ || recurrence.recurrence.keep == 0 ? nullptr : std::make_shared<Estimates>(count)) {}

void Moment::advance(const Range& range, const Tile& x, Tile& out, const Mask* moves) {
  if (carried_ && !before_) {
    carried_->load(range, out);
  } else {
    out.clear(range.count);
    if (before_) read(*before_, range, out.value);
  }
  Lane old;
  if (moves != nullptr) old = out.value;
  recurrence_(range.count, out, x, out);
  for (int i = 0; moves != nullptr && i < range.count; ++i) {
    if (!(*moves)[i]) out.set_exactly(i, old[i]);
  }
  if (next_) next_->store(range, out);
  if (!after_) return;

  Lane recorded, signal;
  read(*after_, range, recorded);
  const double take = recurrence_.recurrence.take;
  for (int i = 0; i < range.count; ++i) signal[i] = take * x.value[i];
  gauge_.add(range, recorded, out, signal);
  const Rounding stored = recurrence_.stored;
#pragma omp simd
  for (int i = 0; i < range.count; ++i) {
    const double excess = std::abs(recorded[i] - out.value[i]) - out.bias[i];
    const bool agrees = excess * std::abs(excess) <= kSigmas * kSigmas * out.variance[i];
    // The kernel may have gone on with the value that it had before rounding.
    const double rounding = stored.half_ulp(std::abs(recorded[i]));
    out.value[i] = agrees ? recorded[i] : out.value[i];
    out.variance[i] = agrees ? 0 : out.variance[i];
    out.bias[i] = agrees ? rounding : out.bias[i];
  }
}

std::optional<Comparison> Moment::comparison(std::string_view quantity, bool all_fp64) const {
  return after_ ? std::optional(gauge_.result(quantity, all_fp64)) : std::nullopt;
}

BiasCorrection::BiasCorrection(const ParameterGroup& rule, int64_t t, DType arithmetic) {
  if (!rule.bias_correction) return;
  const reference::AdamDirection exact(rule, t);
  first_scale = 1 / exact.correction1;
  second_scale = 1 / exact.correction2;
  error = correction_error(rule.beta1, t, arithmetic) + correction_error(rule.beta2, t, arithmetic) / 2;
}

NoisyAdam::NoisyAdam(const ParameterGroup& rule, int64_t t, DType arithmetic, const Rounding& state,
                     bool from_zero)
    : exact_(rule, t),
      first_take_(reference::first_moment(rule).take),
      second_take_(reference::second_moment(rule).take),
      underflow_(2 * state.underflow) {
  // Unfused optimizers take the root, correct it, add eps and divide in the state's own type.
  shared_ = 8 * Rounding(arithmetic).unit + 4 * state.unit + BiasCorrection(rule, t, arithmetic).error;
  // By Cauchy-Schwarz, m^2 / v <= (1 - beta1)^2 / (1 - beta2) * sum over k < t of (beta1^2 / beta2)^k.
  const double ratio = rule.beta1 * rule.beta1 / rule.beta2;
  if (!from_zero || !(ratio < 1) || state.unit > Rounding(DType::kF32).unit) return;
  const double series = (1 - std::pow(ratio, t)) / (1 - ratio);
  largest_ = 1.01 * (1 - rule.beta1) / exact_.correction1 *
             std::sqrt(series * exact_.correction2 / (1 - rule.beta2));
}

void NoisyAdam::operator()(int count, const Tile* gradient, const Tile& m, const Tile& v, Tile& out) const {
  if (gradient != nullptr) return propagate<true, true>(count, *gradient, m, v, out);
  if (is_zero(count, m.variance) && is_zero(count, v.variance))
    return propagate<false, false>(count, m, m, v, out);
  propagate<false, true>(count, m, m, v, out);
}

// The formula is far from linear where a gradient's sign is in doubt, so the bound comes from the ends of the
// moments' intervals.
template <bool kCorrelated, bool kNoisy>
void NoisyAdam::propagate(int count, const Tile& gradient, const Tile& m, const Tile& v, Tile& out) const {
  const double first_scale = 1 / exact_.correction1;
  const double second_scale = 1 / exact_.correction2;
  const double eps = exact_.eps + kLeastBound;
  // Members that the loop read in only one arm of a choice would keep it from being vectorised.
  const NoisyAdam own = *this;
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    const double m_sigma = kNoisy ? std::sqrt(m.variance[i]) * first_scale : 0;
    const double m_bound = kSigmas * m_sigma + m.bias[i] * first_scale;
    const double v_sigma = kNoisy ? std::sqrt(v.variance[i]) : 0;
    const double v_bound = kSigmas * v_sigma + v.bias[i] + kLeastBound;
    const double v_low = v.value[i] - v_bound;
    const double inverse = 1 / (own.exact_.denominator(v.value[i] > 0 ? v.value[i] : 0) + kLeastBound);
    const double inverse_high = 1 / (std::sqrt((v_low > 0 ? v_low : 0) * second_scale) + eps);
    const double inverse_low = 1 / (std::sqrt((v.value[i] + v_bound) * second_scale) + eps);
    const double numerator = m.value[i] * first_scale;
    const double value = numerator * inverse;
    const double up = inverse_high - inverse;
    const double down = inverse - inverse_low;
    const double bound = m_bound * inverse_high + std::abs(numerator) * (up > down ? up : down);
    const double per_v_error = std::abs(numerator) * down / v_bound;
    const double linear_bias = m.bias[i] * first_scale * inverse + per_v_error * v.bias[i];
    const double linear_noise = kSigmas * (m_sigma * inverse + per_v_error * v_sigma);
    // What curvature adds at the interval's end, it adds to the mean only by the square of one deviation.
    const double noise_share = linear_noise / (linear_noise + linear_bias + kLeastBound);
    double bias =
        kNoisy ? linear_bias + (bound - linear_bias - linear_noise) * (1 - 0.9 * noise_share) : bound;
    double sigma = kNoisy ? (bound - bias) / kSigmas : 0;
    if constexpr (kCorrelated) {
      // Where the gradient agrees with m, its error moves numerator and denominator alike.
      const double through_m = own.first_take_ * first_scale * inverse;
      const double through_v = gradient.value[i] * numerator > 0
                                   ? per_v_error * own.second_take_ * 2 * std::abs(gradient.value[i])
                                   : 0;
      const double linear = linear_noise / kSigmas;
      const double left = linear * linear - 4 * through_m * through_v * gradient.variance[i];
      bias -= 2 * (through_m < through_v ? through_m : through_v) * gradient.bias[i];
      sigma -= linear - std::sqrt(left > 0 ? left : 0);
    }
    const double ceiling = std::abs(value) + own.largest_;
    const bool capped = bound > ceiling;
    out.value[i] = value;
    out.variance[i] = capped ? 0 : sigma * sigma;
    out.bias[i] = (capped ? ceiling : bias) + own.shared_ * std::abs(value) + own.underflow_;
  }
}

void NoisyAdam::sharpen_first(int count, const Tile& gradient, const NoisyRecurrence& m,
                              const NoisyRecurrence& v, Tile& direction) const {
  const double rounding =
      shared_ + 8 * v.stored.unit + m.beta_error / first_take_ + v.beta_error / second_take_ / 2;
  const double least = std::sqrt(underflow_ / v.stored.unit / second_take_);
  const double first_scale = first_take_ / exact_.correction1;
  const double second_scale = std::sqrt(second_take_ / exact_.correction2);
  for (int i = 0; i < count; ++i) {
    const double size = std::abs(direction.value[i]);
    // The function is concave, so the lower end of the gradient's interval moves it most.
    const double low = std::abs(gradient.value[i]) - gradient.bound(i);
    const double bound =
        std::abs(size - first_scale * low / (second_scale * low + exact_.eps)) + rounding * size;
    const bool sharper = low > least && bound < direction.bias[i];
    direction.variance[i] = sharper ? 0 : direction.variance[i];
    direction.bias[i] = sharper ? bound : direction.bias[i];
  }
}

void square_tile(int count, const Tile& x, Tile& out) {
  for (int i = 0; i < count; ++i) {
    // The bound is (|x| + bound)^2 - x^2. Squared noise also has a mean, which is its variance.
    const double reach = std::abs(x.value[i]) + x.bias[i];
    const double slope = 2 * reach + kSigmas * std::sqrt(x.variance[i]);
    out.value[i] = x.value[i] * x.value[i];
    out.variance[i] = slope * slope * x.variance[i];
    out.bias[i] = (reach + std::abs(x.value[i])) * x.bias[i] + x.variance[i];
  }
}

}  // namespace lockstep::oracles::update
