// The linear map and the RMS norm.
#pragma once

#include "reference/nn/adapter.h"

namespace lockstep::reference::nn {

// y = x W' + b, and what the adapter adds
template <typename T>
Matrix<T> linear(Pass<T>& pass, const LinearLayout& layout, const Matrix<T>& x) {
  Matrix<T> y = pass.round(times_transposed<T>(x, *pass.weights.get(layout.weight), pass.threads), x.cols());
  if (layout.bias != kAbsent) {
    y.rowwise() += pass.weights.get(layout.bias)->row(0);
    y = pass.round(std::move(y));
  }
  return Adapter<T>(pass, layout.adapter).forward(x, std::move(y), pass.round);
}

// dW = dy' x,  db = sum_t dy_t,  dx = dy W
template <typename T>
Matrix<T> linear_backward(Pass<T>& pass, const LinearLayout& layout, const Matrix<T>& x,
                          const Matrix<T>& dy) {
  pass.count_tokens(layout.weight, dy, &x);
  if (layout.bias != kAbsent) pass.count_tokens(layout.bias, dy);
  if (pass.awaited[layout.weight])
    pass.deliver(layout.weight, pass.round(transposed_times<T>(dy, x, pass.threads), x.rows()));
  if (layout.bias != kAbsent) pass.deliver(layout.bias, pass.round(sum_of_rows(dy), x.rows()));
  Adapter<T> adapter(pass, layout.adapter);
  Matrix<T> dx = adapter.backward(
      x, dy, pass.round(times<T>(dy, *pass.weights.get(layout.weight), pass.threads), dy.cols()));
  adapter.deliver();
  return dx;
}

// Normalises each run of as many values as the weight has: a whole token, or one head of it.
template <typename T>
class RmsNorm {
 public:
  RmsNorm(Pass<T>& pass, int weight) : pass_(pass), weight_(weight) {}

  // r = 1 / sqrt(mean(x^2) + eps),  n = r x,  y = w n
  Matrix<T> forward(Matrix<T> x) {
    const auto w = pass_.weights.get(weight_);
    const int64_t token_count = x.rows();
    reshape(x, x.size() / w->size());
    const auto eps = static_cast<T>(pass_.spec.rms_norm_eps);
    r_ = pass_.round.wide(1 / (x.square().rowwise().mean() + eps).sqrt(), x.cols());
    if (x.cols() <= kWidestNarrow)
      pass_.narrow_norm_gains.insert(pass_.narrow_norm_gains.end(), r_.data(), r_.data() + r_.size());
    for (int64_t i = 0; i < x.rows(); ++i) x.row(i) *= r_(i);
    n_ = pass_.round(std::move(x));
    Matrix<T> y = pass_.round(n_.rowwise() * w->row(0));
    reshape(y, token_count);
    return y;
  }

  // dw = sum_i dy_i n_i,  dn = w dy,  dx = r (dn - n mean(dn n))
  Matrix<T> backward(Matrix<T> dy) {
    const int64_t token_count = dy.rows();
    reshape(dy, n_.rows());
    const Matrix<T> dw = pass_.round(dy * n_);
    pass_.count_tokens(weight_, dw);
    pass_.deliver(weight_, pass_.round(sum_of_rows(dw), dy.rows()));
    dy.rowwise() *= pass_.weights.get(weight_)->row(0);
    Matrix<T> d = pass_.round(std::move(dy));
    for (int64_t i = 0; i < d.rows(); ++i) {
      const T along_n = (d.row(i) * n_.row(i)).mean();
      d.row(i) = r_(i) * (d.row(i) - along_n * n_.row(i));
    }
    reshape(d, token_count);
    return pass_.round(std::move(d));
  }

 private:
  static constexpr int64_t kWidestNarrow = 3;

  // Eigen keeps the values when the size stays the same.
  static void reshape(Matrix<T>& x, int64_t rows) { x.resize(rows, x.size() / rows); }

  Pass<T>& pass_;
  int weight_;
  Matrix<T> r_;
  Matrix<T> n_;
};

}  // namespace lockstep::reference::nn
