#include "oracles/update/overflow.h"

#include <fmt/core.h>

#include "oracles/causes.h"
#include "oracles/update/gauge.h"

namespace lockstep::oracles::update {
namespace {

// Partial sums may be rounded upwards on their way.
constexpr double kRoundingHeadroom = 1.05;

struct Scan {
  bool part_overflowed = false;
  bool reduced_overflowed = false;
  bool has_parts = false;
  bool sum_may_overflow = false;
};

Scan scan(const Step& step, int parameter) {
  const Recipe& recipe = step.run->header.recipe;
  const std::vector<Part> parts = step.parts(step.run->parameters[parameter]);
  const std::optional<Tensor> reduced =
      step.before->find(0, keys::reduced_grad(step.run->parameters[parameter].name));
  // A trainer may add the loss-scaled parts first, and divide by their number afterwards.
  const double limit =
      std::min({format_of(recipe.types.compute).largest, format_of(recipe.types.accumulate).largest,
                format_of(recipe.types.reduce).largest}) /
      step.loss_scale / kRoundingHeadroom;
  Scan result = {.has_parts = !parts.empty()};
  Lane values, total;
  for_each_tile(step.run->parameters[parameter].count, nullptr, [&](const Range& range) {
    total.fill(0);
    for (const Part& part : parts) {
      read(part.tensor, range, values);
      result.part_overflowed |= first_not_finite(values, range.count) < range.count;
      const double weight = step.share(part.rank, part.micro_batch) *
                            std::max(recipe.gradient_factor, static_cast<double>(step.shares.size()));
      for (int i = 0; i < range.count; ++i) total[i] += weight * std::abs(values[i]);
    }
    result.sum_may_overflow |= *std::max_element(total.begin(), total.end()) >= limit;
    if (!reduced) return;
    read(*reduced, range, values);
    result.reduced_overflowed |= first_not_finite(values, range.count) < range.count;
  });
  return result;
}

Finding skip_finding(const Step& step, std::string_view cause, std::string explanation) {
  return {.step = step.index,
          .quantity = keys::kSkipped,
          .error = 1,
          .cause = std::string(cause),
          .explanation = std::move(explanation)};
}

}  // namespace

OverflowResult check_overflow(const Step& step, bool finite, std::optional<bool> model_allows) {
  const Run& run = *step.run;
  const std::optional<bool> says_skipped = step.skipped();
  // Beyond a partial or sampled record, only the norm can show an overflow.
  if (!run.header.holds_all_elements()) finite &= std::isfinite(step.scalar(0, keys::kGradNorm).value_or(0));
  if (finite && !says_skipped.value_or(false)) return {};

  std::vector<Scan> scans(run.parameters.size());
  run.for_each_parameter(fmt::format("step {}, overflow", step.index),
                         [&](int parameter) { scans[parameter] = scan(step, parameter); });
  OverflowResult result = {.skipped = says_skipped.value_or(true), .overflowed = !finite};
  bool sum_may_overflow = false;
  bool backward_overflowed = false;
  for (size_t parameter = 0; parameter < scans.size(); ++parameter) {
    const Scan& s = scans[parameter];
    result.overflowed |= s.part_overflowed;
    sum_may_overflow |= s.sum_may_overflow;
    backward_overflowed |= s.part_overflowed || (s.reduced_overflowed && !s.has_parts);
    if (s.reduced_overflowed && s.has_parts && !s.part_overflowed && !s.sum_may_overflow) {
      result.findings.push_back(
          {.step = step.index,
           .parameter = run.parameters[parameter].name,
           .quantity = std::string(kReduction),
           .error = kInfinity,
           .explanation = "the reduced gradient is not finite, though its parts are too small to overflow"});
    }
  }
  if (backward_overflowed && !model_allows.value_or(true)) {
    result.findings.push_back(skip_finding(
        step, "", "a gradient is not finite, though the model's values are too small to overflow"));
  }
  if (result.overflowed && !result.skipped) {
    result.findings.push_back(skip_finding(step, causes::kOverflowNotSkipped,
                                           "a gradient is not finite, yet the update was applied"));
  } else if (!result.overflowed && !sum_may_overflow && run.header.holds_all_elements()) {
    result.findings.push_back(skip_finding(step, causes::kSkipWithoutOverflow,
                                           "every gradient is finite, yet the update was skipped"));
  }
  for (int rank = 0; rank < run.header.world_size && result.skipped; ++rank) {
    if (step.scalar(rank, keys::kSkipped).value_or(1) != 0) continue;
    result.findings.push_back(skip_finding(step, causes::kOverflowNotShared,
                                           "other ranks skipped the update, but this one did not"));
    result.findings.back().rank = rank;
    break;
  }
  return result;
}

}  // namespace lockstep::oracles::update
