#include <CLI/CLI.hpp>

#include "cli/judging.h"
#include "common/trace.h"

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
  oracles::Verifier verifier(reader.header(), options.verifier);
  std::unique_ptr<Snapshot> before = reader.open_step(0);
  for (int64_t step = 0; step < reader.header().steps; ++step) {
    std::unique_ptr<Snapshot> after = reader.open_step(step + 1);
    verifier.check({step, *before, *after});
    before = std::move(after);
  }
  return outcome_of(verifier.finish());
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
