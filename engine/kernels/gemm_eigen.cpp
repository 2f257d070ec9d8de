// What oneDNN lacks: fp64 products, quick small fp32 ones, and the mirroring of symmetric results.
#include <Eigen/Core>
#include <algorithm>
#include <cmath>

#include "engine/kernels/gemm.h"

namespace lockstep::engine::cpu {
namespace {

// For products this small, Eigen fuses a multiply and an add or not by the alignment of the result, so the
// bits would depend on where a buffer happens to lie.
template <typename Real>
void tiny_gemm(GemmShape shape, Operand<Real> a, Operand<Real> b, Real* c, int64_t c_stride,
               bool accumulate) {
  const auto at = [](Operand<Real> x, int64_t row, int64_t column) {
    return x.transposed ? x.data[column * x.stride + row] : x.data[row * x.stride + column];
  };
  for (int64_t i = 0; i < shape.m; ++i) {
    for (int64_t j = 0; j < shape.n; ++j) {
      Real sum = accumulate ? c[i * c_stride + j] : 0;
      for (int64_t l = 0; l < shape.k; ++l) sum = std::fma(at(a, i, l), at(b, l, j), sum);
      c[i * c_stride + j] = sum;
    }
  }
}

}  // namespace

template <typename Real>
void eigen_gemm(GemmShape shape, Operand<Real> a, Operand<Real> b, Real* c, int64_t c_stride,
                bool accumulate) {
  if (shape.m + shape.n + shape.k < EIGEN_GEMM_TO_COEFFBASED_THRESHOLD)
    return tiny_gemm(shape, a, b, c, c_stride, accumulate);
  using Matrix = Eigen::Matrix<Real, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using Stride = Eigen::OuterStride<>;
  const auto stored = [](Operand<Real> x, int64_t rows, int64_t columns) {
    if (x.transposed) std::swap(rows, columns);
    return Eigen::Map<const Matrix, 0, Stride>(x.data, rows, columns, Stride(x.stride));
  };
  const auto left = stored(a, shape.m, shape.k);
  const auto right = stored(b, shape.k, shape.n);
  Eigen::Map<Matrix, 0, Stride> out(c, shape.m, shape.n, Stride(c_stride));
  if (!accumulate) out.setZero();
  if (a.transposed && b.transposed) {
    out.noalias() += left.transpose() * right.transpose();
  } else if (a.transposed) {
    out.noalias() += left.transpose() * right;
  } else if (b.transposed) {
    out.noalias() += left * right.transpose();
  } else {
    out.noalias() += left * right;
  }
}

// Squares clear of the diagonal have a fixed size, so that they are transposed in registers.
template <typename Real>
void mirror_lower_triangle(Real* c, int64_t n, int64_t stride) {
  constexpr int kSide = 8;
  using Square = Eigen::Matrix<Real, kSide, kSide>;
  using Place = Eigen::Map<Square, 0, Eigen::OuterStride<>>;
  for (int64_t row = 0; row < n; row += kSide) {
    for (int64_t column = row; column < n; column += kSide) {
      if (column > row && column + kSide <= n) {
        Square square = Place(c + column * stride + row, Eigen::OuterStride<>(stride));
        square.transposeInPlace();
        Place(c + row * stride + column, Eigen::OuterStride<>(stride)) = square;
        continue;
      }
      for (int64_t j = column; j < std::min(column + kSide, n); ++j) {
        for (int64_t i = row; i < std::min(row + kSide, j); ++i) c[i * stride + j] = c[j * stride + i];
      }
    }
  }
}

template void mirror_lower_triangle(float*, int64_t, int64_t);
template void mirror_lower_triangle(double*, int64_t, int64_t);
template void eigen_gemm(GemmShape, Operand<float>, Operand<float>, float*, int64_t, bool);
template void eigen_gemm(GemmShape, Operand<double>, Operand<double>, double*, int64_t, bool);

}  // namespace lockstep::engine::cpu
