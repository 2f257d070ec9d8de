// The sparse feed-forward block: a router, and experts that each see some of the tokens.
#pragma once

#include <cstdint>
#include <vector>

#include "reference/nn/feed_forward.h"
#include "reference/nn/router.h"

namespace lockstep::reference::nn {

template <typename T>
class Experts {
 public:
  Experts(Pass<T>& pass, const ExpertsLayout& layout)
      : pass_(pass), layout_(layout), router_(pass, layout.router, layout.layer) {}

  // y_t = sum_i w_ti expert[choice_ti](x_t), over the choices that were not dropped
  Matrix<T> forward(Matrix<T> x) {
    x_ = std::move(x);
    w_ = router_.forward(x_);
    const Routing& routing = router_.routing();
    assignments_ = assignments_by_expert(pass_.spec.experts, routing.choices);
    outputs_.setZero(w_.size(), x_.cols());
    const Matrix<T> inputs = spread(x_);
    experts_.reserve(assignments_.size());
    for (size_t e = 0; e < assignments_.size(); ++e) {
      std::erase_if(assignments_[e], [&](int64_t i) { return routing.drops[i] != 0; });
      GatedFeedForward<T>& expert = experts_.emplace_back(pass_, layout_.experts[e]);
      if (!assignments_[e].empty()) put(e, expert.forward(take(e, inputs)), outputs_);
    }
    return sum_by_token(weighted(outputs_));
  }

  // dw_ti = dy_t . expert[choice_ti](x_t), and that expert's output has the gradient w_ti dy_t
  Matrix<T> backward(const Matrix<T>& dy) {
    Rounding<T>& round = pass_.round;
    const Matrix<T> dy_spread = spread(dy);
    Matrix<T> dw = round(round(dy_spread * outputs_).rowwise().sum(), dy.cols());
    dw.resize(w_.rows(), w_.cols());  // Eigen keeps the values when the size stays the same.
    const Matrix<T> d_outputs = weighted(dy_spread);
    Matrix<T> d_inputs = Matrix<T>::Zero(w_.size(), x_.cols());
    for (size_t e = 0; e < experts_.size(); ++e) {
      if (assignments_[e].empty()) {
        deliver_zeros(layout_.experts[e]);
      } else {
        put(e, experts_[e].backward(take(e, d_outputs)), d_inputs);
      }
    }
    const Matrix<T> dx = sum_by_token(d_inputs);
    return round(dx + router_.backward(x_, std::move(dw)));
  }

 private:
  // From a row for each token to a row for each assignment.
  Matrix<T> spread(const Matrix<T>& x) const {
    Matrix<T> rows(w_.size(), x.cols());
    for (int64_t i = 0; i < rows.rows(); ++i) rows.row(i) = x.row(i / w_.cols());
    return rows;
  }

  // And back. transformers adds in the trainer's own type, one expert at a time.
  Matrix<T> sum_by_token(const Matrix<T>& rows) {
    Matrix<T> sum = Matrix<T>::Zero(w_.rows(), rows.cols());
    for (int64_t i = 0; i < w_.cols(); ++i) {
      for (int64_t t = 0; t < sum.rows(); ++t) sum.row(t) += rows.row(t * w_.cols() + i);
      if (i > 0) sum = pass_.round(std::move(sum));
    }
    return sum;
  }

  Matrix<T> weighted(Matrix<T> rows) {
    for (int64_t i = 0; i < rows.rows(); ++i) rows.row(i) *= w_(i);
    return pass_.round(std::move(rows));
  }

  // One expert's share of the rows of all assignments.
  Matrix<T> take(size_t expert, const Matrix<T>& all) const {
    Matrix<T> own(std::ssize(assignments_[expert]), all.cols());
    for (int64_t i = 0; i < own.rows(); ++i) own.row(i) = all.row(assignments_[expert][i]);
    return own;
  }

  void put(size_t expert, const Matrix<T>& own, Matrix<T>& all) const {
    for (int64_t i = 0; i < own.rows(); ++i) all.row(assignments_[expert][i]) = own.row(i);
  }

  void deliver_zeros(const FeedForwardLayout& expert) {
    const Matrix<T> zeros = Matrix<T>::Zero(pass_.spec.experts.width, x_.cols());
    for (const LinearLayout& matrix : {expert.gate, expert.up, expert.down}) {
      pass_.deliver(matrix.weight, zeros);
      Adapter<T>(pass_, matrix.adapter).deliver();
    }
  }

  Pass<T>& pass_;
  const ExpertsLayout& layout_;
  Router<T> router_;
  std::vector<GatedFeedForward<T>> experts_;
  std::vector<std::vector<int64_t>> assignments_;  // By expert: those that it kept.
  Matrix<T> x_, w_;
  Matrix<T> outputs_;  // By assignment; zero for a dropped one.
};

}  // namespace lockstep::reference::nn
