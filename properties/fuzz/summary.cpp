#include "properties/fuzz/summary.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/json.h"
#include "properties/fuzz/edges.h"

namespace lockstep::properties::fuzz {
namespace {

constexpr size_t kMissedPairsInText = 4;
constexpr std::array<std::pair<const char*, double>, 6> kQuantiles = {
    {{"min", 0}, {"p10", 0.1}, {"median", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"max", 1}}};

using Groups = std::map<std::string, Tally::Group>;

int64_t total(const Groups& groups) {
  int64_t count = 0;
  for (const auto& [kind, group] : groups) count += group.count;
  return count;
}

double multi_rank_rate(const Campaign& campaign) {
  return static_cast<double>(campaign.tally.multi_rank) / std::max(campaign.cpu_seconds, 1e-6);
}

std::string row(std::string_view name, const Distribution& distribution) {
  std::string text = fmt::format("{:<24}", name);
  for (const auto& [label, share] : kQuantiles)
    text += fmt::format("{:>10.5g}", distribution.quantile(share));
  return text + "\n";
}

std::string distributions_text(const Tally& tally) {
  if (tally.sizes.empty()) return {};
  std::string text = fmt::format("\n{:<24}", "");
  for (const auto& [label, share] : kQuantiles) text += fmt::format("{:>10}", label);
  text += "\n";
  for (const auto& [name, distribution] : tally.sizes) text += row(name, distribution);
  for (const auto& [type, precision] : tally.precisions) {
    if (precision.judged > total(precision.failures))
      text += row(fmt::format("detectable error, {}", name_of(type)), precision.detectable_error);
  }
  return text;
}

std::string precisions_text(const Tally& tally) {
  std::string text =
      fmt::format("\n{:<10}{:>10}{:>10}{:>11}\n", "precision", "judged", "failed", "unchecked");
  for (const auto& [type, precision] : tally.precisions) {
    text += fmt::format("{:<10}{:>10}{:>10}{:>11}\n", name_of(type), precision.judged,
                        total(precision.failures), total(precision.unchecked));
    for (const auto& [kind, group] : precision.failures)
      text += fmt::format("  {} failed {}\n", group.count, kind);
    for (const auto& [why, group] : precision.unchecked)
      text += fmt::format("  {} unchecked: {}\n", group.count, why);
  }
  for (const auto& [why, group] : tally.refusals) text += fmt::format("{} refused: {}\n", group.count, why);
  return text;
}

// Edges are read from the engine's layout, which an outside subject does not have.
std::string coverage_text(const Tally& tally, bool with_edges) {
  PairCoverage::Summary pairs = tally.pairs.summary();
  std::string text = fmt::format("\npairs of feature values: {} of {} reached\n",
                                 pairs.valid - std::ssize(pairs.missed), pairs.valid);
  if (pairs.missed.size() > kMissedPairsInText) {
    pairs.missed.resize(kMissedPairsInText);
    pairs.missed.emplace_back("and more; see --json");
  }
  for (const std::string& pair : pairs.missed) text += fmt::format("  missed {}\n", pair);
  if (!with_edges) return text;
  text += fmt::format("edge cases: {} of {} reached\n",
                      std::ssize(tally.edges) - std::count(tally.edges.begin(), tally.edges.end(), 0),
                      edges().size());
  for (size_t i = 0; i < edges().size(); ++i) {
    text += fmt::format("  {:<28}{:>8}{}", edges()[i].name, tally.edges[i],
                        i % 2 == 1 || i + 1 == edges().size() ? "\n" : "  ");
  }
  return text;
}

Json::Value to_json(const Distribution& distribution) {
  Json::Value json;
  for (const auto& [label, share] : kQuantiles) json[label] = distribution.quantile(share);
  return json;
}

Json::Value to_json(const Groups& groups) {
  Json::Value json = Json::objectValue;
  for (const auto& [kind, group] : groups) json[kind] = group.count;
  return json;
}

Json::Value coverage_json(const Tally& tally, bool with_edges) {
  const PairCoverage::Summary pairs = tally.pairs.summary();
  Json::Value json;
  json["valid_pairs"] = pairs.valid;
  json["reached_pairs"] = pairs.valid - std::ssize(pairs.missed);
  json["missed_pairs"] = to_json_list(pairs.missed);
  for (size_t i = 0; with_edges && i < edges().size(); ++i)
    json["edges"][std::string(edges()[i].name)] = tally.edges[i];
  json["properties"] = Json::objectValue;
  for (const auto& [name, count] : tally.properties) json["properties"][name] = count;
  return json;
}

std::string state_name(const Failure& failure) {
  constexpr std::array kNames = {"shrunk", "intermittent", "unshrunk"};
  return kNames.at(static_cast<size_t>(failure.state));
}

std::string cause_text(const Failure& failure) {
  std::string text = fmt::format("\n{}, in {} case{}\n  {}\n", failure.shrunk.kind, failure.cases,
                                 failure.cases == 1 ? "" : "s", failure.shrunk.detail);
  if (failure.state == Cause::State::kShrunk) {
    text += fmt::format("  needs: {}\n", failure.trigger.empty() ? "nothing unusual" : failure.trigger);
  } else {
    text += failure.state == Cause::State::kIntermittent ? "  not shrunk: it did not fail so again\n"
                                                         : "  not fully shrunk: --shrink-seconds ran out\n";
  }
  text += fmt::format("  replay: {}\n", failure.replay);
  if (failure.script.empty()) return text;
  return text + fmt::format("  script: {}, which {} by itself\n", failure.script.string(),
                            failure.script_shows_fault ? "shows a fault" : "does NOT show the fault");
}

void add_cause(const Failure& failure, Json::Value& entry) {
  entry["cases"] = failure.cases;
  entry["state"] = state_name(failure);
  entry["needs"] = failure.trigger;
  entry["script"] = failure.script.empty() ? Json::Value() : failure.script.string();
  entry["script_shows_fault"] = failure.script_shows_fault;
}

}  // namespace

std::string to_text(const Judgement& failure) {
  return fmt::format("{}: {}\n  {}\n", name_of(failure.property), failure.kind, failure.detail);
}

Json::Value to_json(const Judgement& failure) {
  Json::Value json;
  json["property"] = std::string(name_of(failure.property));
  json["kind"] = failure.kind;
  json["detail"] = failure.detail;
  json["precision"] = std::string(name_of(failure.precision));
  json["ranks"] = failure.ranks;
  json["parameters"] = failure.parameters;
  return json;
}

std::string to_text(const Campaign& campaign) {
  const Tally& tally = campaign.tally;
  std::string text = fmt::format("{} cases judged in {:.1f} s", tally.judged, campaign.seconds);
  if (campaign.cpu_seconds > 0)
    text += fmt::format("; {:.0f} multi-rank cases a second on each core", multi_rank_rate(campaign));
  if (!campaign.subject.empty()) text += " on " + campaign.subject;
  text += '\n';
  text += precisions_text(tally) + distributions_text(tally) + coverage_text(tally, campaign.subject.empty());
  for (const std::filesystem::path& file : campaign.unchecked_files)
    text += fmt::format("saved {}\n", file.string());
  for (const Failure& failure : campaign.failures) {
    if (!campaign.subject.empty()) {
      text += cause_text(failure);
      continue;
    }
    text += fmt::format(
        "\ncase {} failed {}  shrunk from {} ranks and {} parameters to {} and {}\n  replay: {}\n",
        failure.index, to_text(failure.shrunk), failure.drawn.ranks, failure.drawn.parameters,
        failure.shrunk.ranks, failure.shrunk.parameters, failure.replay);
  }
  return text;
}

Json::Value to_json(const Campaign& campaign) {
  const Tally& tally = campaign.tally;
  Json::Value json;
  json["cases"] = tally.judged;
  json["multi_rank_cases"] = tally.multi_rank;
  json["failed"] = tally.failed;
  json["unchecked"] = tally.unchecked;
  json["seconds"] = campaign.seconds;
  json["shrink_seconds"] = campaign.shrink_seconds;
  if (campaign.cpu_seconds > 0) {
    json["cpu_seconds"] = campaign.cpu_seconds;
    json["multi_rank_cases_per_core_second"] = multi_rank_rate(campaign);
  }
  if (!campaign.subject.empty()) {
    json["subject"] = campaign.subject;
    json["refused"] = tally.refused;
    json["refused_by_reason"] = to_json(tally.refusals);
    json["subject_runs"] = campaign.subject_runs;
    json["subject_cpu_seconds"] = campaign.subject_cpu_seconds;
  }
  if (campaign.had_baseline) json["known_failures"] = tally.known_failures;
  json["search"] = to_json(campaign.search);
  json["failures"] = json["unchecked_cases"] = Json::arrayValue;
  for (const Failure& failure : campaign.failures) {
    Json::Value& entry = json["failures"].append(to_json(failure.shrunk));
    entry["case"] = failure.file.string();
    entry["replay"] = failure.replay;
    entry["index"] = failure.index;
    entry["drawn"] = to_json(failure.drawn);
    if (!campaign.subject.empty()) add_cause(failure, entry);
  }
  for (const std::filesystem::path& file : campaign.unchecked_files)
    json["unchecked_cases"].append(file.string());
  json["precisions"] = json["sizes"] = Json::objectValue;
  for (const auto& [type, precision] : tally.precisions) {
    Json::Value& entry = json["precisions"][std::string(name_of(type))];
    entry["cases"] = precision.judged;
    entry["failed"] = total(precision.failures);
    entry["unchecked"] = total(precision.unchecked);
    entry["failed_by_kind"] = to_json(precision.failures);
    entry["unchecked_by_reason"] = to_json(precision.unchecked);
    entry["detectable_error"] = to_json(precision.detectable_error);
    entry["error_over_bound"] = to_json(precision.worst_ratio);
  }
  for (const auto& [name, distribution] : tally.sizes) json["sizes"][name] = to_json(distribution);
  json["coverage"] = coverage_json(tally, campaign.subject.empty());
  return json;
}

}  // namespace lockstep::properties::fuzz
