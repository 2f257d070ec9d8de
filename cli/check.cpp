#include <CLI/CLI.hpp>

#include "cli/judging.h"
#include "oracles/trace_check.h"

namespace lockstep::cli {
namespace {

struct CheckOptions {
  std::string trace;
  oracles::VerifierOptions verifier;
};

Outcome check(CheckOptions options) {
  keep_freed_memory();
  const TraceReader reader(options.trace);
  options.verifier.progress = make_progress();
  return outcome_of(oracles::verify_trace(reader, reader.header(), options.verifier));
}

}  // namespace

Command add_check(CLI::App& app) {
  const auto options = std::make_shared<CheckOptions>();
  CLI::App* parser = app.add_subcommand("check", "Judge another trainer's recorded steps");
  parser->add_option("TRACE", options->trace, "The folder that holds trace.json")->required();
  add_judging_options(*parser, options->verifier);
  add_threads_option(*parser, options->verifier);
  parser->footer("Example: lockstep check trace/ --allow step-counter-offset --require backward");
  return {parser, [options] { return check(*options); }, true};
}

}  // namespace lockstep::cli
