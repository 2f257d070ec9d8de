#include "common/checkpoint/number.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <numeric>

namespace lockstep::checkpoint {
namespace {

static_assert(std::numeric_limits<long double>::digits >= 63, "ranking needs every int64_t to be exact");

long double widen(Number number) {
  return std::visit([](auto value) { return static_cast<long double>(value); }, number);
}

template <typename T>
std::optional<Number> convert(std::string_view text) {
  T value{};
  const auto result = std::from_chars(text.begin(), text.end(), value);
  if (result.ec != std::errc() || result.ptr != text.end()) return {};
  return value;
}

}  // namespace

size_t number_length(std::string_view text) {
  const auto after_sign = [&](size_t at) {
    return at + (at < text.size() && (text[at] == '-' || text[at] == '+'));
  };
  const auto after_digits = [&](size_t at) {
    while (at < text.size() && text[at] >= '0' && text[at] <= '9') ++at;
    return at;
  };
  const size_t begin = after_sign(0);
  size_t end = after_digits(begin);
  if (end == begin) {
    const std::string_view word = text.substr(begin, 3);
    return word == "nan" || word == "inf" || word == "NaN" || word == "Inf" ? begin + 3 : 0;
  }
  if (end < text.size() && text[end] == '.') {
    // NumPy prints 1.e-03.
    const std::string_view next = text.substr(end + 1, 2);
    const bool bare = (next == "e-" || next == "e+") && after_digits(end + 3) > end + 3;
    if (bare || after_digits(end + 1) > end + 1) end = after_digits(end + 1);
  }
  if (end < text.size() && (text[end] == 'e' || text[end] == 'E')) {
    const size_t exponent = after_sign(end + 1);
    if (after_digits(exponent) > exponent) end = after_digits(exponent);
  }
  return end;
}

std::optional<Number> to_number(std::string_view text) {
  if (text.empty() || number_length(text) != text.size()) return {};
  if (text[0] == '+') text.remove_prefix(1);
  const std::optional<Number> integer = convert<int64_t>(text);
  return integer ? integer : convert<double>(text);
}

std::string to_text(Number number) {
  if (const int64_t* integer = std::get_if<int64_t>(&number)) return std::to_string(*integer);
  const double value = std::get<double>(number);
  if (std::isnan(value)) return "nan";
  const std::string text = fmt::format("{}", value);
  return text.find_first_of(".ei") == std::string::npos ? text + ".0" : text;
}

std::optional<int64_t> to_count(Number number) {
  const long double value = widen(number);
  if (!(value >= 0 && value < 0x1p63L) || value != std::floor(value)) return {};
  return static_cast<int64_t>(value);
}

bool is_better(Number a, Number b, Mode mode) {
  const long double x = widen(a);
  const long double y = widen(b);
  if (std::isnan(y)) return !std::isnan(x);
  return mode == Mode::kMin ? x < y : x > y;
}

std::vector<size_t> best_first(std::span<const Number> oldest_first, Mode mode) {
  std::vector<size_t> order(oldest_first.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return is_better(oldest_first[a], oldest_first[b], mode); });
  return order;
}

}  // namespace lockstep::checkpoint
