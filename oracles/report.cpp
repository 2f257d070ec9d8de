#include "oracles/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/locale/utf.hpp>
#include <cmath>
#include <pugixml.hpp>
#include <sstream>

#include "common/json.h"
#include "common/version.h"

namespace lockstep::oracles {
namespace {

constexpr size_t kFindingsInText = 12;
constexpr size_t kShardsInText = 4;

std::string cause_line(const Finding& finding) {
  if (!finding.cause.empty()) return fmt::format("cause: {} ({})", finding.cause, finding.explanation);
  return finding.explanation.empty() ? "no known wrong formula fits" : finding.explanation;
}

std::string place_line(const Finding& finding) {
  std::vector<std::string> parts;
  for (const Shard& shard : finding.shards) {
    if (parts.size() == kShardsInText) {
      parts.push_back(fmt::format("{} more", finding.shards.size() - kShardsInText));
      break;
    }
    parts.push_back(fmt::format("[{}, {}) on rank {}", shard.begin, shard.end, shard.rank));
  }
  std::string text = parts.empty() ? "" : fmt::format("elements {}", fmt::join(parts, ", "));
  if (finding.element >= 0)
    text += fmt::format("{}worst at element {}", text.empty() ? "" : "; ", finding.element);
  return text;
}

// The first step's findings, with each cause said once, and then only findings that bring a new cause.
std::string findings_text(const Report& report) {
  std::vector<std::pair<std::string, std::vector<const Finding*>>> by_cause;
  for (const Finding& finding : report.findings) {
    const std::string cause = cause_line(finding);
    const auto known = std::find_if(by_cause.begin(), by_cause.end(),
                                    [&](const auto& entry) { return entry.first == cause; });
    if (known == by_cause.end() && by_cause.size() < kFindingsInText) {
      by_cause.push_back({cause, {&finding}});
    } else if (known != by_cause.end() && known->second.front()->step == finding.step &&
               known->second.size() < kFindingsInText) {
      known->second.push_back(&finding);
    }
  }
  std::string text;
  int64_t unlisted = std::ssize(report.findings) + report.findings_omitted;
  for (const auto& [cause, findings] : by_cause) {
    text += fmt::format("\n{}\n", cause);
    for (const Finding* finding : findings) {
      text += fmt::format("  {}\n", headline(*finding));
      if (const std::string place = place_line(*finding); finding == findings.front() && !place.empty())
        text += fmt::format("    {}\n", place);
    }
    unlisted -= std::ssize(findings);
  }
  return unlisted == 0 ? text
                       : text + fmt::format("  and {}; see --json\n", counted(unlisted, "more finding"));
}

std::string summary_line(const Report& report) {
  if (report.verdict == Verdict::kUnchecked) return printable(report.reason);
  if (report.verdict == Verdict::kFail) {
    return fmt::format("{}, the first at step {}",
                       counted(std::ssize(report.findings) + report.findings_omitted, "finding"),
                       report.findings.front().step);
  }
  return fmt::format("{} within rounding of the reference", counted(report.steps, "step"));
}

std::string coverage_text(const Report& report) {
  std::string text;
  std::vector<std::string_view> checked;
  std::map<std::string, std::vector<std::string_view>> unchecked;
  for (size_t i = 0; i < kCheckNames.size(); ++i)
    (report.gaps[i].empty() ? checked : unchecked[report.gaps[i]]).push_back(kCheckNames[i]);
  if (!checked.empty()) text += fmt::format("checked      {}\n", fmt::join(checked, ", "));
  for (const auto& [why, names] : unchecked)
    text += fmt::format("not checked  {}: {}\n", fmt::join(names, ", "), printable(why));
  const auto add_detectable = [&](std::string_view what, double typical, double coarsest) {
    if (!std::isfinite(typical)) return;
    text += fmt::format(
        "detectable   a relative error of {:.2g} in a typical {}, and of {:.2g} in the coarsest\n", typical,
        what, coarsest);
  };
  add_detectable("gradient", report.detectable_gradient_error, report.coarsest_detectable_gradient_error);
  add_detectable("update", report.detectable_error, report.coarsest_detectable_error);
  for (const auto& [cause, count] : report.allowed)
    text += fmt::format("allowed      {}: {}\n", cause, counted(count, "finding"));
  for (const std::string& note : report.notes) text += fmt::format("note         {}\n", note);
  return text;
}

Json::Value text_or_null(const std::string& text) { return text.empty() ? Json::Value() : Json::Value(text); }
Json::Value index_or_null(int64_t index) { return index < 0 ? Json::Value() : Json::Value(index); }

}  // namespace

const char* verdict_name(Verdict verdict) {
  if (verdict == Verdict::kUnchecked) return "unchecked";
  return verdict == Verdict::kPass ? "pass" : "fail";
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string printable(std::string_view text) {
  using Utf8 = boost::locale::utf::utf_traits<char>;
  std::string result;
  for (const char *next = text.begin(), *begin = next; begin != text.end(); begin = next) {
    const char32_t c = Utf8::decode(next, text.end());
    const bool prints = c >= ' ' && (c < 0x7f || c >= 0xa0) && c != 0xfffe && c != 0xffff &&
                        boost::locale::utf::is_valid_codepoint(c);
    if (!prints) next = begin + 1;
    result += prints ? std::string_view(begin, next) : "?";
  }
  return result;
}

std::string headline(const Finding& finding) {
  std::string text = fmt::format("step {}, {}", finding.step, finding.quantity);
  if (!finding.parameter.empty()) text += fmt::format(" of {}", printable(finding.parameter));
  if (finding.rank >= 0) text += fmt::format(", rank {}", finding.rank);
  if (finding.micro_batch >= 0) text += fmt::format(", micro-batch {}", finding.micro_batch);
  if (!std::isfinite(finding.error)) return text + ": not finite";
  return text + fmt::format(": error {:.3g}, bound {:.3g}", finding.error, finding.bound);
}

Json::Value to_json(const Finding& finding) {
  Json::Value json;
  json["step"] = finding.step;
  json["parameter"] = text_or_null(finding.parameter);
  json["quantity"] = finding.quantity;
  json["error"] = finding.error;
  json["bound"] = finding.bound;
  json["cause"] = text_or_null(finding.cause);
  json["explanation"] = text_or_null(finding.explanation);
  json["rank"] = index_or_null(finding.rank);
  json["micro_batch"] = index_or_null(finding.micro_batch);
  json["element"] = index_or_null(finding.element);
  json["shards"] = Json::arrayValue;
  for (const Shard& shard : finding.shards) {
    Json::Value& entry = json["shards"].append(Json::objectValue);
    entry["rank"] = shard.rank;
    entry["begin"] = shard.begin;
    entry["end"] = shard.end;
  }
  return json;
}

std::string to_text(const Report& report) {
  std::string text = fmt::format("subject      {}\n", printable(report.subject)) + coverage_text(report);
  std::vector<std::string> losses;
  for (const std::optional<double>& loss : report.losses)
    losses.push_back(loss ? fmt::format("{:.6g}", *loss) : "?");
  if (losses.size() > kFindingsInText)
    losses.erase(losses.begin() + kFindingsInText - 1, losses.end() - 1)[-1] = "...";
  if (std::any_of(report.losses.begin(), report.losses.end(),
                  [](const auto& loss) { return loss.has_value(); })) {
    text += fmt::format("losses       {}\n", fmt::join(losses, " "));
  }
  if (!report.skipped_steps.empty()) {
    text +=
        fmt::format("skipped      {} of {}\n", report.skipped_steps.size(), counted(report.steps, "step"));
  }
  if (!report.quantities.empty())
    text += fmt::format("\n{:<18}{:>12}{:>13}{:>21}\n", "quantity", "comparisons", "worst error",
                        "worst error / bound");
  for (const auto& [name, q] : report.quantities) {
    text +=
        fmt::format("{:<18}{:>12}{:>13.2e}{:>21.3g}\n", name, q.comparisons, q.worst_error, q.worst_ratio);
  }
  return text + findings_text(report) +
         fmt::format("\n{}: {}\n", verdict_name(report.verdict), summary_line(report));
}

Json::Value to_json(const Report& report) {
  Json::Value json;
  json["verdict"] = verdict_name(report.verdict);
  json["reason"] = text_or_null(report.reason);
  json["subject"] = report.subject;
  json["lockstep"] = std::string(version());
  json["steps"] = report.steps;
  json["skipped_steps"] = to_json_list(report.skipped_steps);
  json["findings"] = json["losses"] = json["checked"] = Json::arrayValue;
  json["allowed"] = json["quantities"] = json["not_checked"] = Json::objectValue;
  for (const Finding& finding : report.findings) json["findings"].append(to_json(finding));
  json["notes"] = to_json_list(report.notes);
  json["findings_omitted"] = report.findings_omitted;
  for (const auto& [cause, count] : report.allowed) json["allowed"][cause] = count;
  for (const std::optional<double>& loss : report.losses)
    json["losses"].append(loss ? Json::Value(*loss) : Json::Value());
  json["worst_error"] = report.worst_error;
  json["worst_ratio"] = report.worst_ratio;
  for (const auto& [name, summary] : report.quantities) {
    Json::Value& entry = json["quantities"][name];
    entry["comparisons"] = summary.comparisons;
    entry["worst_error"] = summary.worst_error;
    entry["worst_ratio"] = summary.worst_ratio;
  }
  json["detectable_error"] = report.detectable_error;
  json["coarsest_detectable_error"] = report.coarsest_detectable_error;
  json["detectable_gradient_error"] = report.detectable_gradient_error;
  json["coarsest_detectable_gradient_error"] = report.coarsest_detectable_gradient_error;
  json["parameter_share"] = report.parameter_share;
  for (size_t i = 0; i < kCheckNames.size(); ++i) {
    const std::string name(kCheckNames[i]);
    if (report.gaps[i].empty()) {
      json["checked"].append(name);
    } else {
      json["not_checked"][name] = report.gaps[i];
    }
  }
  return json;
}

// One test case for the verdict, and a skipped one for each check that was not made.
std::string to_junit(const Report& report) {
  pugi::xml_document document;
  pugi::xml_node suite = document.append_child("testsuites").append_child("testsuite");
  const auto add_case = [&](const std::string& name, const char* outcome, const std::string& message) {
    pugi::xml_node node = suite.append_child("testcase");
    node.append_attribute("classname") = "lockstep";
    node.append_attribute("name") = printable(name).c_str();
    if (outcome == nullptr) return node.append_child("system-out");
    pugi::xml_node child = node.append_child(outcome);
    child.append_attribute("message") = printable(message).c_str();
    return child;
  };
  const bool failed = report.verdict == Verdict::kFail;
  const bool unchecked = report.verdict == Verdict::kUnchecked;
  const std::string message =
      failed ? fmt::format("{}; {}", headline(report.findings.front()), cause_line(report.findings.front()))
             : report.reason;
  add_case(report.subject, failed ? "failure" : (unchecked ? "skipped" : nullptr), message).text() =
      to_text(report).c_str();
  int gaps = 0;
  for (size_t i = 0; i < kCheckNames.size(); ++i) {
    if (report.gaps[i].empty()) continue;
    add_case(std::string(kCheckNames[i]), "skipped", report.gaps[i]);
    ++gaps;
  }
  suite.append_attribute("name") = "lockstep";
  suite.append_attribute("tests") = 1 + gaps;
  suite.append_attribute("failures") = failed ? 1 : 0;
  suite.append_attribute("errors") = 0;
  suite.append_attribute("skipped") = gaps + (unchecked ? 1 : 0);
  std::ostringstream out;
  document.save(out, "  ");
  return out.str();
}

}  // namespace lockstep::oracles
