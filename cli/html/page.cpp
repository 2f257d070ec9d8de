#include "cli/html/page.h"

#include <fmt/core.h>

#include <algorithm>

#include "cli/html/parts.h"
#include "common/version.h"
#include "oracles/report.h"

namespace lockstep::cli::html {
namespace {

// An outcome that another process handed over has words for numbers that are not finite.
Json::Value with_numbers(Json::Value json) {
  if (json == "nan" || json == "inf" || json == "-inf") return std::strtod(json.asCString(), nullptr);
  for (auto member = json.begin(); member != json.end(); ++member) {
    if (member.name() != "name" && member.name() != "parameter") *member = with_numbers(std::move(*member));
  }
  return json;
}

// The words after the verdict on the text's last such line.
std::string summary_of(std::string_view command, const Outcome& outcome) {
  const Json::Value& json = outcome.json;
  if (json.isMember("error")) {
    if (outcome.exit == Exit::kFail) return "the run went wrong";
    return outcome.exit == Exit::kInternal ? "lockstep itself went wrong" : "nothing was judged";
  }
  if (command == "repro") {
    const auto shown = std::count_if(json["bugs"].begin(), json["bugs"].end(), [](const Json::Value& bug) {
      return bug["caught"].asBool() && bug["fixed_passes"].asBool();
    });
    if (!json["bugs"][0].isMember("caught")) return "the bugs that can be planted";
    if (shown == 1 && json["bugs"].size() == 1)
      return "the planted bug is caught, and without it the run passes";
    return fmt::format("{} of {} reproduced", shown, oracles::counted(json["bugs"].size(), "bug"));
  }
  const std::string text = "\n" + outcome.text;
  const std::string lead = fmt::format("\n{}: ", verdict_name(outcome.exit));
  const size_t found = text.rfind(lead);
  if (found == std::string::npos)
    return outcome.exit == Exit::kPass ? "all is well" : "a property does not hold";
  const size_t begin = found + lead.size();
  return text.substr(begin, text.find('\n', begin) - begin);
}

}  // namespace

std::string to_page(std::string_view command, const Outcome& outcome) {
  const Json::Value json = with_numbers(outcome.json);
  const Json::Value figures = with_numbers(outcome.figures);
  const std::string_view verdict = verdict_name(outcome.exit);
  const std::string summary = sentence(summary_of(command, outcome));
  const Document document(fmt::format("{}: lockstep {}", verdict, command));
  const Node page = document.body();
  const Node header = page.add("header", verdict);
  const Node brand = header.add("div", "brand");
  brand.add("b", "", fmt::format("lockstep {}", command));
  brand.text((json["bugs"].size() == 1 ? json["bugs"][0]["name"] : json["subject"]).asString());
  const Node title = header.add("h1");
  title.add("span", "badge", verdict);
  title.text(summary);
  if (json.isMember("error")) {
    const Node card = section(page, outcome.exit == Exit::kFail ? "Diagnosis" : "Why");
    card.add("pre", "", json["error"].asString());
    if (json.isMember("guard")) card.add("p", "dim", "Guard: " + json["guard"].asString());
    add_verification(page, json, figures);
  } else if (command == "diff") {
    add_diff(page, json, figures);
  } else if (command == "fuzz") {
    add_fuzz(page, json);
  } else if (command == "repro") {
    add_repro(page, json, figures);
  } else {
    add_verification(page, json, figures);
  }
  page.add(
      "footer", "",
      fmt::format("Written by lockstep {}. The same command with --json gives every number.", version()));
  return document.to_text();
}

}  // namespace lockstep::cli::html
