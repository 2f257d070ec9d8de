// The MatMul kernel: 16-bit operands are widened a block at a time, so that scratch memory stays bounded.
#include "engine/kernels/cpu_kernels.h"
#include "engine/kernels/gemm.h"
#include "engine/kernels/tiles.h"

namespace lockstep::engine::cpu {
namespace {

// Widening a block costs about 2% of multiplying it at this size.
constexpr int64_t kBlock = 1536;
// Of a symmetric result, bands of rows are computed up to the diagonal. Thinner bands skip more but run
// slower.
constexpr int64_t kSymmetricBand = 192;

struct Interval {
  int64_t begin;
  int64_t count;
};

// Calls body(Interval) for nearly equal parts of [0, extent), none longer than `limit`.
template <typename Body>
void for_blocks(int64_t extent, int64_t limit, Body&& body) {
  if (extent == 0) return;
  const int64_t step = std::min(limit, ceil_div(ceil_div(extent, ceil_div(extent, limit)), 16) * 16);
  for (int64_t begin = 0; begin < extent; begin += step)
    body(Interval{begin, std::min(step, extent - begin)});
}

// A block of the logical matrix [row_count, column_count] that `matrix` stores, with elements of type T.
template <typename T>
Operand<T> block_of(const Read& matrix, bool transposed, int64_t row_count, int64_t column_count,
                    Interval rows, Interval columns, Scratch<T>& scratch) {
  if (transposed) std::swap(rows, columns);
  const int64_t stride = transposed ? row_count : column_count;
  const int64_t first = rows.begin * stride + columns.begin;
  if constexpr (std::is_same_v<T, float>) {
    if (matrix.dtype != DType::kF32) {
      float* wide = scratch.get(rows.count * columns.count);
      parallel_for(rows.count, rows.count * columns.count, [&](int64_t row) {
        load(matrix, first + row * stride, columns.count, wide + row * columns.count);
      });
      return {wide, columns.count, transposed};
    }
  }
  return {reinterpret_cast<const T*>(matrix.at(first)), stride, transposed};
}

// The square product of a and b, where it is symmetric.
template <typename T, typename Real>
void lower_triangle(GemmShape shape, Operand<T> a, Operand<T> b, Real* c, int64_t stride, bool accumulate) {
  for_blocks(shape.m, kSymmetricBand, [&](Interval band) {
    Operand<T> rows = a;
    rows.data += a.transposed ? band.begin : band.begin * a.stride;
    gemm({band.count, band.begin + band.count, shape.k}, rows, b, c + band.begin * stride, stride,
         accumulate);
  });
}

// Adds the product's block to c, or overwrites c with it.
template <typename T, typename Real>
void multiply_block(const MatMul& op, Interval rows, Interval columns, Real* c, int64_t stride,
                    bool accumulate) {
  thread_local Scratch<T> a_scratch;
  thread_local Scratch<T> b_scratch;
  const bool triangular = op.symmetric && rows.begin == columns.begin && rows.count > kSymmetricBand;
  for_blocks(op.k, op.a.dtype == dtype_of<Real>() ? op.k : kBlock, [&](Interval inner) {
    const Operand<T> a = block_of(op.a, op.transpose_a, op.m, op.k, rows, inner, a_scratch);
    const Operand<T> b = block_of(op.b, op.transpose_b, op.k, op.n, inner, columns, b_scratch);
    const GemmShape shape{rows.count, columns.count, inner.count};
    if (triangular) {
      lower_triangle(shape, a, b, c, stride, accumulate || inner.begin > 0);
    } else {
      gemm(shape, a, b, c, stride, accumulate || inner.begin > 0);
    }
  });
  if (triangular) mirror_lower_triangle(c, rows.count, stride);
}

// Scales a row of the product, adds the addend and the bias, and stores it.
template <typename Real>
void finish_row(const MatMul& op, int64_t row, Interval columns, Real* c) {
  thread_local Scratch<Real> scratch;
  Real* spare = scratch.get(columns.count);
  const int64_t offset = row * op.n + columns.begin;
  if (op.k == 0) std::fill_n(c, columns.count, Real{0});
  if (op.alpha != 1) scale_by(c, Real(op.alpha), columns.count);
  if (!op.addend.empty()) {
    const Real* addend = view(op.addend, offset, columns.count, spare);
    const auto beta = Real(op.beta);
    for (int64_t i = 0; i < columns.count; ++i) c[i] += beta * addend[i];
  }
  if (!op.bias.empty()) add_to(c, view(op.bias, columns.begin, columns.count, spare), columns.count);
  store(c, op.out, offset, columns.count);
}

template <typename T, typename Real>
void multiply(const MatMul& op) {
  thread_local Scratch<Real> c_scratch;
  const bool in_place = op.addend.data == op.out.data;
  // The library can write or accumulate straight into `out`.
  const bool direct = op.out.dtype == dtype_of<Real>() && op.k > 0 && op.alpha == 1 && op.bias.empty() &&
                      (op.addend.empty() || (in_place && op.beta == 1));
  for_blocks(op.m, kBlock, [&](Interval rows) {
    for_blocks(op.n, kBlock, [&](Interval columns) {
      if (direct) {
        auto* out = reinterpret_cast<Real*>(op.out.at(rows.begin * op.n + columns.begin));
        return multiply_block<T>(op, rows, columns, out, op.n, in_place);
      }
      Real* c = c_scratch.get(rows.count * columns.count);
      multiply_block<T>(op, rows, columns, c, columns.count, false);
      parallel_for(rows.count, rows.count * columns.count,
                   [&](int64_t row) { finish_row(op, rows.begin + row, columns, c + row * columns.count); });
    });
  });
}

void multiply_one(const MatMul& op) {
  LOCKSTEP_CHECK(op.a.count == op.m * op.k && op.b.count == op.k * op.n && op.out.count == op.m * op.n);
  LOCKSTEP_CHECK(op.addend.empty() || op.addend.count == op.out.count);
  LOCKSTEP_CHECK(op.bias.empty() || op.bias.count == op.n);
  LOCKSTEP_CHECK(op.k == 0 || op.out.empty() || op.a.dtype == op.b.dtype);
  if (op.out.dtype == DType::kF64) return multiply<double, double>(op);
  if (multiplies_as_bf16(op.a.dtype, op.m * op.n * op.k)) return multiply<uint16_t, float>(op);
  multiply<float, float>(op);
}

}  // namespace

void execute(const MatMul& op) {
  for (int64_t i = 0; i < op.batch; ++i) {
    MatMul one = op;
    one.accesses([&](auto& operand) { operand = operand.part(i, op.batch); });
    one.bias = op.bias;
    multiply_one(one);
  }
}

}  // namespace lockstep::engine::cpu
