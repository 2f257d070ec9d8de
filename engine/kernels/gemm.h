// Matrix products on host memory, through the library that suits the type and size.
#pragma once

#include <cstdint>

#include "common/dtype.h"

namespace lockstep::engine::cpu {

// A row-major matrix whose rows lie `stride` elements apart, or the transpose of one.
template <typename T>
struct Operand {
  const T* data;
  int64_t stride;
  bool transposed = false;
};

struct GemmShape {
  int64_t m;
  int64_t n;
  int64_t k;
};

// c[m, n] = a[m, k] · b[k, n], added to c if `accumulate`. All extents are positive.
void gemm(GemmShape shape, Operand<double> a, Operand<double> b, double* c, int64_t c_stride,
          bool accumulate);
void gemm(GemmShape shape, Operand<float> a, Operand<float> b, float* c, int64_t c_stride, bool accumulate);
// Operands in bf16. Call it only where has_bf16_matmul().
void gemm(GemmShape shape, Operand<uint16_t> a, Operand<uint16_t> b, float* c, int64_t c_stride,
          bool accumulate);

// The same through oneDNN's matmul primitive, which multiplies bf16 on AMX. It also takes float, so that
// its layouts are tested on machines without bf16.
template <typename T>
void primitive_gemm(GemmShape shape, Operand<T> a, Operand<T> b, float* c, int64_t c_stride, bool accumulate);

template <typename Real>
void eigen_gemm(GemmShape shape, Operand<Real> a, Operand<Real> b, Real* c, int64_t c_stride,
                bool accumulate);

// Copies the lower triangle of c[n, n] to the upper.
template <typename Real>
void mirror_lower_triangle(Real* c, int64_t n, int64_t stride);

// Products with fewer multiplications than this do not repay oneDNN's set-up.
inline constexpr int64_t kSmallGemm = int64_t{1} << 16;

// Whether a product of that many multiplications takes operands of this type as they are, in bf16.
bool multiplies_as_bf16(DType dtype, int64_t multiplications);

}  // namespace lockstep::engine::cpu
