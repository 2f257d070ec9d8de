// What all operations of one forward and backward pass share.
#pragma once

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "common/error.h"
#include "reference/model.h"
#include "reference/nn/layout.h"
#include "reference/nn/matrix.h"
#include "reference/nn/rounding.h"

namespace lockstep::reference::nn {

// The weights as matrices of T. A vector is one row.
template <typename T>
class Weights {
 public:
  Weights(const Layout& layout, WeightReader read, DType rounded_to, int64_t budget_bytes)
      : layout_(layout), read_(std::move(read)), rounded_to_(rounded_to) {
    int64_t count = 0;
    for (const ParameterSpec& parameter : layout.parameters) count += element_count(parameter.shape);
    if (count * int64_t{sizeof(T)} <= budget_bytes) kept_.resize(layout.parameters.size());
  }

  std::shared_ptr<const Matrix<T>> get(int parameter) {
    if (kept_.empty()) return load(parameter);
    if (!kept_[parameter]) kept_[parameter] = load(parameter);
    return kept_[parameter];
  }

  // Some rows of a matrix, without converting the others.
  Matrix<T> rows(int parameter, const std::vector<int64_t>& indices) const {
    const Tensor tensor = read(parameter);
    Matrix<T> rows(std::ssize(indices), tensor.shape().back());
    for (int64_t i = 0; i < rows.rows(); ++i) {
      tensor.read<T>(indices[i] * rows.cols(), {&rows(i, 0), static_cast<size_t>(rows.cols())});
    }
    return rows;
  }

 private:
  Tensor read(int parameter) const {
    Tensor tensor = read_(parameter);
    LOCKSTEP_CHECK(tensor.shape() == layout_.parameters[parameter].shape);
    if (format_of(rounded_to_).digits >= format_of(tensor.dtype()).digits) return tensor;
    Tensor rounded(rounded_to_, tensor.shape());
    convert(tensor.data(), tensor.dtype(), rounded.mutable_data(), rounded_to_, tensor.count());
    return rounded;
  }

  std::shared_ptr<const Matrix<T>> load(int parameter) const {
    const Tensor tensor = read(parameter);
    const Shape& shape = tensor.shape();
    auto matrix = std::make_shared<Matrix<T>>(shape.size() == 1 ? 1 : shape.front(), shape.back());
    tensor.read<T>(0, {matrix->data(), static_cast<size_t>(matrix->size())});
    return matrix;
  }

  const Layout& layout_;
  WeightReader read_;
  DType rounded_to_;
  std::vector<std::shared_ptr<const Matrix<T>>> kept_;
};

// Each operation is an object that lives for one pass. Its forward keeps what its backward needs; its
// backward takes the gradient of the output, delivers those of its parameters, and returns that of the input.
template <typename T>
struct Pass {
  const ModelSpec& spec;
  const TokenBatch& batch;
  Weights<T>& weights;
  const GradientSink<T>& sink;
  int threads;
  Rounding<T> round;
  std::vector<bool> awaited;  // By parameter: its gradient is wanted, and not yet delivered.
  std::vector<double> narrow_norm_gains;
  double capacity_factor = 0;
  bool narrow_balancing = false;      // See PassNoise.
  std::vector<RouterResult> routers;  // By layer.
  Matrix<T> d_balancing;              // One row: the gradient of the router probabilities of all but padding.
  std::vector<double> token_squares;  // As in PassResult.

  // Each token's part of the parameter's gradient is its row of `a`, or the outer product with its row of
  // `b`.
  void count_tokens(int parameter, const Matrix<T>& a, const Matrix<T>* b = nullptr) {
    for (int64_t t = 0; !token_squares.empty() && t < a.rows(); ++t)
      token_squares[parameter] += a.row(t).square().sum() * (b == nullptr ? 1 : b->row(t).square().sum());
  }

  bool done() const { return std::find(awaited.begin(), awaited.end(), true) == awaited.end(); }

  void deliver(int parameter, const Matrix<T>& gradient) {
    if (!awaited[parameter]) return;
    awaited[parameter] = false;
    sink(parameter, {gradient.data(), static_cast<size_t>(gradient.size())});
  }
};

}  // namespace lockstep::reference::nn
