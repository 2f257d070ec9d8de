#include "oracles/model_scaling.h"

#include <algorithm>
#include <cmath>

#include "oracles/model_bound.h"

namespace lockstep::oracles {
namespace {

// Another trainer's largest value may be this much above a replay's.
constexpr double kOverflowMargin = 2;

}  // namespace

double GradientScaling::share(const RecordedMicroBatch& batch) const {
  return batch.emphasis * (inputs_.reduced_only ? share_in_update(batch) : 1);
}

double GradientScaling::share_in_update(const RecordedMicroBatch& batch) const {
  if (inputs_.total_weight == 0) return 0;
  return header_.recipe.gradient_factor * batch.weight() / inputs_.total_weight;
}

double GradientScaling::smallest_backward_scale(const RecordedMicroBatch& batch) const {
  const auto terms = static_cast<double>(inputs_.micro_batches.size());
  return loss_scale() / std::max(static_cast<double>(inputs_.label_count), batch.divisor() * terms);
}

double GradientScaling::largest_backward_scale(const RecordedMicroBatch& batch) const {
  const double per_rank = static_cast<double>(std::max<int64_t>(1, inputs_.label_count)) / header_.world_size;
  return loss_scale() / std::min(per_rank, batch.divisor());
}

double GradientScaling::local_variance(const RecordedMicroBatch& batch, double square_sum,
                                       int64_t count) const {
  const double scale = smallest_backward_scale(batch) * batch.divisor();
  return rounding_variance(types_.accumulate, square_sum, count, scale);
}

// Each sum over micro-batches and over ranks rounds, as do the divisions before and after a reduction.
// Underflow, unlike rounding, does not shrink with the terms: every rank suffers it in every micro-batch. If
// the terms agree, they all lose the same.
double GradientScaling::reduced_variance(double square_sum, int64_t count) const {
  const auto micro_batches = static_cast<double>(header_.micro_batches);
  const double ranks = header_.world_size;
  const double terms = micro_batches * ranks;
  const double scale = loss_scale() / header_.recipe.gradient_factor;
  const double underflow = rounding_variance(types_.accumulate, 0, count, scale) +
                           rounding_variance(types_.reduce, 0, count, scale);
  return micro_batches * rounding_variance(types_.accumulate, square_sum, 0) +
         (ranks + 2) * rounding_variance(types_.reduce, square_sum, 0) + terms * (2 + terms / 3) * underflow;
}

// Ranks that share a sequence each round their own part of its gradient, and the parts may all but cancel.
// The reference has only their sum. But a replay's error is at least the compute type's rounding of every
// token's term, so in a coarser type it grows with the ratio of the two.
double GradientScaling::replay_factor() const {
  const bool shares_sequences = std::any_of(inputs_.micro_batches.begin(), inputs_.micro_batches.end(),
                                            [](const auto& batch) { return batch.tokens.ids.empty(); });
  if (!inputs_.reduced_only || !shares_sequences) return 1;
  const DType type = coarsest({types_.compute, types_.accumulate, types_.reduce});
  return std::ldexp(1, format_of(types_.compute).digits - format_of(type).digits);
}

bool GradientScaling::forward_could_overflow(const Peaks& peaks) const {
  return kOverflowMargin * peaks.forward > format_of(types_.compute).largest;
}

bool GradientScaling::backward_could_overflow(double peak_sum) const {
  if (types_.compute == DType::kF16 && !inputs_.loss_scale) return true;
  const double largest = std::min({format_of(types_.compute).largest, format_of(types_.accumulate).largest,
                                   format_of(types_.reduce).largest});
  return kOverflowMargin * peak_sum > largest;
}

}  // namespace lockstep::oracles
