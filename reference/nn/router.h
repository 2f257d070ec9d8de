// The router of a sparse layer, and the loss that balances all routers.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "reference/nn/layers.h"
#include "reference/nn/softmax.h"

namespace lockstep::reference::nn {

template <typename T>
std::vector<double> values_of(const Matrix<T>& x) {
  return {x.data(), x.data() + x.size()};
}

// Leaves its decisions in pass.routers[layer].
template <typename T>
class Router {
 public:
  Router(Pass<T>& pass, const LinearLayout& layout, int64_t layer)
      : pass_(pass), layout_(layout), experts_(pass.spec.experts), result_(pass.routers[layer]) {}

  const Routing& routing() const { return result_.routing; }

  // p = softmax(x R'),  w_ti = p_t[choice_ti] / s_t,  where s_t = sum_i p_t[choice_ti] to renormalise, else 1
  Matrix<T> forward(const Matrix<T>& x) {
    Rounding<T>& round = pass_.round;
    p_ = round.wide(softmax(linear(pass_, layout_, x), round).probabilities);
    result_.probabilities = values_of(round.rivals(p_));
    Routing& routing = result_.routing;
    if (routing.choices.empty()) routing.choices = choose_experts(experts_, result_.probabilities);

    w_.resize(x.rows(), experts_.per_token);
    for (int64_t i = 0; i < w_.size(); ++i) w_(i) = p_(i / w_.cols(), routing.choices[i]);
    if (experts_.renormalise) {
      // Only choices that are given, and wrong, can sum to 0.
      s_ = round.wide(w_.rowwise().sum().max(std::numeric_limits<T>::min()), w_.cols());
      for (int64_t t = 0; t < w_.rows(); ++t) w_.row(t) /= s_(t);
      w_ = round.wide(std::move(w_));
    }
    result_.weights = values_of(round.rivals(w_));
    if (routing.drops.empty()) {
      routing.drops = choose_drops(experts_, expert_capacity(experts_, pass_.capacity_factor, x.rows()),
                                   routing.choices, result_.weights);
    }
    return round(w_);
  }

  // dp_t[choice_ti] = (dw_ti - dw_t . w_t) / s_t to renormalise, else dw_ti; the balancing loss adds its own.
  // dz = p (dp - dp . p)
  Matrix<T> backward(const Matrix<T>& x, Matrix<T> dw) {
    Rounding<T>& round = pass_.round;
    if (experts_.renormalise) {
      const Matrix<T> along_w = round.wide((dw * w_).rowwise().sum(), dw.cols());
      for (int64_t t = 0; t < dw.rows(); ++t) dw.row(t) = (dw.row(t) - along_w(t)) / s_(t);
    }
    Matrix<T> dp = round(pass_.d_balancing).replicate(p_.rows(), 1);
    for (int64_t t = 0; t < dp.rows(); ++t) {
      if (pass_.batch.is_padding(t)) dp.row(t) = 0;
    }
    for (int64_t i = 0; i < dw.size(); ++i) dp(i / dw.cols(), routing().choices[i]) += dw(i);
    dp = round.wide(std::move(dp));
    if (pass_.narrow_balancing) p_ = round(std::move(p_));
    const Matrix<T> along_p = round.wide((dp * p_).rowwise().sum(), dp.cols());
    for (int64_t t = 0; t < dp.rows(); ++t) dp.row(t) = p_.row(t) * (dp.row(t) - along_p(t));
    return linear_backward(pass_, layout_, x, round(std::move(dp)));
  }

 private:
  Pass<T>& pass_;
  const LinearLayout& layout_;
  const ExpertSpec& experts_;
  RouterResult& result_;
  Matrix<T> p_, s_, w_;
};

// Over the N rows of all sparse layers, padding aside, with n_j the choices of expert j, dropped or not:
// loss = weight E sum_j (n_j / N) (sum_t p_tj / N),  dp_tj = scale weight E n_j / N^2
// Returns the loss, and leaves dp in pass.d_balancing.
template <typename T>
double balancing_loss(Pass<T>& pass, double scale) {
  const ExpertSpec& experts = pass.spec.experts;
  Matrix<double> n = Matrix<double>::Zero(1, experts.count);
  Matrix<double> p_sum = n;
  int64_t rows = 0;
  for (const RouterResult& router : pass.routers) {
    const int64_t tokens = std::ssize(router.probabilities) / experts.count;
    const Matrix<T> p =
        Eigen::Map<const Matrix<double>>(router.probabilities.data(), tokens, experts.count).cast<T>();
    const std::vector<int64_t> choices = pass.narrow_balancing
                                             ? choose_experts(experts, values_of(pass.round.rivals(p)))
                                             : router.routing.choices;
    for (int64_t t = 0; t < tokens; ++t) {
      if (pass.batch.is_padding(t)) continue;
      for (int64_t i = 0; i < experts.per_token; ++i) ++n(choices[t * experts.per_token + i]);
      p_sum.row(0) += p.row(t).template cast<double>();
      ++rows;
    }
  }
  const auto all = static_cast<double>(std::max<int64_t>(1, rows));
  const Matrix<double> slope = experts.balancing_weight * static_cast<double>(experts.count) * n / all;
  pass.d_balancing = (scale * slope / all).cast<T>();
  return (slope * pass.round((p_sum / all).cast<T>(), rows).template cast<double>()).sum();
}

}  // namespace lockstep::reference::nn
