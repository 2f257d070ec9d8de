// Where two runs part ways, and what was compared to find out.
#pragma once

#include <json/value.h>

#include <array>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "oracles/report.h"

namespace lockstep::oracles::diff {

// In the order in which each feeds the next.
enum class Stage { kRecipe, kBatch, kStart, kSamples, kGradient, kUpdate };
inline constexpr std::array<std::string_view, 6> kStageNames = {"recipe",  "global_batch", "initial_state",
                                                                "samples", "gradient",     "update"};

struct Difference {
  Stage stage;
  // Its step counts from the first that the runs share. Its error is 0 unless values were compared.
  Finding finding;
  std::string advice;
  std::string run;  // "A" or "B", if one of them is at fault.
};

struct StepDistances {
  std::array<std::optional<double>, 2> losses;
  std::optional<double>
      gradient;  // Relative L2 distances over all tensors. That of the weights is after the step.
  double weights = 0;
};

struct Result {
  void add(Stage stage, std::string_view cause, std::string explanation, std::string advice,
           std::string run = {});
  void miss(Stage stage, std::string why);
  // Something could be neither failed nor passed, so the runs cannot be said to agree.
  void doubt(Stage stage, const std::string& why);

  Verdict verdict = Verdict::kUnchecked;
  std::string reason;                   // Why the verdict is `unchecked`.
  Json::Value runs;                     // Under "A" and "B", what each is.
  std::string resumed;                  // The run that starts from the other's later state, if one does.
  int64_t step = 0;                     // The one being compared, and in the end how many were.
  std::vector<Difference> differences;  // All are of one step, and the first stage comes first.
  std::vector<StepDistances> distances;
  std::array<std::string, kStageNames.size()> gaps;  // By Stage: why it was not compared in full.
  std::set<std::string> notes;
  // The smallest relative difference that would have shown in a typical tensor; 0 for equal bits.
  std::optional<double> detectable_gradient_error;
  std::optional<double> detectable_error;
  Json::Value figures;  // Each run's under "A" and "B", and a `heat_map` of one against the other.
};

// "global batch"
std::string in_words(std::string_view stage_name);
// The verdict, in a sentence.
std::string summary(const Result& result);
std::string to_text(const Result& result);
Json::Value to_json(const Result& result);

}  // namespace lockstep::oracles::diff
