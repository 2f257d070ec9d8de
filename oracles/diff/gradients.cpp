#include "oracles/diff/gradients.h"

#include <fmt/core.h>

#include "oracles/causes.h"
#include "oracles/model_bound.h"
#include "oracles/sharpness.h"
#include "oracles/update/factors.h"

namespace lockstep::oracles::diff {
namespace {

// Under the kinks' law below, an error passes t times its bound with a chance of about 1 / (3t)².
constexpr double kSureMultiple = 100;
// Two gradients that share nothing are told from noise sooner, if chance cannot turn so many elements.
constexpr double kUnrelatedMultiple = 3;
constexpr int64_t kElementsToBeUnrelated = 64;

// An unknown model gives no replays to calibrate on. What holds for any is this: inputs that move by a share
// u move a smooth gradient in proportion, but also carry a share u of the terms over a kink, such as ReLU's
// or a router's. Those change outright, so the variance of the error is u times the gradient's square.
double relative_bound(const Sides& sides, double drift) {
  DType type = DType::kF64;
  for (const Side& side : sides) {
    const RunHeader& header = side.header();
    const Types& types = header.recipe.types;
    // transformers computes parts of an fp64 model in fp32.
    type = coarsest({type, header.precision, types.compute, types.accumulate, types.reduce,
                     header.types_stated ? DType::kF64 : DType::kF32});
  }
  return Spread(update::Rounding(type).unit + drift).bound();
}

// The factor that takes A's gradient to B's, if one does within `bound`.
std::optional<double> common_factor(const Distance& distance, double bound) {
  if (distance.squares[0] == 0 || distance.count < update::kFewestElements) return std::nullopt;
  const double shift = distance.along / distance.squares[0];
  const update::Scalar fit = {1 + shift, bound / distance.norm(1)};
  const double rest = distance.difference_squares - shift * distance.along;
  // Noise turns a gradient more than it scales it, so what is left says how sharp the fit is.
  const double slack = std::sqrt(std::max(0.0, rest)) / distance.norm(1);
  if (!(slack <= fit.bound && slack < update::kLoosestFit) || std::abs(shift) * distance.norm(0) < 2 * bound)
    return std::nullopt;
  return update::simple_value({fit.value, slack + update::Rounding(DType::kF32).unit}).value_or(fit.value);
}

}  // namespace

GradientComparison::GradientComparison(const Sides& sides, const Pairing& pairing,
                                       const std::array<const update::Step*, 2>& steps, double drift)
    : steps_(steps), relative_bound_(relative_bound(sides, drift)) {
  const std::array rules = {sides[0].header().recipe.unused, sides[1].header().recipe.unused};
  for (const Pair& pair : pairing.pairs) {
    if (!pair.trained() || pair.stretches.empty()) continue;
    const Operands gradients = operands(pair);
    if (rules[0] != rules[1] && gradients[rules[0] == Recipe::Unused::kSkip ? 0 : 1].empty()) unused_ = &pair;
    entries_.push_back({&pair, measure(pair, gradients)});
    total_ += entries_.back().distance;
  }
  const auto size = [](const Distance& d) {
    return std::max({d.squares[0], d.squares[1], d.term_squares / 2});
  };
  std::vector<std::pair<double, int64_t>> mean_squares;
  for (const Entry& entry : entries_) {
    const double mean = size(entry.distance) / static_cast<double>(entry.distance.count);
    if (mean > 0) mean_squares.emplace_back(mean, entry.distance.count);
  }
  const double median = mean_squares.empty() ? 0 : median_by_count(std::move(mean_squares));
  for (Entry& entry : entries_) {
    // A gradient that vanishes, as a key's bias does, is the noise of terms as large as any other's.
    const double floor = median * static_cast<double>(entry.distance.count);
    entry.bound = relative_bound_ * std::sqrt(std::max(size(entry.distance), floor));
    if (entry.distance.length() > entry.bound) outliers_.push_back(entry);
  }
  std::stable_sort(outliers_.begin(), outliers_.end(), [](const Entry& a, const Entry& b) {
    return a.distance.length() / a.bound > b.distance.length() / b.bound;
  });
}

// Like is compared with like: a fault in the reduction shows only in `reduced_grad`.
Operands GradientComparison::operands(const Pair& pair) const {
  Operands result = find_both(pair, {steps_[0]->before, steps_[1]->before}, keys::reduced_grad(""));
  if (both_present(result)) return result;
  const bool both_hold_parts = steps_[0]->holds_parts && steps_[1]->holds_parts;
  for (const int side : {0, 1}) {
    const update::Step& step = *steps_[side];
    const std::vector<update::Part> parts = step.parts({.name = pair.places[side].stored.name});
    if (parts.empty() || (!both_hold_parts && !result[side].empty())) continue;
    result[side].clear();
    for (const update::Part& part : parts) {
      const double factor = step.share(part.rank, part.micro_batch) * step.run->header.recipe.gradient_factor;
      if (factor != 0) result[side].emplace_back(part.tensor, factor);
    }
  }
  return result;
}

double GradientComparison::typical_bound() const {
  std::vector<std::pair<double, int64_t>> bounds;
  for (const Entry& entry : entries_) {
    const double norm = std::max(entry.distance.norm(0), entry.distance.norm(1));
    if (norm > 0) bounds.emplace_back(entry.bound / norm, entry.distance.count);
  }
  return median_by_count(std::move(bounds));
}

std::optional<double> GradientComparison::judge(bool draws, Result& result) const {
  if (total_.unequal == 0) return 0;
  if (!(relative_bound_ <= kCoarsestUseful)) return std::nullopt;
  if (outliers_.empty()) return typical_bound();
  const auto is_sure = [](const Entry& entry) {
    const Distance& d = entry.distance;
    const bool unrelated =
        d.count >= kElementsToBeUnrelated && d.difference_squares >= std::max(d.squares[0], d.squares[1]);
    return d.length() > (unrelated ? kUnrelatedMultiple : kSureMultiple) * entry.bound ||
           (d.count >= kElementsToBeUnrelated && common_factor(d, entry.bound));
  };
  const auto sure = std::find_if(outliers_.begin(), outliers_.end(), is_sure);
  const Entry& worst = sure != outliers_.end() ? *sure : outliers_.front();
  const double error = worst.distance.relative();
  Finding finding = {result.step, worst.pair->name, "gradient", error,
                     error * worst.bound / worst.distance.length()};
  if (draws && !result.figures.isMember("heat_map")) {
    result.figures["heat_map"] =
        draw(*worst.pair, operands(*worst.pair),
             {result.step, finding.parameter, finding.quantity, error, error / finding.bound});
  }
  if (sure == outliers_.end()) {
    result.doubt(
        Stage::kGradient,
        fmt::format("{}: more than usual, but without the model rounding cannot be ruled out; switch "
                    "dropout off, and record in a finer precision",
                    headline(finding)));
    return std::nullopt;
  }
  finding.explanation = fmt::format("the gradients differ, in {} of {}", outliers_.size(),
                                    counted(std::ssize(entries_), "tensor"));
  std::string advice =
      "Look for dropout, batch statistics, and a loss that is averaged for each micro-batch.";
  if (!result.gaps[static_cast<size_t>(Stage::kSamples)].empty())
    advice =
        "First make sure that the global batch and its samples are the same, which these traces do not "
        "show. " +
        advice;
  if (const std::optional<double> factor = common_factor(worst.distance, worst.bound)) {
    finding.cause = causes::kGradientScaled;
    finding.explanation = fmt::format("B's gradient is A's multiplied by {}", update::factor_text(*factor));
    advice = "Divide the loss once by the ranks and once by the accumulation: no more, and no less.";
  }
  result.differences.push_back({Stage::kGradient, std::move(finding), std::move(advice)});
  return typical_bound();
}

}  // namespace lockstep::oracles::diff
