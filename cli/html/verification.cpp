#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "cli/html/charts.h"
#include "cli/html/parts.h"
#include "common/json.h"
#include "oracles/causes.h"
#include "oracles/report.h"

namespace lockstep::cli::html {
namespace {

constexpr size_t kMostCauses = 6;
constexpr Json::ArrayIndex kMostFindings = 100;

// The check that a finding's quantity belongs to, where their names differ.
std::string_view check_of(const std::string& quantity) {
  static const std::map<std::string_view, std::string_view> kChecks = {{"loss", "forward"},
                                                                       {"loss_weight", "forward"},
                                                                       {"last_logits", "forward"},
                                                                       {"expert_choices", "forward"},
                                                                       {"expert_drops", "forward"},
                                                                       {"gradient", "backward"},
                                                                       {"reduced_gradient", "backward"},
                                                                       {"reduction", "reduction"},
                                                                       {"grad_norm", "norm"},
                                                                       {"exp_avg", "state"},
                                                                       {"exp_avg_sq", "state"},
                                                                       {"momentum", "state"},
                                                                       {"accumulated", "state"},
                                                                       {"updates", "state"},
                                                                       {"replicas", "replicas"},
                                                                       {"loss_scale", "loss-scale"}};
  const auto found = kChecks.find(quantity);
  return found == kChecks.end() ? "update" : found->second;
}

// Without reduced_grad, a wrong reduction shows only in what follows from it.
bool counts_against(const Json::Value& finding, std::string_view check) {
  const std::string_view own = check_of(finding["quantity"].asString());
  return own == check || (check == "reduction" && own != "backward" &&
                          oracles::causes::is_of_gradient(finding["cause"].asString()));
}

void add_diagnosis(Node parent, const Json::Value& report, const Json::Value& figures) {
  const Json::Value& heat_map = figures["heat_map"];
  std::vector<std::vector<const Json::Value*>> by_cause;
  for (const Json::Value& finding : report["findings"]) {
    const auto known = std::find_if(by_cause.begin(), by_cause.end(), [&](const auto& list) {
      return (*list[0])["cause"] == finding["cause"] && (*list[0])["explanation"] == finding["explanation"];
    });
    (known == by_cause.end() ? by_cause.emplace_back() : *known).push_back(&finding);
  }
  if (by_cause.empty()) return;
  const Node card = section(parent, "Diagnosis");
  for (size_t i = 0; i < std::min(by_cause.size(), kMostCauses); ++i) {
    const std::vector<const Json::Value*>& findings = by_cause[i];
    const auto drawn = std::find_if(findings.begin(), findings.end(), [&](const Json::Value* finding) {
      return (*finding)["step"] == (*findings[0])["step"] &&
             (*finding)["parameter"] == heat_map["parameter"] &&
             (*finding)["quantity"] == heat_map["quantity"];
    });
    const Json::Value& shown = drawn == findings.end() ? *findings[0] : **drawn;
    const Node entry = card.add("div", "finding");
    entry.add("div", "cause", shown["cause"].isNull() ? "unknown cause" : shown["cause"].asString());
    entry.add("p", "",
              sentence(shown["explanation"].isNull() ? "no known wrong formula fits"
                                                     : shown["explanation"].asString()) +
                  ".");
    add_finding_details(entry, shown);
    if (findings.size() > 1)
      entry.add("p", "dim",
                fmt::format("And {} like it.", oracles::counted(std::ssize(findings) - 1, "more finding")));
    if (by_cause.size() == 1 && report["steps"].asInt64() > 1)
      draw_quantity(card, figures, shown["quantity"].asString());
  }
  if (by_cause.size() > kMostCauses)
    card.add("p", "dim", fmt::format("And {} more; see --json.", by_cause.size() - kMostCauses));
}

void add_coverage(Node parent, const Json::Value& report) {
  const Node card = section(parent, "What was checked");
  const Node checks = card.add("div", "checks");
  for (const bool made : {true, false}) {
    for (const std::string_view name : oracles::kCheckNames) {
      const Json::Value& gap = report["not_checked"][std::string(name)];
      const auto failures = std::count_if(report["findings"].begin(), report["findings"].end(),
                                          [&](const Json::Value& f) { return counts_against(f, name); });
      if (made != (gap.isNull() || failures > 0)) continue;
      if (failures > 0) {
        add_check(checks, name, "fail", oracles::counted(failures, "finding"));
      } else {
        add_check(checks, name, made ? "pass" : "unchecked", made ? "" : "not checked: " + gap.asString());
      }
    }
  }
  const Node tiles = card.add("div", "tiles");
  add_tile(tiles, "steps judged", number(report["steps"]));
  if (!report["skipped_steps"].empty())
    add_tile(tiles, "steps skipped", std::to_string(report["skipped_steps"].size()));
  add_tile(tiles, "worst error over bound", number(report["worst_ratio"]));
  for (const auto& [key, label] :
       {std::pair("detectable_gradient_error", "smallest visible error, typical gradient"),
        {"detectable_error", "smallest visible error, typical update"}}) {
    if (std::isfinite(report[key].asDouble())) add_tile(tiles, label, number(report[key]));
  }
  for (const std::string& cause : report["allowed"].getMemberNames())
    card.add("p", "dim",
             fmt::format("Allowed: {}, in {}.", cause,
                         oracles::counted(report["allowed"][cause].asInt64(), "finding")));
  add_notes(card, report["notes"]);
}

void add_findings(Node parent, const Json::Value& report) {
  const Json::Value& findings = report["findings"];
  if (findings.empty()) return;
  const Json::ArrayIndex shown = std::min(findings.size(), kMostFindings);
  const Node rows = table(
      disclosure(section(parent, "Findings"),
                 fmt::format("Show {} of {}", shown, findings.size() + report["findings_omitted"].asInt64())),
      {"step", "quantity", "tensor", "error", "bound", "cause"});
  for (Json::ArrayIndex i = 0; i < shown; ++i) {
    const Node row = rows.add("tr");
    row.add("td", "", number(findings[i]["step"]));
    row.add("td", "", findings[i]["quantity"].asString());
    row.add("td", "mono", findings[i]["parameter"].asString());
    for (const char* key : {"error", "bound"}) row.add("td", "", number(findings[i][key]));
    row.add("td", "", findings[i]["cause"].asString());
  }
}

}  // namespace

void add_verification(Node page, const Json::Value& report, const Json::Value& figures) {
  draw_timelines(page, figures["timelines"]);
  if (report.isMember("checked")) {
    const bool fails = !report["findings"].empty();
    const bool shows_fault = fails && !(figures["heat_map"]["ratio"].asDouble() <= 1);
    if (fails) {
      const Node first = page.add("div", "pair");
      add_diagnosis(first, report, figures);
      if (shows_fault) draw_heat_map(first, figures["heat_map"], "against the reference");
    }
    add_coverage(page, report);
    draw_errors(page, figures);
    const Node last = page.add("div", "pair");
    if (!shows_fault) draw_heat_map(last, figures["heat_map"], "against the reference");
    const Json::Value& losses = report["losses"];
    if (std::any_of(losses.begin(), losses.end(), [](const Json::Value& loss) { return !loss.isNull(); }))
      draw_lines(section(last, "Loss").add("div", "charts"), "by step",
                 std::array{Series{"loss", "a", losses}}, /*logarithmic=*/false);
    add_findings(page, report);
  }
  if (report["case"].isObject())
    section(page, "Replay", "Save this as case.json, and run: lockstep verify case.json")
        .add("pre", "command", to_json_text(report["case"], /*indented=*/false));
}

void add_repro(Node page, const Json::Value& report, const Json::Value& figures) {
  const Json::Value& bugs = report["bugs"];
  if (bugs.size() == 1) {
    if (figures["report"].isNull()) section(page, "Diagnosis").add("pre", "", bugs[0]["symptom"].asString());
    add_verification(page, figures["report"], figures);
  }
  const Node card = section(page, bugs.size() == 1 ? "The reported bug" : "The reported bugs");
  for (const Json::Value& bug : bugs) {
    const bool shown = bug["caught"].asBool() && bug["fixed_passes"].asBool();
    std::string remark = bug["fault"].asString();
    if (bug.isMember("caught")) {
      remark += fmt::format(" {}; without it the run {}.", bug["caught"].asBool() ? "Caught" : "NOT CAUGHT",
                            bug["fixed_passes"].asBool() ? "passes" : "DOES NOT PASS");
    }
    add_check(card, bug["name"].asString(), !bug.isMember("caught") ? "unchecked" : (shown ? "pass" : "fail"),
              remark + " " + bug["url"].asString());
  }
}

}  // namespace lockstep::cli::html
