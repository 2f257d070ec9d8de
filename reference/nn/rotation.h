// Rotary position embedding.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "reference/model.h"
#include "reference/nn/frequencies.h"
#include "reference/nn/rounding.h"

namespace lockstep::reference::nn {

// Turns values i and i + head_dim / 2 of every head, as one pair, by position * frequency_i.
template <typename T>
class Rotation {
 public:
  Rotation(const std::vector<double>& frequencies, double magnitude, const TokenBatch& batch,
           Rounding<T>& round) {
    const int64_t pairs = std::ssize(frequencies);
    const Matrix<T> rate =
        round.wide(Eigen::Map<const Matrix<double>>(frequencies.data(), 1, pairs).cast<T>());
    // Without positions of their own, all sequences share the rows of one.
    Matrix<T> angle(batch.positions.empty() ? batch.length : std::ssize(batch.positions), pairs);
    for (int64_t row = 0; row < angle.rows(); ++row)
      angle.row(row) = static_cast<T>(batch.positions.empty() ? row : batch.positions[row]) * rate;
    angle = round.wide(std::move(angle));
    cos_ = round(angle.cos() * static_cast<T>(magnitude));
    sin_ = round(angle.sin() * static_cast<T>(magnitude));
  }

  Matrix<T> forward(const Matrix<T>& x, Rounding<T>& round) const { return turn(x, 1, round); }
  // The transpose of a rotation is the rotation by the opposite angle.
  Matrix<T> backward(const Matrix<T>& dy, Rounding<T>& round) const { return turn(dy, -1, round); }

 private:
  // (a, b) -> (a, b) cos + (-b, a) sin
  Matrix<T> turn(const Matrix<T>& x, T direction, Rounding<T>& round) const {
    const int64_t pairs = cos_.cols();
    Matrix<T> along(x.rows(), x.cols());
    Matrix<T> across(x.rows(), x.cols());
    for (int64_t row = 0; row < x.rows(); ++row) {
      const int64_t position = row % cos_.rows();
      for (int64_t head = 0; head < x.cols(); head += 2 * pairs) {
        for (int64_t i = 0; i < pairs; ++i) {
          const int64_t a = head + i;
          const int64_t b = a + pairs;
          const T cos = cos_(position, i);
          const T sin = direction * sin_(position, i);
          along(row, a) = x(row, a) * cos;
          along(row, b) = x(row, b) * cos;
          across(row, a) = -x(row, b) * sin;
          across(row, b) = x(row, a) * sin;
        }
      }
    }
    along = round(std::move(along));
    along += round(std::move(across));
    return round(std::move(along));
  }

  Matrix<T> cos_;
  Matrix<T> sin_;
};

}  // namespace lockstep::reference::nn
