// Recomputes a step's losses and gradients from its tokens, and compares the recorded ones with them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/record.h"
#include "oracles/update/formula.h"

namespace lockstep::oracles {

namespace quantities {

inline constexpr const char* kChoices = "expert_choices";
inline constexpr const char* kDrops = "expert_drops";
inline constexpr const char* kLastLogits = "last_logits";

}  // namespace quantities

// One recorded quantity against the reference. It fails unless error <= bound, so NaN fails.
struct ModelComparison {
  // "loss", "loss_weight", "gradient" (one rank's own), "reduced_gradient", "grad_norm", or one of
  // `quantities`.
  std::string quantity;
  std::string parameter;  // Empty for all but gradients.
  int rank = -1;          // -1 for a quantity of the whole update.
  int64_t micro_batch = -1;
  double error = 0;   // Relative L2 error; relative to the calibrated floor where the true value vanishes.
  double bound = 0;   // In the same unit.
  std::string cause;  // Of a failure, if a known one fits.
  std::string explanation;
  // If it was surveyed: how far the bound would have grown for a wrong gradient, which gets more replays.
  std::optional<double> widest_bound;
};

struct ModelResult {
  std::string gap;             // Why nothing could be recomputed; empty if it was.
  std::optional<double> loss;  // The reference's mean over all unmasked labels of the update.
  std::vector<ModelComparison> comparisons;
  bool empty = false;  // Every micro-batch was recorded, and none has a token.
  // Whether a correct trainer of these types, at this loss scale, could have met a non-finite gradient.
  bool overflow_possible = false;
  // A known loss of precision in transformers that the record shows, and that the comparisons allow for.
  // Empty if there is none; otherwise a sentence for the report.
  std::string allowance;
  // How many comparisons would fail, but have no bound instead, as a router near a tie may explain them.
  int64_t doubts = 0;
  // If not empty, no loss, gradient or decision would fail had the trainer misread its batches in these ways.
  std::vector<update::Departure> departures;
};

// Gradients that are not finite are not compared; the caller judges them by `overflow_possible`.
// `surveys` is as in VerifierOptions, and changes no bound.
ModelResult check_model(const RunHeader& header, const StepRecord& record, int threads,
                        const std::function<void(std::string_view)>& progress, bool surveys = false);

}  // namespace lockstep::oracles
