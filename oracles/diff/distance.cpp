#include "oracles/diff/distance.h"

#include "oracles/figures.h"

namespace lockstep::oracles::diff {
namespace {

using update::Lane;

// Calls work(position, count, a, b) for each tile of the shared elements. Returns the squares of all terms.
template <typename Work>
double for_each_shared_tile(const Pair& pair, const Operands& operands, const Work& work) {
  double term_squares = 0;
  std::array<Lane, 2> sums;
  Lane term;
  for (const Stretch& stretch : pair.stretches) {
    update::for_each_tile(stretch.count, nullptr, [&](const update::Range& range) {
      for (const int side : {0, 1}) {
        double* sum = sums[side].data();
        std::fill_n(sum, range.count, 0.0);
        for (const auto& weighted : operands[side]) {
          update::read(weighted.first, {stretch.indices[side] + range.begin, range.count}, term);
          const double factor = weighted.second;
          double squares = 0;
#pragma omp simd reduction(+ : squares)
          for (int i = 0; i < range.count; ++i) {
            sum[i] += factor * term[i];
            squares += term[i] * term[i];
          }
          term_squares += factor * factor * squares;
        }
      }
      work(stretch.position + range.begin, range.count, sums[0], sums[1]);
    });
  }
  return term_squares;
}

}  // namespace

Distance& Distance::operator+=(const Distance& other) {
  count += other.count;
  unequal += other.unequal;
  for (const int side : {0, 1}) squares[side] += other.squares[side];
  term_squares += other.term_squares;
  difference_squares += other.difference_squares;
  along += other.along;
  return *this;
}

Distance measure(const Pair& pair, const Operands& operands, std::optional<std::array<DType, 2>> roundings) {
  double unit = 0;
  double underflow = 0;
  for (int side = 0; roundings && side < 2; ++side) {
    const update::Rounding rounding((*roundings)[side]);
    unit += rounding.unit;
    underflow += rounding.underflow;
  }
  Distance total;
  const auto add_tile = [&](int64_t, int count, const Lane& a, const Lane& b) {
    double aa = 0, bb = 0, dd = 0, da = 0;
    int64_t unequal = 0;
#pragma omp simd reduction(+ : aa, bb, dd, da, unequal)
    for (int i = 0; i < count; ++i) {
      const double d = b[i] - a[i];
      const double slack = unit * std::max(std::abs(a[i]), std::abs(b[i])) + underflow;
      const bool same = (a[i] == b[i]) | (std::abs(d) < slack) | (std::isnan(a[i]) & std::isnan(b[i]));
      unequal += same ? 0 : 1;
      aa += a[i] * a[i];
      bb += b[i] * b[i];
      dd += d * d;
      da += d * a[i];
    }
    total += {count, unequal, {aa, bb}, 0, dd, da};
  };
  const double term_squares = for_each_shared_tile(pair, operands, add_tile);
  total.term_squares = term_squares;
  return total;
}

Json::Value draw(const Pair& pair, const Operands& operands, const Measure& title) {
  HeatMap map(pair.places[0].shape, {});
  for_each_shared_tile(pair, operands, [&](int64_t position, int count, const Lane& a, const Lane& b) {
    for (int i = 0; i < count; ++i) map.add(position + i, b[i], a[i]);
  });
  return map.to_json(title);
}

Operands find_both(const Pair& pair, const Snapshots& snapshots, const std::string& prefix) {
  Operands operands;
  for (const int side : {0, 1}) {
    if (std::optional<Tensor> tensor = snapshots[side]->find(0, prefix + pair.places[side].stored.name))
      operands[side].emplace_back(std::move(*tensor), 1);
  }
  return operands;
}

}  // namespace lockstep::oracles::diff
