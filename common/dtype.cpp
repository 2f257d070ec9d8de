#include "common/dtype.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <cfloat>
#include <cstring>
#include <string>

#include "common/error.h"

namespace lockstep {
namespace {

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return static_cast<uint16_t>((value != value ? 0x7fc00000U : rounded) >> 16);
}

#ifdef __F16C__
void from_f16(const uint16_t* from, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
  }
  for (; i < count; ++i) to[i] = _cvtsh_ss(from[i]);
}

void to_f16(const float* from, uint16_t* to, int64_t count) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT));
  }
  for (; i < count; ++i) to[i] = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
}
#else
void from_f16(const uint16_t* from, float* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<float>(std::bit_cast<_Float16>(from[i]));
}

void to_f16(const float* from, uint16_t* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = std::bit_cast<uint16_t>(static_cast<_Float16>(from[i]));
}
#endif

template <typename From, typename To>
void cast(const void* from, void* to, int64_t count) {
  const auto* source = static_cast<const From*>(from);
  auto* target = static_cast<To*>(to);
  for (int64_t i = 0; i < count; ++i) target[i] = static_cast<To>(source[i]);
}

void to_f32(const void* from, DType type, float* to, int64_t count) {
  const auto* halves = static_cast<const uint16_t*>(from);
  switch (type) {
    case DType::kF64:
      return cast<double, float>(from, to, count);
    case DType::kF32:
      return cast<float, float>(from, to, count);
    case DType::kI64:
      return cast<int64_t, float>(from, to, count);
    case DType::kI32:
      return cast<int32_t, float>(from, to, count);
    case DType::kF16:
      return from_f16(halves, to, count);
    case DType::kBF16:
      std::transform(halves, halves + count, to, from_bf16);
  }
}

void from_f32(const float* from, void* to, DType type, int64_t count) {
  auto* halves = static_cast<uint16_t*>(to);
  if (type == DType::kF64) return cast<float, double>(from, to, count);
  if (type == DType::kF16) return to_f16(from, halves, count);
  LOCKSTEP_CHECK(type == DType::kBF16);
  std::transform(from, from + count, halves, to_bf16);
}

}  // namespace

std::string_view name_of(DType dtype) {
  constexpr std::array<std::string_view, 6> kNames = {"fp64", "fp32", "bf16", "fp16", "int64", "int32"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::optional<DType> parse_float_type(std::string_view name) {
  std::string lower(name);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (lower == "fp64" || lower == "float64" || lower == "double") return DType::kF64;
  if (lower == "fp32" || lower == "float32" || lower == "float") return DType::kF32;
  if (lower == "bf16" || lower == "bfp16" || lower == "bfloat16") return DType::kBF16;
  if (lower == "fp16" || lower == "float16" || lower == "half") return DType::kF16;
  return std::nullopt;
}

FloatFormat format_of(DType float_type) {
  if (float_type == DType::kF64) return {53, DBL_MIN, DBL_MAX};
  if (float_type == DType::kF32) return {24, FLT_MIN, FLT_MAX};
  if (float_type == DType::kBF16) return {8, FLT_MIN, 0x1.fep127};
  LOCKSTEP_CHECK(float_type == DType::kF16);
  return {11, 0x1p-14, 65504};
}

void convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  LOCKSTEP_CHECK(count >= 0 && (is_float(to_type) || !is_float(from_type)));
  if (count == 0) return;
  if (from_type == to_type) {
    std::memcpy(to, from, count * size_bytes(to_type));
    return;
  }
  if (to_type == DType::kF32) return to_f32(from, from_type, static_cast<float*>(to), count);
  if (from_type == DType::kF32) return from_f32(static_cast<const float*>(from), to, to_type, count);
  if (to_type == DType::kI64) return cast<int32_t, int64_t>(from, to, count);
  if (to_type == DType::kI32) return cast<int64_t, int32_t>(from, to, count);
  if (to_type == DType::kF64 && from_type == DType::kI64) return cast<int64_t, double>(from, to, count);
  if (to_type == DType::kF64 && from_type == DType::kI32) return cast<int32_t, double>(from, to, count);
  if (to_type == DType::kF64 && from_type == DType::kBF16) {
    const auto* halves = static_cast<const uint16_t*>(from);
    std::transform(halves, halves + count, static_cast<double*>(to), from_bf16);
    return;
  }
  constexpr int64_t kTile = 1024;
  std::array<float, kTile> tile;
  for (int64_t done = 0; done < count; done += kTile) {
    const int64_t n = std::min(kTile, count - done);
    to_f32(static_cast<const char*>(from) + done * size_bytes(from_type), from_type, tile.data(), n);
    from_f32(tile.data(), static_cast<char*>(to) + done * size_bytes(to_type), to_type, n);
  }
}

double round_to(DType float_type, double value) {
  if (float_type == DType::kF64) return value;
  auto single = static_cast<float>(value);
  if (float_type == DType::kF32) return single;
  uint16_t half = 0;
  from_f32(&single, &half, float_type, 1);
  to_f32(&half, float_type, &single, 1);
  return single;
}

}  // namespace lockstep
