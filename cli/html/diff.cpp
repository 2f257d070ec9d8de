#include <fmt/core.h>

#include <algorithm>
#include <boost/algorithm/string/split.hpp>

#include "cli/html/charts.h"
#include "cli/html/parts.h"
#include "oracles/diff/result.h"

namespace lockstep::cli::html {
namespace {

void add_with_code(Node parent, const std::string& text) {
  std::vector<std::string> parts;
  boost::algorithm::split(parts, text, [](char c) { return c == '`'; });
  for (size_t i = 0; i < parts.size(); ++i) parent.add(i % 2 == 1 ? "code" : "span", "", parts[i]);
}

void add_differences(Node page, const Json::Value& report, const Json::Value& figures) {
  if (report["findings"].empty()) return draw_heat_map(page, figures["heat_map"], "B against A");
  const Node pair = page.add("div", "pair");
  const Node card = section(pair, "Where they part ways");
  for (const Json::Value& finding : report["findings"]) {
    const Node entry = card.add("div", "finding");
    entry.add("div", "cause", finding[finding["cause"].isNull() ? "stage" : "cause"].asString());
    entry.add("p", "", finding["explanation"].asString() + ".");
    add_finding_details(entry, finding);
    add_with_code(entry.add("p", "advice"), finding["advice"].asString());
  }
  const std::string culprit = report["findings"][0]["run"].asString();
  if (figures.isMember("heat_map")) return draw_heat_map(pair, figures["heat_map"], "B against A");
  if (!(figures[culprit]["heat_map"]["ratio"].asDouble() <= 1))
    draw_heat_map(pair, figures[culprit]["heat_map"], culprit + " against the reference");
}

void add_stages(Node page, const Json::Value& report) {
  const Node card = section(page, "What was compared");
  const Node checks = card.add("div", "checks");
  for (const std::string_view name : oracles::diff::kStageNames) {
    const std::string stage(name);
    const Json::Value& gap = report["not_checked"][stage];
    const std::string words = oracles::diff::in_words(stage);
    if (std::any_of(report["findings"].begin(), report["findings"].end(),
                    [&](const Json::Value& f) { return f["stage"] == stage; })) {
      add_check(checks, words, "fail", "differs");
    } else {
      add_check(checks, words, gap.isNull() ? "pass" : "unchecked",
                gap.isNull() ? "same" : "not checked: " + gap.asString());
    }
  }
  const Node rows =
      table(card, {"", "trace", "trainer", "ranks", "accumulation", "precision", "starts at", "steps"});
  for (const char* label : {"A", "B"}) {
    const Node row = rows.add("tr");
    row.add("td").add("b", "", label);
    row.add("td", "mono", report["runs"][label]["trace"].asString());
    for (const char* key : {"subject", "ranks", "micro_batches", "precision", "start_step", "steps"})
      row.add("td", "", report["runs"][label][key].asString());
  }
  for (const auto& [key, what] :
       {std::pair("detectable_gradient_error", "gradient"), {"detectable_error", "update"}}) {
    if (report[key].asDouble() > 0)
      card.add("p", "dim",
               fmt::format("A relative difference of {} would have shown in a typical {}.",
                           number(report[key]), what));
  }
  add_notes(card, report["notes"]);
}

void add_distances(Node page, const Json::Value& distances) {
  const auto column = [&](const char* key) {
    Json::Value values = Json::arrayValue;
    for (const Json::Value& step : distances) values.append(step[key]);
    return values;
  };
  const auto has_any = [](const Json::Value& step) {
    return !step["loss_a"].isNull() || step["weights"].asDouble() > 0 || step["gradient"].asDouble() > 0;
  };
  if (distances.size() < 2 || std::none_of(distances.begin(), distances.end(), has_any)) return;
  const Node charts = section(page, "One run against the other",
                              "Relative L2 distances over all tensors. Rounding makes even right runs drift "
                              "apart, so each is also held against the reference from its own state.")
                          .add("div", "charts");
  draw_lines(charts, "loss",
             std::array{Series{"A", "a", column("loss_a")}, Series{"B", "b", column("loss_b")}},
             /*logarithmic=*/false);
  draw_lines(charts, "distance of the gradients", std::array{Series{"distance", "a", column("gradient")}},
             /*logarithmic=*/true);
  draw_lines(charts, "distance of the new weights", std::array{Series{"distance", "a", column("weights")}},
             /*logarithmic=*/true);
}

}  // namespace

void add_diff(Node page, const Json::Value& report, const Json::Value& figures) {
  add_differences(page, report, figures);
  add_stages(page, report);
  add_distances(page, report["distances"]);
  if (!figures.isMember("A") && !figures.isMember("B")) return;
  const Node card = section(page, "Each run against the reference");
  for (const std::string label : {"A", "B"}) {
    if (figures.isMember(label))
      draw_errors(disclosure(card, "Run " + label, report["findings"][0]["run"] == label), figures[label]);
  }
}

}  // namespace lockstep::cli::html
