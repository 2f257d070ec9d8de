// The norm of the reference's whole gradient. It judges grad_norm where the record holds only samples.
#pragma once

#include <span>
#include <vector>

#include "oracles/model_digest.h"
#include "oracles/model_oracle.h"
#include "oracles/model_scaling.h"

namespace lockstep::oracles {

// T is the type that replays run in.
template <typename T>
class WholeNorm {
 public:
  explicit WholeNorm(const ModelInputs& inputs);

  // Adds `factor` times one micro-batch's gradient to that of the update: the true one, or one replay's.
  void add_exact(int parameter, std::span<const double> gradient, double factor);
  void add_replay(int parameter, std::span<const T> gradient, double factor);

  ModelComparison compare(const Tensor& reported, const Types& types, const GradientScaling& scaling) const;

 private:
  // Whole, because a digest keeps the norm only of a gradient that no few columns dominate.
  std::vector<std::vector<T>> sums_;
  GradientDigest exact_;
  GradientDigest replay_;
  double term_squares_ = 0;
};

}  // namespace lockstep::oracles
