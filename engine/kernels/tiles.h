// How CPU kernels walk memory: they widen a cache-sized piece, compute on it, and round it back. A kernel is
// then compiled once for float and once for double, whatever the types of its operands.
#pragma once

#include <omp.h>

#include <algorithm>
#include <boost/align/aligned_allocator.hpp>
#include <cstdint>
#include <exception>
#include <vector>

#include "engine/device/span.h"

namespace lockstep::engine::cpu {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls body(Real{}) with the wide type of `dtype`.
template <typename Body>
void with_wide_type(DType dtype, Body&& body) {
  if (dtype == DType::kF64) {
    body(double{});
  } else {
    body(float{});
  }
}

// Calls body(i) for i in [0, count), on several threads if `total_work` (roughly, elements) repays that.
template <typename Body>
void parallel_for(int64_t count, int64_t total_work, Body&& body) {
  if (count < 2 || total_work < (1 << 18) || omp_get_max_threads() == 1) {
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
  std::exception_ptr error;
#pragma omp parallel for schedule(static)
  for (int64_t i = 0; i < count; ++i) {
    try {
      body(i);
    } catch (...) {
#pragma omp critical
      error = std::current_exception();
    }
  }
  if (error) std::rethrow_exception(error);
}

inline constexpr int64_t kTile = 1024;

// Calls body(begin, length) for consecutive pieces of [0, count), each at most kTile long.
template <typename Body>
void for_tiles(int64_t count, Body&& body) {
  parallel_for(ceil_div(count, kTile), count,
               [&](int64_t tile) { body(tile * kTile, std::min(kTile, count - tile * kTile)); });
}

inline constexpr int64_t kCacheLine = 64;

// Working memory that its thread keeps between launches, aligned to a cache line. Declare it thread_local.
template <typename T>
class Scratch {
 public:
  T* get(int64_t count) {
    if (std::ssize(memory_) < count) {
      memory_ = Memory();  // Frees the old block before the new one is taken.
      memory_.resize(count);
    }
    return memory_.data();
  }

 private:
  using Memory = std::vector<T, boost::alignment::aligned_allocator<T, kCacheLine>>;
  Memory memory_;
};

template <typename Real>
Real* row_scratch(int64_t count) {
  thread_local Scratch<Real> scratch;
  return scratch.get(count);
}

// Calls body(row, scratch) for each row, with `scratch_count` wide elements to work in.
template <typename Body>
void for_rows(const Span& operand, int64_t rows, int64_t scratch_count, Body&& body) {
  with_wide_type(operand.dtype, [&]<typename Real>(Real) {
    parallel_for(rows, operand.count, [&](int64_t row) { body(row, row_scratch<Real>(scratch_count)); });
  });
}

// An operand that is known to have this type. Null if it is empty.
template <typename T, bool Writes>
auto* elements(const Access<Writes>& operand) {
  LOCKSTEP_CHECK(operand.empty() || operand.dtype == dtype_of<T>());
  return reinterpret_cast<std::conditional_t<Writes, T*, const T*>>(operand.data);
}

template <typename Real, bool Writes>
void load(const Access<Writes>& from, int64_t begin, int64_t count, Real* to) {
  convert(from.at(begin), from.dtype, to, dtype_of<Real>(), count);
}

// The elements as Real: in place if they already are, and otherwise converted into `spare`.
template <typename Real, bool Writes>
auto* view(const Access<Writes>& from, int64_t begin, int64_t count, Real* spare) {
  using Pointer = std::conditional_t<Writes, Real*, const Real*>;
  if (from.dtype == dtype_of<Real>()) return reinterpret_cast<Pointer>(from.at(begin));
  load(from, begin, count, spare);
  return static_cast<Pointer>(spare);
}

// Does nothing if `from` is a view of that very place.
template <typename Real>
void store(const Real* from, const Write& to, int64_t begin, int64_t count) {
  if (static_cast<const void*>(from) != to.at(begin))
    convert(from, dtype_of<Real>(), to.at(begin), to.dtype, count);
}

template <typename Real>
Real dot(const Real* a, const Real* b, int64_t count) {
  Real sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

template <typename Real>
void add_to(Real* sum, const Real* term, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sum[i] += term[i];
}

template <typename Real>
void scale_by(Real* values, Real factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] *= factor;
}

}  // namespace lockstep::engine::cpu
