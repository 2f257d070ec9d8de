#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "cli/command.h"
#include "cli/html/page.h"
#include "cli/junit.h"
#include "cli/terminal.h"
#include "common/json.h"
#include "common/version.h"
#include "engine/backends/mpi_world.h"

namespace lockstep::cli {
namespace {

// For a command that ended before it could judge anything. CI must still see that it did not pass.
std::string junit_for_error(const Outcome& outcome) {
  const TestResult result{"run", outcome.exit, outcome.json["error"].asString()};
  return to_junit("lockstep", {&result, 1});
}

// Where and how an outcome is told.
struct Outputs {
  bool json = false;
  std::string command;
  std::string junit_file;
  std::string html_file;
};

// The result is still worth printing if a file cannot be written, and a failure stays one.
void write_report(const std::string& file, const std::function<std::string()>& make, Outcome& outcome) {
  try {
    if (!file.empty()) write_text_file(file, make());
  } catch (const std::exception&) {
    const Outcome problem = outcome_of_current_exception();
    fmt::print(stderr, "lockstep: {}\n", problem.json["error"].asString());
    if (outcome.exit != Exit::kPass) return;
    outcome.exit = problem.exit;
    outcome.json["error"] = problem.json["error"];
  }
}

int report(Outcome outcome, const Outputs& outputs) {
  if (!outcome.silent) {
    if (outcome.json.isMember("error"))
      fmt::print(stderr, "{} {}\n", painted("lockstep:", outcome.exit, stderr),
                 outcome.json["error"].asString());
    write_report(
        outputs.html_file, [&] { return html::to_page(outputs.command, outcome); }, outcome);
    write_report(
        outputs.junit_file, [&] { return outcome.junit.empty() ? junit_for_error(outcome) : outcome.junit; },
        outcome);
    outcome.json["verdict"] = std::string(verdict_name(outcome.exit));
    if (!outcome.junit.empty()) outcome.json["text"] = outcome.text;  // So a caller need not judge twice.
    std::cout << (outputs.json ? to_json_text(outcome.json) + "\n"
                               : with_painted_verdict(outcome.text, outcome.exit))
              << std::flush;
  }
  if (outcome.after_report) outcome.after_report();
  return outcome.silent ? 0 : static_cast<int>(outcome.exit);
}

int run(int argc, char** argv) {
  CLI::App app("Does this distributed training step compute what the maths says?", "lockstep");
  app.set_version_flag("--version", fmt::format("lockstep {}", version()));
  app.footer(
      "Example: lockstep repro muon-reduce-scatter-partial-matrix --html report.html\n"
      "Each command has its own --help.\n"
      "Exit codes: 0 pass, 1 fail, 2 refused, 3 unchecked, 70 internal error.");
  app.require_subcommand(0, 1);
  const std::vector<Command> commands = {add_verify(app),   add_train(app), add_eval(app),  add_check(app),
                                         add_diff(app),     add_fuzz(app),  add_repro(app), add_lint(app),
                                         add_describe(app), add_ckpt(app),  add_doctor(app)};
  // Looked up by hand, since it must also hold for a command line that does not parse.
  Outputs outputs = {.json = std::find(argv + 1, argv + argc, std::string_view("--json")) != argv + argc};
  for (const Command& command : commands) {
    command.parser->add_flag("--json")->description("Print one JSON object on standard output");
    if (!command.judges) continue;
    command.parser->add_option("--junit", outputs.junit_file, "Write a JUnit report")->type_name("FILE");
    command.parser->add_option("--html", outputs.html_file, "Write the report as one web page, with figures")
        ->type_name("FILE");
  }
  const auto refuse = [&](std::string_view problem) {
    Outcome outcome = error_outcome(Exit::kRefused, fmt::format("{}; see --help", problem));
    outcome.silent = engine::launched_rank().value_or(0) != 0;
    return report(outcome, outputs);
  };
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return refuse(with_suggestion(app, error.what()));
  }
  for (const Command& command : commands) {
    if (!command.parser->parsed()) continue;
    outputs.command = command.parser->get_name();
    Outcome outcome;
    try {
      outcome = command.run();
    } catch (const std::exception&) {
      outcome = outcome_of_current_exception();
    }
    return report(std::move(outcome), outputs);
  }
  if (!outputs.json) std::cerr << app.help();
  return refuse("no command was given");
}

}  // namespace
}  // namespace lockstep::cli

int main(int argc, char** argv) {
  try {
    return lockstep::cli::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "lockstep: internal error: " << error.what() << '\n';
    return static_cast<int>(lockstep::cli::Exit::kInternal);
  }
}
