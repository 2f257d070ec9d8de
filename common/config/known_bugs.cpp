#include "common/config/known_bugs.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "common/config/bug_table.h"
#include "common/error.h"

namespace lockstep {
namespace {

constexpr Release kClipsByDefault = {0, 19, 3};

// A run, and what it assumes beyond the config.
struct Candidate {
  DeepSpeedRun run;
  std::vector<std::string> assumptions;
};

DeepSpeedRun plain_run(const Settings& settings, const Surroundings& surroundings, const Release& release) {
  DeepSpeedRun run = {settings};
  if (!run.batch.ranks_known) run.plan.ranks = 2;
  if (!run.clip_stated && release < kClipsByDefault) run.recipe.clip = 0;
  if (surroundings.has_model()) run.largest_muon_matrix = 0;
  for (ParameterGroup& group : run.recipe.groups) {
    for (const ParameterSpec& parameter : std::exchange(group.parameters, {})) {
      if (group.optimizer != Optimizer::kMuon || !surroundings.has_model()) continue;
      run.largest_muon_matrix = std::max(*run.largest_muon_matrix, element_count(parameter.shape));
    }
  }
  for (const char* key : {"stage3_module_granularity_threshold", "module_granularity_threshold"}) {
    const Json::Value& threshold = settings.json["zero_optimization"][key];
    run.makes_leaves |= threshold.isNumeric() && threshold.asDouble() > 0;
  }
  run.json = {};
  return run;
}

// Every combination of the choices that the config leaves to its caller.
std::vector<Candidate> candidates_of(const DeepSpeedRun& plain) {
  std::vector<Candidate> all = {{plain, {}}};
  const auto branch = [&](bool open, const std::string& assumption, auto change) {
    for (size_t i = open ? all.size() : 0; i-- > 0;) {
      Candidate other = all[i];
      change(other.run);
      other.assumptions.push_back(assumption);
      if (!(other.run.precision.fp16 && other.run.precision.bf16)) all.push_back(std::move(other));
    }
  };
  branch(plain.precision.bf16_auto, "bf16 is on", [](auto& run) { run.precision.bf16 = true; });
  branch(plain.precision.fp16_auto, "fp16 is on", [](auto& run) {
    run.precision.fp16 = true;
    run.recipe.loss_scaling = run.precision.loss_scaling;
  });
  const bool single = plain.plan.micro_batches == 1;
  branch(plain.batch.accumulation_open, single ? "it accumulates several micro-batches" : "",
         [&](auto& run) { run.plan.micro_batches = single ? 4 : 1; });
  branch(!plain.batch.ranks_given && plain.plan.ranks == 1, "it runs on several ranks",
         [](auto& run) { run.plan.ranks = 2; });
  branch(!plain.batch.ranks_known && plain.predivide > 1 && plain.predivide < 1e6, "",
         [](auto& run) { run.plan.ranks = run.predivide == 2 ? 3 : static_cast<int>(run.predivide); });
  branch(plain.optimizer.type.empty(), "", [](auto& run) { run.optimizer.type = "adamw"; });
  return all;
}

bool shows(const Surroundings& surroundings, ModelTrait trait) {
  const auto any = [&](auto holds) {
    return std::any_of(surroundings.parameters.begin(), surroundings.parameters.end(), holds);
  };
  switch (trait) {
    case ModelTrait::kExperts:
      return any([](const ParameterSpec& p) { return p.name.find(".experts.") != std::string::npos; });
    case ModelTrait::kEmptyParameter:
      return any([](const ParameterSpec& p) { return element_count(p.shape) == 0; });
    case ModelTrait::kTiedHead:
      return !any([](const ParameterSpec& p) { return p.name == "lm_head.weight"; });
    default:
      return true;
  }
}

std::string releases_of(const KnownBug& bug) {
  const std::string since = bug.first == kEver ? "" : fmt::format("since {}, ", release_name(bug.first));
  if (bug.fixed == kOpen) return since + "no fix is known";
  return fmt::format("{}fixed in {}", since, release_name(bug.fixed));
}

}  // namespace

Release parse_release(std::string_view text) {
  std::string_view rest = text;
  for (const std::string_view prefix : {"deepspeed", "==", " ", "v"}) {
    if (rest.starts_with(prefix)) rest.remove_prefix(prefix.size());
  }
  Release release = {};
  size_t parts = 0;
  while (parts < release.size()) {
    const std::from_chars_result parsed =
        std::from_chars(rest.data(), rest.data() + rest.size(), release[parts]);
    if (parsed.ec != std::errc() || release[parts] < 0 || release[parts] >= kOpen[0]) break;
    rest.remove_prefix(parsed.ptr - rest.data());
    if (++parts == release.size() || rest.empty()) {
      if (parts > 1) return release;
    }
    if (!rest.starts_with('.')) break;
    rest.remove_prefix(1);
  }
  throw InputError(fmt::format("--deepspeed is \"{}\", but must be a release such as 0.19.2", text));
}

std::string release_name(const Release& release) { return fmt::format("{}", fmt::join(release, ".")); }

std::vector<BugMatch> match_known_bugs(const Settings& settings, const Surroundings& surroundings,
                                       const Release& release) {
  if (settings.recipe.groups.empty()) return {};
  const std::vector<Candidate> candidates = candidates_of(plain_run(settings, surroundings, release));
  std::vector<BugMatch> matches;
  for (const KnownBug& bug : all_known_bugs()) {
    const auto triggers = [&](const Candidate& candidate) { return bug.triggers(candidate.run); };
    const auto first = std::find_if(candidates.begin(), candidates.end(), triggers);
    if (release < bug.first || release >= bug.fixed || first == candidates.end()) continue;
    BugMatch match = {bug.id, bug.exposure, std::string(bug.effect), std::string(bug.condition),
                      releases_of(bug)};
    if (surroundings.has_model() && bug.trait != ModelTrait::kNone) {
      if (!shows(surroundings, bug.trait)) continue;
      match.exposure = bug.trait == ModelTrait::kLargeMatrix ? Exposure::kCertain : Exposure::kConditional;
      if (match.exposure == Exposure::kCertain) match.condition.clear();
    }
    if (!std::all_of(candidates.begin(), candidates.end(), triggers)) {
      std::vector<std::string> conditions = first->assumptions;
      conditions.push_back(match.condition);
      std::erase(conditions, "");
      if (conditions.empty())
        conditions.emplace_back("the rank count and what the config leaves to its caller turn out so");
      match.condition = fmt::format("{}", fmt::join(conditions, " and "));
      match.exposure = std::max(match.exposure, Exposure::kConditional);
    }
    matches.push_back(std::move(match));
  }
  std::stable_sort(matches.begin(), matches.end(),
                   [](const BugMatch& a, const BugMatch& b) { return a.exposure < b.exposure; });
  return matches;
}

}  // namespace lockstep
