// How far one run's values are from the other's.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "oracles/diff/pairing.h"
#include "oracles/update/gauge.h"

namespace lockstep::oracles::diff {

// A weighted sum of recorded tensors. Without any, it is zero.
using Values = std::vector<std::pair<Tensor, double>>;
using Operands = std::array<Values, 2>;
using Snapshots = std::array<const Snapshot*, 2>;

struct Distance {
  Distance& operator+=(const Distance& other);

  double norm(int side) const { return std::sqrt(squares[side]); }
  double length() const { return std::sqrt(difference_squares); }
  // Relative to the larger of the two.
  double relative() const { return unequal == 0 ? 0 : length() / std::max(norm(0), norm(1)); }

  int64_t count = 0;
  int64_t unequal = 0;  // Elements that differ by more than their roundings. NaN equals NaN.
  std::array<double, 2> squares = {};
  double term_squares = 0;  // Of the terms of both sums, which may cancel in them.
  double difference_squares = 0;
  double along = 0;  // The product of B - A with A.
};

// `roundings` are the types that each side's values may have been rounded to on their way from one source.
Distance measure(const Pair& pair, const Operands& operands,
                 std::optional<std::array<DType, 2>> roundings = {});

// B's values against A's, as HeatMap::to_json gives it.
Json::Value draw(const Pair& pair, const Operands& operands, const Measure& title);

// Rank 0's tensors under `prefix` and each side's name for the pair.
Operands find_both(const Pair& pair, const Snapshots& snapshots, const std::string& prefix);

inline bool both_present(const Operands& operands) { return !operands[0].empty() && !operands[1].empty(); }

}  // namespace lockstep::oracles::diff
