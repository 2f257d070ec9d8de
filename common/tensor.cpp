#include "common/tensor.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/error.h"

namespace lockstep {

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape)
    LOCKSTEP_CHECK(extent >= 0 && !__builtin_mul_overflow(count, extent, &count));
  return count;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Tensor::Tensor(DType dtype, Shape shape) : Tensor(dtype, std::move(shape), nullptr) {
  // One allocation holds the bytes and their reference count.
  using Word = std::max_align_t;
  const auto words = std::make_shared_for_overwrite<Word[]>((size_bytes() + sizeof(Word) - 1) / sizeof(Word));
  bytes_ = {words, reinterpret_cast<std::byte*>(words.get())};
}

Tensor::Tensor(DType dtype, Shape shape, std::shared_ptr<std::byte[]> bytes)
    : dtype_(dtype), shape_(std::move(shape)), count_(element_count(shape_)), bytes_(std::move(bytes)) {}

Tensor Tensor::from(std::span<const double> values, Shape shape, DType dtype) {
  Tensor tensor(dtype, std::move(shape));
  LOCKSTEP_CHECK(std::ssize(values) == tensor.count());
  convert(values.data(), DType::kF64, tensor.mutable_data(), dtype, tensor.count());
  return tensor;
}

Tensor Tensor::from(std::span<const int64_t> values, Shape shape) {
  Tensor tensor(DType::kI64, std::move(shape));
  LOCKSTEP_CHECK(std::ssize(values) == tensor.count());
  convert(values.data(), DType::kI64, tensor.mutable_data(), DType::kI64, tensor.count());
  return tensor;
}

Tensor Tensor::scalar(double value) { return from(std::span<const double>(&value, 1), {}); }

double Tensor::item() const {
  LOCKSTEP_CHECK(count_ == 1);
  double value = 0;
  read(0, 1, &value, DType::kF64);
  return value;
}

bool Tensor::same_bits(const Tensor& other) const {
  if (dtype_ != other.dtype_ || shape_ != other.shape_) return false;
  return count_ == 0 || data() == other.data() || std::memcmp(data(), other.data(), size_bytes()) == 0;
}

void Tensor::read(int64_t begin, int64_t count, void* to, DType to_type) const {
  LOCKSTEP_CHECK(0 <= begin && count <= count_ - begin);
  // Tensors are read in small tiles, a dozen of them in turn, which the hardware's prefetcher does not
  // follow.
  constexpr int64_t kLineBytes = 64;
  constexpr int64_t kMostBytesAhead = 2048;
  const int64_t width = lockstep::size_bytes(dtype_);
  const int64_t next = (begin + count) * width;
  const int64_t end = std::min(size_bytes(), next + std::min(count * width, kMostBytesAhead));
  for (int64_t offset = next; offset < end; offset += kLineBytes) __builtin_prefetch(data() + offset, 0, 2);
  convert(data() + begin * width, dtype_, to, to_type, count);
}

}  // namespace lockstep
