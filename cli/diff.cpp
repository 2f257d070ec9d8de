#include "oracles/diff/diff.h"

#include <CLI/CLI.hpp>

#include "cli/judging.h"
#include "cli/junit.h"

namespace lockstep::cli {
namespace {

struct DiffOptions {
  std::string a;
  std::string b;
  oracles::VerifierOptions verifier;
};

Outcome diff(DiffOptions options) {
  keep_freed_memory();
  options.verifier.progress = make_progress();
  const oracles::diff::Result result = oracles::diff::compare(options.a, options.b, options.verifier);
  Outcome outcome = {.exit = exit_of(result.verdict),
                     .text = to_text(result),
                     .json = to_json(result),
                     .figures = result.figures};
  std::string message = summary(result);
  for (const oracles::diff::Difference& difference : result.differences)
    message += "; " + difference.finding.explanation;
  const TestResult test = {oracles::printable(options.a + " against " + options.b), outcome.exit,
                           oracles::printable(message)};
  outcome.junit = to_junit("lockstep diff", {&test, 1});
  return outcome;
}

}  // namespace

Command add_diff(CLI::App& app) {
  const auto options = std::make_shared<DiffOptions>();
  CLI::App* parser = app.add_subcommand("diff", "Find where two recorded runs first part ways");
  parser->add_option("A", options->a, "A folder that holds trace.json")->required();
  parser->add_option("B", options->b, "Another, or that of a run that resumes A")->required();
  add_threads_option(*parser, options->verifier);
  parser->footer("Example: lockstep diff trace-8-gpus/ trace-16-gpus/ --html diff.html");
  const auto run = [options, parser] {
    options->verifier.draws = wants_page(*parser);
    return diff(*options);
  };
  return {parser, run, /*judges=*/true};
}

}  // namespace lockstep::cli
