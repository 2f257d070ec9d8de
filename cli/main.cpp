#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "cli/command.h"
#include "cli/junit.h"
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

int report(Outcome outcome, bool as_json, const std::string& junit_file) {
  if (!outcome.silent) {
    if (outcome.json.isMember("error"))
      fmt::print(stderr, "lockstep: {}\n", outcome.json["error"].asString());
    try {
      if (!junit_file.empty())
        write_text_file(junit_file, outcome.junit.empty() ? junit_for_error(outcome) : outcome.junit);
    } catch (const std::exception& error) {  // The result is still worth printing, and a failure stays one.
      fmt::print(stderr, "lockstep: {}\n", error.what());
      if (outcome.exit == Exit::kPass) {
        outcome.exit = outcome_of_current_exception().exit;
        outcome.json["error"] = error.what();
      }
    }
    outcome.json["verdict"] = std::string(verdict_name(outcome.exit));
    if (!outcome.junit.empty()) outcome.json["text"] = outcome.text;  // So a caller need not judge twice.
    std::cout << (as_json ? to_json_text(outcome.json) + "\n" : outcome.text) << std::flush;
  }
  if (outcome.after_report) outcome.after_report();
  return outcome.silent ? 0 : static_cast<int>(outcome.exit);
}

int run(int argc, char** argv) {
  CLI::App app("Does this distributed training step compute what the maths says?", "lockstep");
  app.set_version_flag("--version", fmt::format("lockstep {}", version()));
  app.footer("Exit codes: 0 pass, 1 fail, 2 refused, 3 unchecked, 70 internal error.");
  app.require_subcommand(0, 1);
  const std::vector<Command> commands = {add_verify(app),   add_train(app), add_eval(app),  add_check(app),
                                         add_diff(app),     add_fuzz(app),  add_repro(app), add_lint(app),
                                         add_describe(app), add_ckpt(app),  add_doctor(app)};
  std::string junit_file;
  for (const Command& command : commands) {
    command.parser->add_flag("--json")->description("Print one JSON object on standard output");
    if (command.judges)
      command.parser->add_option("--junit", junit_file, "Write a JUnit report")->type_name("FILE");
  }
  // Looked up by hand, since it must also hold for a command line that does not parse.
  const bool as_json = std::find(argv + 1, argv + argc, std::string_view("--json")) != argv + argc;
  const auto refuse = [&](std::string_view problem) {
    Outcome outcome = error_outcome(Exit::kRefused, fmt::format("{}; see --help", problem));
    outcome.silent = engine::launched_rank().value_or(0) != 0;
    return report(outcome, as_json, junit_file);
  };
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return refuse(error.what());
  }
  for (const Command& command : commands) {
    if (!command.parser->parsed()) continue;
    Outcome outcome;
    try {
      outcome = command.run();
    } catch (const std::exception&) {
      outcome = outcome_of_current_exception();
    }
    return report(std::move(outcome), as_json, junit_file);
  }
  if (!as_json) std::cerr << app.help();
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
