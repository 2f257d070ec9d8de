// Each kernel's arithmetic on one element, written once for every back end. Real is float or double.
#pragma once

#include <bit>
#include <cmath>

#include "engine/device/kernels.h"

#ifdef __CUDACC__
#define LOCKSTEP_ELEMENT __host__ __device__ inline
#else
#define LOCKSTEP_ELEMENT [[gnu::always_inline]] inline
#endif

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__CUDACC__)
// glibc has a vector form of this, but announces it only under -ffast-math.
extern "C" {
[[gnu::simd("notinbranch")]] double exp(double) noexcept;
}
#endif

namespace lockstep::engine {

// eˣ for x ≤ 0. Results that would be subnormal, and slow, are 0. NaN stays NaN.
LOCKSTEP_ELEMENT float exp_negative(float x) {
#ifdef __CUDACC__
  return expf(x < -80.0F ? -80.0F : x) * (x < -80.0F ? 0.0F : 1.0F);
#else
  // A call to the library's vector form spills its loop's registers, and costs more than this arithmetic.
  // x = n·ln 2 + r, with |r| ≤ ½·ln 2, where eʳ's series is within 1e-8 after r⁷.
  constexpr float kRounder = 0x1.8p23F + 127;  // Leaves the exponent field of 2ⁿ in the low bits of a sum.
  constexpr double kLog2 = 0.69314718055994531;
  const float biased = std::fma(x, float(1 / kLog2), kRounder);
  const float n = biased - kRounder;
  const float r = std::fma(n, float(float(kLog2) - kLog2), std::fma(n, -float(kLog2), x));
  float series = 1.0F / 5040;
#pragma GCC unroll 7
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F})
    series = std::fma(series, r, 1 / factorial);
  return x < -80.0F ? 0.0F : series * std::bit_cast<float>(std::bit_cast<uint32_t>(biased) << 23);
#endif
}
LOCKSTEP_ELEMENT double exp_negative(double x) {
  return exp(x < -700.0 ? -700.0 : x) * (x < -700.0 ? 0.0 : 1.0);
}

template <typename Real>
LOCKSTEP_ELEMENT Real sigmoid(Real x) {
  const Real small = exp_negative(-std::abs(x));
  return (x < 0 ? small : Real{1}) / (1 + small);
}

// Where a row's gate and up projection start, in a SwiGlu whose output has `out_count` elements.
struct GateUpPlace {
  int64_t gate;
  int64_t up;
};

LOCKSTEP_ELEMENT GateUpPlace gate_up_place(int64_t row, int64_t width, int64_t out_count, bool apart) {
  return apart ? GateUpPlace{row * width, out_count + row * width}
               : GateUpPlace{2 * row * width, (2 * row + 1) * width};
}

// The shares of two attentions in their merged one. `log_sum_exp` is finite, and becomes the merged one's.
template <typename Real>
LOCKSTEP_ELEMENT void merge_shares(Real& log_sum_exp, Real part_log_sum_exp, Real& share, Real& part_share) {
  const bool part_leads = part_log_sum_exp > log_sum_exp;
  const Real ratio = exp_negative(-std::abs(log_sum_exp - part_log_sum_exp));
  share = (part_leads ? ratio : Real{1}) / (1 + ratio);
  part_share = (part_leads ? Real{1} : ratio) / (1 + ratio);
  log_sum_exp = (part_leads ? part_log_sum_exp : log_sum_exp) + std::log1p(ratio);
}

template <typename Real>
LOCKSTEP_ELEMENT Real swiglu(Real gate, Real up) {
  return gate * sigmoid(gate) * up;
}

template <typename Real>
LOCKSTEP_ELEMENT void swiglu_backward(Real gate, Real up, Real d_out, Real& d_gate, Real& d_up) {
  const Real s = sigmoid(gate);
  d_gate = d_out * up * s * (1 + gate * (1 - s));
  d_up = d_out * gate * s;
}

template <typename Real>
LOCKSTEP_ELEMENT void rotate_pair(Real& low, Real& high, Real cosine, Real sine) {
  const Real old_low = low;
  low = old_low * cosine - high * sine;
  high = high * cosine + old_low * sine;
}

