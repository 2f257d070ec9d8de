#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "cli/html/parts.h"
#include "common/error.h"
#include "common/json.h"
#include "oracles/report.h"

namespace lockstep::cli::html {
namespace {

constexpr Json::ArrayIndex kMostFailures = 50;
constexpr Json::ArrayIndex kMostMissedPairs = 200;

// The page must outlive the folder of failures, as in a CI job's artifacts.
void add_case(Node entry, const std::string& file) {
  try {
    const std::string text = to_json_text(read_json_file(file));
    disclosure(entry, "The case: " + file).add("pre", "command", text);
  } catch (const InputError& error) {
    entry.add("p", "dim", error.what());
  }
}

void add_failures(Node page, const Json::Value& failures) {
  if (failures.empty()) return;
  const Node card = section(page, "Failures", "Each is the smallest case that was found to fail in its way.");
  for (Json::ArrayIndex i = 0; i < std::min(failures.size(), kMostFailures); ++i) {
    const Json::Value& failure = failures[i];
    const Node entry = card.add("div", "finding");
    entry.add("div", "cause", failure["kind"].asString());
    entry.add("p", "", failure["detail"].asString());
    const Node facts = entry.add(
        "p", "dim",
        fmt::format("Property {}; {}, {} and {}", failure["property"].asString(),
                    failure["precision"].asString(), oracles::counted(failure["ranks"].asInt64(), "rank"),
                    oracles::counted(failure["parameters"].asInt64(), "parameter")));
    if (failure.isMember("drawn"))
      facts.text(fmt::format(", from {} and {}", number(failure["drawn"]["ranks"]),
                             number(failure["drawn"]["parameters"])));
    for (const char* key : {"cases", "needs", "state", "script"}) {
      if (!failure[key].asString().empty()) facts.text(fmt::format("; {}: {}", key, failure[key].asString()));
    }
    if (failure.isMember("replay")) entry.add("pre", "command", failure["replay"].asString());
    add_case(entry, failure["case"].asString());
  }
  if (failures.size() > kMostFailures)
    card.add("p", "dim", fmt::format("And {} more; see --json.", failures.size() - kMostFailures));
}

void add_precisions(Node card, const Json::Value& precisions) {
  const Node rows = table(
      card, {"precision", "judged", "failed", "unchecked", "median visible error", "worst error over bound"});
  for (const std::string& name : precisions.getMemberNames()) {
    const Json::Value& precision = precisions[name];
    const Node row = rows.add("tr");
    row.add("td", "", name);
    const bool any_passed = precision["cases"].asInt64() > precision["failed"].asInt64();
    for (const char* key : {"cases", "failed", "unchecked"}) row.add("td", "", number(precision[key]));
    row.add("td", "", number(any_passed ? precision["detectable_error"]["median"] : Json::Value()));
    row.add("td", "", number(any_passed ? precision["error_over_bound"]["max"] : Json::Value()));
    for (const std::string& why : precision["unchecked_by_reason"].getMemberNames())
      card.add(
          "p", "dim",
          fmt::format("{} unchecked in {}: {}", number(precision["unchecked_by_reason"][why]), name, why));
  }
}

void add_bars(Node card, std::string_view title, const Json::Value& counts) {
  if (counts.empty()) return;
  card.add("h3", "", title);
  double most = 1;
  for (const Json::Value& count : counts) most = std::max(most, count.asDouble());
  const Node bars = card.add("div", "bars");
  for (const std::string& name : counts.getMemberNames()) {
    const double count = counts[name].asDouble();
    const Node bar = bars.add("div", count == 0 ? "bar unchecked" : "bar");
    const Node ends = bar.add("div", "ends");
    ends.add("span", "", name);
    ends.add("span", "", count == 0 ? "missed" : number(counts[name]));
    bar.add("div", "track")
        .add("div")
        .set("style", fmt::format("width:{:.0f}%", 100 * std::log1p(count) / std::log1p(most)));
  }
}

void add_coverage(Node page, const Json::Value& coverage) {
  const Node card = section(page, "Coverage", "How many cases reached each, on a logarithmic scale.");
  add_bars(card, "Properties", coverage["properties"]);
  add_bars(card, "Edge cases", coverage["edges"]);
  const Json::Value& missed = coverage["missed_pairs"];
  if (missed.empty()) return;
  std::string list;
  for (Json::ArrayIndex i = 0; i < std::min(missed.size(), kMostMissedPairs); ++i)
    list += missed[i].asString() + "\n";
  if (missed.size() > kMostMissedPairs) list += "and more; see --json";
  disclosure(card, fmt::format("Pairs of feature values that no case had: {}", missed.size()))
      .add("pre", "", list);
}

}  // namespace

void add_fuzz(Node page, const Json::Value& report) {
  add_failures(page, report["failures"]);
  if (!report.isMember("coverage")) return;  // One case was replayed.
  const Json::Value& coverage = report["coverage"];
  const Node card = section(page, "What was checked",
                            fmt::format("Cases were drawn from seed {}.", number(report["seed"])));
  const Node tiles = card.add("div", "tiles");
  add_tile(tiles, "cases judged", number(report["cases"]));
  add_tile(tiles, "failed", number(report["failed"]), report["failed"].asInt64() > 0 ? "fail" : "pass");
  add_tile(tiles, "unchecked", number(report["unchecked"]));
  if (report.isMember("refused")) add_tile(tiles, "refused by the subject", number(report["refused"]));
  if (report.isMember("known_failures"))
    add_tile(tiles, "failed as in the baseline", number(report["known_failures"]));
  add_tile(tiles, fmt::format("of {} feature pairs", number(coverage["valid_pairs"])),
           number(coverage["reached_pairs"]));
  add_tile(tiles, "seconds", fmt::format("{:.1f}", report["seconds"].asDouble()));
  add_precisions(card, report["precisions"]);
  for (const std::string& why : report["refused_by_reason"].getMemberNames())
    card.add("p", "dim", fmt::format("{} refused: {}", number(report["refused_by_reason"][why]), why));
  add_coverage(page, coverage);
}

}  // namespace lockstep::cli::html
