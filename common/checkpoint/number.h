// The numbers that checkpoints are named and ranked by.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace lockstep::checkpoint {

// Integers stay exact.
using Number = std::variant<int64_t, double>;
using Metrics = std::map<std::string, Number, std::less<>>;

// The length of the longest number that `text` starts with: a sign, then digits with a fraction and an
// exponent, or nan, or inf. 0 if there is none.
size_t number_length(std::string_view text);
// Empty unless all of `text` is one number that a double can hold.
std::optional<Number> to_number(std::string_view text);
// The shortest text that reads back as `number`, as Python prints it.
std::string to_text(Number number);
// Empty unless `number` is whole and not negative.
std::optional<int64_t> to_count(Number number);

enum class Mode { kMin, kMax };

// NaN is worse than everything else.
bool is_better(Number a, Number b, Mode mode);
// The positions in `oldest_first` from best to worst. Of two that tie, the older is ahead.
std::vector<size_t> best_first(std::span<const Number> oldest_first, Mode mode);

}  // namespace lockstep::checkpoint
