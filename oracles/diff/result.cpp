#include "oracles/diff/result.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/json.h"
#include "common/version.h"

namespace lockstep::oracles::diff {
namespace {

std::string_view name_of(Stage stage) { return kStageNames[static_cast<size_t>(stage)]; }

bool differs(const Result& result, size_t stage) {
  return std::any_of(result.differences.begin(), result.differences.end(),
                     [&](const Difference& d) { return static_cast<size_t>(d.stage) == stage; });
}

Json::Value number_or_null(std::optional<double> value) {
  return value ? Json::Value(*value) : Json::Value();
}

std::string run_text(const std::string& label, const Json::Value& run) {
  const int64_t first = run["first_compared_step"].asInt64();
  return fmt::format("{:<14} {}: {}\n{:<14} {}, accumulation {}, {}, {} from update {}{}\n", label,
                     printable(run["trace"].asString()), printable(run["subject"].asString()), "",
                     counted(run["ranks"].asInt64(), "rank"), run["micro_batches"].asInt64(),
                     run["precision"].asString(), counted(run["steps"].asInt64(), "step"),
                     run["start_step"].asInt64(),
                     first > 0 ? fmt::format("; compared from its step {}", first) : "");
}

std::string difference_text(const Difference& difference) {
  const Finding& finding = difference.finding;
  std::string text =
      fmt::format("\n{}{}: {}\n", in_words(name_of(difference.stage)),
                  finding.cause.empty() ? "" : ", " + finding.cause, printable(finding.explanation));
  if (finding.error != 0) text += fmt::format("  {}\n", headline(finding));
  return text + fmt::format("  {}\n", printable(difference.advice));
}

}  // namespace

std::string in_words(std::string_view stage_name) {
  std::string words(stage_name);
  std::replace(words.begin(), words.end(), '_', ' ');
  return words;
}

void Result::add(Stage stage, std::string_view cause, std::string explanation, std::string advice,
                 std::string run) {
  differences.push_back({stage,
                         {.step = step,
                          .quantity = std::string(name_of(stage)),
                          .cause = std::string(cause),
                          .explanation = std::move(explanation)},
                         std::move(advice),
                         std::move(run)});
}

void Result::miss(Stage stage, std::string why) {
  if (std::string& gap = gaps[static_cast<size_t>(stage)]; gap.empty()) gap = std::move(why);
}

void Result::doubt(Stage stage, const std::string& why) {
  if (!reason.empty()) return miss(stage, why);
  gaps[static_cast<size_t>(stage)] = reason = why;
}

std::string summary(const Result& result) {
  if (result.verdict == Verdict::kUnchecked) return printable(result.reason);
  if (result.verdict == Verdict::kFail) {
    const Difference& first = result.differences.front();
    return fmt::format("the runs first differ in {}, at step {}", in_words(name_of(first.stage)),
                       first.finding.step);
  }
  std::string resume = result.resumed.empty() ? "" : result.resumed + " resumes the other run's state";
  if (result.step == 0) return resume;
  return fmt::format("{}{}the runs agree {} over {}", resume, resume.empty() ? "" : ", and ",
                     result.detectable_error == 0.0 ? "exactly" : "within rounding",
                     counted(result.step, "step"));
}

std::string to_text(const Result& result) {
  std::string text = run_text("A", result.runs["A"]) + run_text("B", result.runs["B"]) + "\n";
  for (size_t i = 0; i < kStageNames.size(); ++i) {
    const std::string agreement =
        result.gaps[i].empty() ? "same" : "not checked: " + printable(result.gaps[i]);
    text += fmt::format("{:<14} {}\n", in_words(kStageNames[i]), differs(result, i) ? "DIFFERS" : agreement);
  }
  const auto add_detectable = [&](const char* what, std::optional<double> error) {
    if (error > 0.0)
      text += fmt::format("detectable     a relative difference of {:.2g} in a typical {}\n", *error, what);
  };
  add_detectable("gradient", result.detectable_gradient_error);
  add_detectable("update", result.detectable_error);
  if (!result.distances.empty() && result.distances.back().weights > 0) {
    text += fmt::format("drift          the weights end {:.2g} apart, relative to their norm\n",
                        result.distances.back().weights);
  }
  for (const std::string& note : result.notes) text += fmt::format("note           {}\n", printable(note));
  for (const Difference& difference : result.differences) text += difference_text(difference);
  return text + fmt::format("\n{}: {}\n", verdict_name(result.verdict), summary(result));
}

Json::Value to_json(const Result& result) {
  Json::Value json;
  json["verdict"] = verdict_name(result.verdict);
  json["reason"] = result.verdict == Verdict::kUnchecked ? Json::Value(result.reason) : Json::Value();
  json["summary"] = summary(result);
  json["lockstep"] = std::string(version());
  json["runs"] = result.runs;
  json["resumed"] = result.resumed.empty() ? Json::Value() : Json::Value(result.resumed);
  json["steps"] = result.step;
  json["findings"] = json["checked"] = json["distances"] = Json::arrayValue;
  for (const Difference& difference : result.differences) {
    Json::Value& entry = json["findings"].append(to_json(difference.finding));
    entry["stage"] = std::string(name_of(difference.stage));
    entry["run"] = difference.run.empty() ? Json::Value() : Json::Value(difference.run);
    entry["advice"] = difference.advice;
    if (difference.finding.error == 0) entry["error"] = entry["bound"] = Json::Value();
  }
  json["first_difference"] = result.differences.empty() ? Json::Value() : json["findings"][0]["stage"];
  json["not_checked"] = Json::objectValue;
  for (size_t i = 0; i < kStageNames.size(); ++i) {
    const std::string name(kStageNames[i]);
    if (result.gaps[i].empty() || differs(result, i)) {
      json["checked"].append(name);
    } else {
      json["not_checked"][name] = result.gaps[i];
    }
  }
  for (const StepDistances& step : result.distances) {
    Json::Value& entry = json["distances"].append(Json::objectValue);
    entry["loss_a"] = number_or_null(step.losses[0]);
    entry["loss_b"] = number_or_null(step.losses[1]);
    entry["gradient"] = number_or_null(step.gradient);
    entry["weights"] = step.weights;
  }
  json["notes"] = to_json_list(result.notes);
  json["detectable_gradient_error"] = number_or_null(result.detectable_gradient_error);
  json["detectable_error"] = number_or_null(result.detectable_error);
  return json;
}

}  // namespace lockstep::oracles::diff
