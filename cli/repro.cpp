#include <fmt/core.h>

#include <CLI/CLI.hpp>

#include "cli/judging.h"
#include "cli/junit.h"
#include "common/json.h"
#include "properties/reproduction.h"

namespace lockstep::cli {
namespace {

using properties::Bug;

struct ReproOptions {
  std::string name;
  bool all = false;
  bool list = false;
  bool draws = false;
  std::string case_file;
  std::string saved_case;
};

Json::Value entry(const Bug& bug) {
  Json::Value json;
  json["name"] = std::string(bug.name);
  json["url"] = std::string(bug.url);
  json["fault"] = std::string(bug.fault);
  if (!bug.caveat.empty()) json["analogue"] = std::string(bug.caveat);
  return json;
}

std::string introduce(const Bug& bug) {
  std::string text = fmt::format("{}\n  {}\n  {}\n", bug.name, bug.fault, bug.url);
  if (!bug.caveat.empty()) text += fmt::format("  Analogue: {}\n", bug.caveat);
  return text;
}

Outcome list() {
  Outcome outcome;
  for (const Bug& bug : properties::bugs()) {
    outcome.text += introduce(bug);
    outcome.json["bugs"].append(entry(bug));
  }
  return outcome;
}

std::string summary(const properties::Reproduction& result) {
  const std::string& cause = result.planted.cause;
  return fmt::format("{}{}; without it the run {}", result.caught() ? "caught" : "NOT CAUGHT",
                     cause.empty() ? "" : " as " + cause, result.fixed_passes() ? "passes" : "DOES NOT PASS");
}

Outcome reproduce(std::span<const Bug> bugs, const ReproOptions& options) {
  Outcome outcome;
  std::vector<TestResult> tests;
  for (const Bug& bug : bugs) {
    const Case spec = options.case_file.empty()
                          ? example_case(bug)
                          : parse_case(read_json_file(options.case_file), options.case_file);
    if (!options.saved_case.empty()) write_text_file(options.saved_case, to_json_text(to_json(spec)) + "\n");
    const properties::Reproduction result = properties::reproduce(bug, spec, options.draws && !options.all);
    outcome.figures = result.planted.figures;
    const bool shown = result.caught() && result.fixed_passes();
    if (!shown) outcome.exit = Exit::kFail;
    tests.push_back({std::string(bug.name), shown ? Exit::kPass : Exit::kFail, summary(result)});

    Json::Value& json = outcome.json["bugs"].append(entry(bug));
    json["caught"] = result.caught();
    json["fixed_passes"] = result.fixed_passes();
    json["cause"] = result.planted.cause.empty() ? Json::Value() : Json::Value(result.planted.cause);
    json["symptom"] = result.planted.account;
    json["case"] = to_json(spec);
    if (!options.all) {
      outcome.text += fmt::format("{}\nWith the bug:\n{}\nWithout it:\n{}\n", introduce(bug),
                                  result.planted.account, result.fixed.account);
    }
    outcome.text +=
        fmt::format("{:<{}} {}\n", std::string(bug.name) + ":", options.all ? 36 : 0, summary(result));
  }
  outcome.junit = to_junit("lockstep repro", tests);
  return outcome;
}

}  // namespace

Command add_repro(CLI::App& app) {
  const auto options = std::make_shared<ReproOptions>();
  CLI::App* parser =
      app.add_subcommand("repro", "Show a reported bug failing, and the run passing without it");
  CLI::Option* name = parser->add_option("BUG", options->name, "The bug's name");
  CLI::Option* all = parser->add_flag("--all", options->all, "Every planted bug")->excludes(name);
  parser->add_flag("--list", options->list, "List the bugs, with their reports")->excludes(name, all);
  parser->add_option("--case", options->case_file, "Plant the bug in this case instead of its own")
      ->type_name("FILE")
      ->needs(name);
  parser->add_option("--save-case", options->saved_case, "Save the case that was run")
      ->type_name("FILE")
      ->needs(name);
  parser->footer("Example: lockstep repro muon-reduce-scatter-partial-matrix");
  const auto run = [options, parser] {
    options->draws = wants_page(*parser);
    if (options->list) return list();
    if (options->all) return reproduce(properties::bugs(), *options);
    if (options->name.empty()) throw InputError("give a bug's name, --all or --list; see --help");
    return reproduce({&properties::find_bug(options->name), 1}, *options);
  };
  return {parser, run, /*judges=*/true};
}

}  // namespace lockstep::cli