template <typename Real>
LOCKSTEP_ELEMENT Real inverse_rms(Real sum_of_squares, Real width, Real eps) {
  return 1 / std::sqrt(sum_of_squares / width + eps);
}

// `unit` is in / rms, and `projection` the mean of d_out ⊙ weight ⊙ unit over the vector.
template <typename Real>
LOCKSTEP_ELEMENT Real rms_norm_backward(Real d_out, Real weight, Real unit, Real projection, Real inverse) {
  return (d_out * weight - unit * projection) * inverse;
}

// Where the index-th of a norm's vectors starts.
LOCKSTEP_ELEMENT int64_t vector_offset(const NormShape& shape, int64_t width, int64_t index) {
  return index / shape.per_row * shape.row_width + shape.first_column + index % shape.per_row * width;
}

// Queries and keys are each counted within their own stretch.
LOCKSTEP_ELEMENT int64_t first_visible_key(const AttentionShape& shape, int64_t query) {
  const int64_t position = shape.distance + query;
  return shape.window == 0 || position < shape.window ? 0 : position - shape.window + 1;
}

LOCKSTEP_ELEMENT int64_t end_of_visible_keys(const AttentionShape& shape, int64_t query) {
  return shape.earlier_length > 0 ? shape.earlier_length : query + 1;
}

// Logits count from the row's largest. `others` is Σ eˣ without the target, so that 1 − p stays exact when
// the model is sure of it, and `total` is the same with the target.
LOCKSTEP_ELEMENT double token_loss(double target_logit, double others, double total) {
  return target_logit == 0 ? std::log1p(others) : std::log(total) - target_logit;
}

// Complements such as 1 − β are taken in fp64: in fp32 they would magnify the rounding of β.
template <typename Real>
LOCKSTEP_ELEMENT void adam_step(const AdamSettings& s, Real step_size, Real second_correction, Real gradient,
                                Real& weight, Real& m, Real& v) {
  const Real g = gradient * Real(s.gradient_scale) + Real(s.coupled_decay) * weight;
  m = Real(s.beta1) * m + Real(1 - s.beta1) * g;
  v = Real(s.beta2) * v + Real(1 - s.beta2) * g * g;
  const Real direction = m / (std::sqrt(v) * second_correction + Real(s.eps));
  weight -= Real(s.decoupled_decay) * weight + step_size * direction;
}

template <typename Real>
LOCKSTEP_ELEMENT void adam_step(const AdamSettings& s, Real gradient, Real& weight, Real& m, Real& v) {
  adam_step(s, Real(s.step_size), Real(s.second_correction), gradient, weight, m, v);
}

// How many rows a stretch of `count` elements touches.
LOCKSTEP_ELEMENT int64_t rows_of(const StretchShape& shape, int64_t count) {
  return count == 0 ? 0 : (shape.first_column + count - 1) / shape.width + 1;
}

// Where in a stretch an element of one of those rows lies. It may fall outside.
LOCKSTEP_ELEMENT int64_t place_in(const StretchShape& shape, int64_t row, int64_t column) {
  return row * shape.width + column - shape.first_column;
}

template <typename Real>
LOCKSTEP_ELEMENT void sgd_step(const MomentumSettings& s, Real rate, Real decay, Real gradient, Real& weight,
                               Real& m) {
  const Real g = gradient * Real(s.gradient_scale) + decay * weight;
  m = Real(s.momentum) * m + g;
  weight -= rate * (s.nesterov ? g + Real(s.momentum) * m : m);
}

// Returns Newton-Schulz's input.
template <typename Real>
LOCKSTEP_ELEMENT Real muon_momentum(const MomentumSettings& s, Real gradient, Real& m) {
  const Real fresh = Real(1 - s.momentum) * (gradient * Real(s.gradient_scale));
  m = Real(s.momentum) * m + fresh;
  return s.nesterov ? fresh + Real(s.momentum) * m : m;
}

template <typename Real>
LOCKSTEP_ELEMENT Real descend(Real weight, Real direction, Real rate, Real decoupled_decay) {
  return weight - (decoupled_decay * weight + rate * direction);
}

LOCKSTEP_ELEMENT double normalizer(double sum_of_squares) { return 1 / (std::sqrt(sum_of_squares) + 1e-7); }

}  // namespace lockstep::engine
