// A low-rank branch beside a linear map, computed apart from it as peft does.
#pragma once

#include <utility>

#include "reference/nn/pass.h"

namespace lockstep::reference::nn {

// Where the layout has no adapter, it changes nothing.
template <typename T>
class Adapter {
 public:
  Adapter(Pass<T>& pass, const AdapterLayout& layout) : pass_(pass), layout_(layout) {}

  // a = x A',  y = base + scaling a B'
  Matrix<T> forward(const Matrix<T>& x, Matrix<T> base, Rounding<T>& round) const {
    if (layout_.down == kAbsent) return base;
    const Matrix<T> a = narrowed(x, round);
    const Matrix<T> b =
        round(times_transposed<T>(a, *pass_.weights.get(layout_.up), pass_.threads), a.cols());
    return join(std::move(base), round(b * static_cast<T>(layout_.scaling)), round);
  }

  // db = scaling dy,  da = db B,  dB += db' a,  dA += da' x,  dx = d_base + da A
  Matrix<T> backward(const Matrix<T>& x, const Matrix<T>& dy, Matrix<T> d_base) {
    if (layout_.down == kAbsent) return d_base;
    Rounding<T>& round = pass_.round;
    const Matrix<T> db = round(dy * static_cast<T>(layout_.scaling));
    const Matrix<T> da = round(times<T>(db, *pass_.weights.get(layout_.up), pass_.threads), db.cols());
    accumulate(layout_.up, db, narrowed(x, round), d_up_);
    accumulate(layout_.down, da, x, d_down_);
    return join(std::move(d_base),
                round(times<T>(da, *pass_.weights.get(layout_.down), pass_.threads), da.cols()), round);
  }

  // The sums of all calls of backward, which are zero if there was none.
  void deliver() {
    if (layout_.down == kAbsent) return;
    deliver(layout_.down, d_down_);
    deliver(layout_.up, d_up_);
  }

 private:
  // A trainer rounds the sum on the grid that the base already lies on, so a branch under half a spacing is
  // lost every time. That weakens a young adapter as a whole, which independent errors would not.
  static Matrix<T> join(Matrix<T> base, const Matrix<T>& branch, Rounding<T>& round) {
    Rounding<T> same_grid = round;
    return round(same_grid(std::move(base)) + branch);
  }

  Matrix<T> narrowed(const Matrix<T>& x, Rounding<T>& round) const {
    return round(times_transposed<T>(x, *pass_.weights.get(layout_.down), pass_.threads), x.cols());
  }

  void accumulate(int parameter, const Matrix<T>& d_output, const Matrix<T>& input, Matrix<T>& sum) {
    pass_.count_tokens(parameter, d_output, &input);
    Matrix<T> term = transposed_times<T>(d_output, input, pass_.threads);
    if (sum.size() > 0) term += sum;
    sum = pass_.round(std::move(term), input.rows());
  }

  void deliver(int parameter, Matrix<T>& sum) {
    if (sum.size() == 0) sum.setZero(1, pass_.weights.get(parameter)->size());
    pass_.deliver(parameter, sum);
  }

  Pass<T>& pass_;
  const AdapterLayout& layout_;
  Matrix<T> d_down_, d_up_;
};

}  // namespace lockstep::reference::nn
