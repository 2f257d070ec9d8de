// Compares the two runs' gradients with each other, which needs no model.
#pragma once

#include "oracles/diff/distance.h"
#include "oracles/diff/result.h"

namespace lockstep::oracles::diff {

class GradientComparison {
 public:
  // `drift` is the relative distance between the weights from which the gradients were computed.
  GradientComparison(const Sides& sides, const Pairing& pairing,
                     const std::array<const update::Step*, 2>& steps, double drift);

  const Distance& total() const { return total_; }
  bool is_finite(int side) const { return std::isfinite(total_.squares[side]); }
  bool within_rounding() const { return outliers_.empty(); }
  // A parameter without a gradient, which the two runs treat by different rules. Null if there is none.
  const Pair* unused_by_other_rules() const { return unused_; }

  // Adds a difference, a doubt or a gap. Returns the smallest relative difference that would have shown in a
  // typical tensor, if the gradients could be compared.
  std::optional<double> judge(bool draws, Result& result) const;

 private:
  struct Entry {
    const Pair* pair;
    Distance distance;
    double bound = 0;
  };

  Operands operands(const Pair& pair) const;
  double typical_bound() const;

  std::array<const update::Step*, 2> steps_;
  double relative_bound_;
  std::vector<Entry> entries_;
  std::vector<Entry> outliers_;  // The furthest beyond its bound comes first.
  Distance total_;
  const Pair* unused_ = nullptr;
};

}  // namespace lockstep::oracles::diff
