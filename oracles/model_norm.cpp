#include "oracles/model_norm.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "oracles/model_bound.h"
#include "oracles/update/estimate.h"

namespace lockstep::oracles {

template <typename T>
WholeNorm<T>::WholeNorm(const ModelInputs& inputs)
    : sums_(inputs.parameters.size()), exact_(inputs.parameters), replay_(inputs.parameters) {}

template <typename T>
void WholeNorm<T>::add_exact(int parameter, std::span<const double> gradient, double factor) {
  std::vector<T>& sum = sums_[parameter];
  sum.resize(gradient.size());
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += static_cast<T>(factor * gradient[i]);
  exact_.add(parameter, gradient, factor);
  term_squares_ += factor * factor * sum_of_squares(gradient);
}

template <typename T>
void WholeNorm<T>::add_replay(int parameter, std::span<const T> gradient, double factor) {
  replay_.add(parameter, gradient, factor);
}

// Two norms differ by at most the distance between the gradients.
template <typename T>
ModelComparison WholeNorm<T>::compare(const Tensor& reported, const Types& types,
                                      const GradientScaling& scaling) const {
  double squares = 0;
  double noise_squares = 0;
  int64_t count = 0;
  for (int parameter = 0; parameter < std::ssize(sums_); ++parameter) {
    for (const double value : sums_[parameter]) squares += value * value;
    noise_squares += std::pow(replay_.deviation(parameter, exact_).distance, 2);
    count += std::ssize(sums_[parameter]);
  }
  const double norm = std::sqrt(squares);
  Spread spread(scaling.reduced_variance(squares + term_squares_, count));
  spread.add(scaling.replay_factor() * std::sqrt(noise_squares));
  // Each tensor's norm, their total and its unscaling may each be rounded to the gradient's own type.
  const DType held =
      coarsest({types.accumulate, is_float(reported.dtype()) ? reported.dtype() : DType::kF64});
  const double arithmetic =
      3 * update::Rounding(held).unit +
      update::summing_roundings(static_cast<double>(count)) * update::Rounding(dtype_of<T>()).unit;
  const double unit = error_unit(norm, spread.typical(), coarsest({held, types.compute}));
  ModelComparison comparison = {.quantity = keys::kGradNorm,
                                .rank = 0,
                                .error = std::abs(reported.item() - norm) / unit,
                                .bound = (spread.bound() + arithmetic * norm) / unit};
  if (comparison.error > comparison.bound) {
    comparison.explanation = fmt::format("the reported norm is {:.6g}, but the model's gradient has {:.6g}",
                                         reported.item(), norm);
  }
  return comparison;
}

template class WholeNorm<float>;
template class WholeNorm<double>;

}  // namespace lockstep::oracles
