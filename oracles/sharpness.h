// How small an error a set of comparisons would have shown.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

namespace lockstep::oracles {

// A test that an update of half the size would pass means nothing.
inline constexpr double kCoarsestUseful = 0.5;

// From each tensor's value and count of elements, the value of the median element. Infinite if there is none.
inline double median_by_count(std::vector<std::pair<double, int64_t>> tensors) {
  std::sort(tensors.begin(), tensors.end());
  int64_t total = 0;
  for (const auto& tensor : tensors) total += tensor.second;
  int64_t below = 0;
  for (const auto& [value, count] : tensors) {
    below += count;
    if (count > 0 && 2 * below >= total) return value;
  }
  return std::numeric_limits<double>::infinity();
}

}  // namespace lockstep::oracles
