#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cmath>

#include "cli/job_summary.h"
#include "cli/launch.h"

namespace lockstep::cli {
namespace {

Outcome summarise(const properties::Run& run, const engine::JobResult& result) {
  double loss_sum = 0;
  double labels = 0;
  for (const engine::StepResult& step : result.steps) {
    loss_sum += step.loss_sum;
    labels += step.labels;
  }
  const int64_t samples = run.setup().evaluated_samples.value();
  Outcome outcome;
  outcome.json["samples"] = samples;
  outcome.json["labels"] = static_cast<int64_t>(labels);
  outcome.json["loss"] = labels > 0 ? Json::Value(loss_sum / labels) : Json::Value();
  outcome.text = fmt::format("{} samples, {} labels", samples, labels);
  if (labels > 0) outcome.text += fmt::format(": loss {:.6f}", loss_sum / labels);
  add_job_summary(run, result, outcome);
  return outcome;
}

Work prepare(const Site& site) {
  return [&run = site.run](const properties::Runner& runner) {
    engine::Job job = run.job();
    job.on_step = [steps = job.steps, progress = make_progress()](int64_t step, const engine::StepResult&) {
      progress(fmt::format("evaluated {} of {} batches", step + 1, steps));
    };
    return summarise(run, run.execute(job, runner));
  };
}

}  // namespace

Command add_eval(CLI::App& app) {
  const auto options = std::make_shared<RunOptions>(RunOptions{.default_backend = Backend::kCpu});
  options->default_steps = 1;
  options->forward_only = true;
  CLI::App* parser = app.add_subcommand("eval", "Run forward only, and report the mean loss");
  add_run_options(*parser, *options);
  add_samples_option(*parser, *options);
  parser->footer("Example: lockstep eval --model SmolLM2-135M --data validation.npy --ranks 2");
  return {parser, [options] { return launch(*options, /*records=*/false, prepare); }};
}

}  // namespace lockstep::cli
