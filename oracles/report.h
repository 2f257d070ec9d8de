// What a verification found, and what it looked at.
#pragma once

#include <json/value.h>

#include <array>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::oracles {

enum class Verdict { kPass, kFail, kUnchecked };

// Elements [begin, end) of a tensor, and the rank that owns them.
struct Shard {
  int rank = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

struct Finding {
  int64_t step = 0;
  std::string parameter;  // Empty for a quantity of the whole step.
  std::string quantity;
  double error = 0;  // Relative L2 error.
  // The largest error of this pattern that rounding explains; 0 where the bits must be equal.
  double bound = 0;
  std::string cause;  // Empty if no known wrong formula fits.
  std::string explanation;
  int rank = -1;  // These three are -1 where they do not apply.
  int64_t micro_batch = -1;
  int64_t element = -1;  // The worst one, counted row by row.
  std::vector<Shard> shards;
};

// What --require may name.
enum class Check {
  kForward,
  kBackward,
  kReduction,
  kNorm,
  kUpdate,
  kState,
  kReplicas,
  kLossScale,
  kAllParameters
};
inline constexpr std::array<std::string_view, 9> kCheckNames = {"forward",  "backward",   "reduction",
                                                                "norm",     "update",     "state",
                                                                "replicas", "loss-scale", "all-parameters"};

struct QuantitySummary {
  int64_t comparisons = 0;
  double worst_error = 0;
  double worst_ratio = 0;  // Error over bound.
};

struct Report {
  Verdict verdict = Verdict::kUnchecked;
  std::string reason;  // Why the verdict is `unchecked`.
  std::string subject;
  int64_t steps = 0;
  std::vector<int64_t> skipped_steps;

  std::vector<Finding> findings;  // By step. Of a long list, each tensor keeps at least its first.
  int64_t findings_omitted = 0;
  std::map<std::string, int64_t> allowed;  // How many findings each allowed cause accounted for.
  std::set<std::string> notes;             // What the bounds allow for, beyond the types that were asked for.

  std::vector<std::optional<double>> losses;  // By step: the reference's, or without one the recorded mean.
  double worst_error = 0;
  double worst_ratio = 0;
  std::map<std::string, QuantitySummary, std::less<>> quantities;

  // The smallest relative error in a tensor's update that would have been seen, at that tensor's sharpest
  // step: for the median element, and for the coarsest tensor. Infinite if no weight was due to move.
  double detectable_error = 0;
  double coarsest_detectable_error = 0;
  double parameter_share = 0;  // Of the recorded elements that were due to move, those judged finely enough.
  // The same two for gradients. Infinite if none was compared with the model's.
  double detectable_gradient_error = std::numeric_limits<double>::infinity();
  double coarsest_detectable_gradient_error = std::numeric_limits<double>::infinity();
  std::array<std::string, kCheckNames.size()> gaps;  // By Check: why it was not made; empty if it was.
  Json::Value figures;  // What a page draws, if VerifierOptions::draws. See figures.h.
};

// One comparison with the reference, passed or not.
struct Measure {
  int64_t step = 0;
  std::string_view parameter;  // Empty for a quantity of the whole step.
  std::string_view quantity;
  double error = 0;
  double ratio = 0;       // Error over bound.
  double detectable = 0;  // The smallest relative error that would have failed; 0 if nothing was to change.
};

// Names come from a user's file. Neither XML nor a terminal takes control characters or broken UTF-8 as text.
std::string printable(std::string_view text);
// "1 step", "2 steps"
std::string counted(int64_t count, std::string_view noun);
const char* verdict_name(Verdict verdict);
// "step 0, update of fc.weight: error 0.766, bound 0.167"
std::string headline(const Finding& finding);
Json::Value to_json(const Finding& finding);

std::string to_text(const Report& report);
Json::Value to_json(const Report& report);
std::string to_junit(const Report& report);

}  // namespace lockstep::oracles
