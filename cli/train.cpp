#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cmath>

#include "cli/job_summary.h"
#include "cli/saving.h"
#include "common/json.h"

namespace lockstep::cli {
namespace {

struct TrainOptions {
  RunOptions run{.default_steps = 10, .default_backend = Backend::kCpu};
  SaveOptions saves;
  std::string log_file;
  std::string validation_data;
  std::optional<int64_t> validation_samples;
  int64_t validation_interval = 0;

  bool validates() const { return !validation_data.empty() || validation_samples || validation_interval > 0; }
};

Json::Value finite_or_null(double value) { return std::isfinite(value) ? Json::Value(value) : Json::Value(); }

// Empty unless something is offloaded.
std::string describe_offload(const engine::StepResult& result) {
  const auto [to_device, to_host] = result.moved_bytes;
  if (to_device + to_host == 0 && result.stall_seconds.value_or(0) == 0) return "";
  return fmt::format(
      "; {} to the host, {} back{}", format_bytes(static_cast<double>(to_host)),
      format_bytes(static_cast<double>(to_device)),
      result.stall_seconds ? fmt::format(", stalled {:.1f} ms", *result.stall_seconds * 1e3) : "");
}

std::string describe_step(int64_t step, const engine::StepResult& result) {
  if (result.skipped)
    return fmt::format("step {}: loss {:.4f}, skipped: the gradient is not finite at loss scale {}", step,
                       result.loss, result.loss_scale);
  if (std::isnan(result.loss)) return fmt::format("step {}: no labels", step);
  return fmt::format("step {}: loss {:.4f}, gradient norm {:.4g}{}{}", step, result.loss, result.grad_norm,
                     describe_load(result), describe_offload(result));
}

Outcome summarise(const properties::Run& run, const engine::JobResult& result) {
  Outcome outcome =
      result.loss_scale_exhausted ? error_outcome(Exit::kRefused, loss_scale_error(result)) : Outcome{};
  Json::Value& json = outcome.json;
  json["first_step"] = result.first_step;
  json["stopped"] = result.stopped;
  json["losses"] = json["skipped_steps"] = Json::arrayValue;
  for (int64_t step = result.first_step; step < result.steps_done(); ++step) {
    const engine::StepResult& done = result.steps[step - result.first_step];
    json["losses"].append(finite_or_null(done.loss));
    if (done.skipped) json["skipped_steps"].append(step);
    if (result.host_bytes == 0) continue;
    json["bytes_to_host"].append(done.moved_bytes[engine::kHostMemory]);
    json["bytes_to_device"].append(done.moved_bytes[engine::kDeviceMemory]);
    json["stall_seconds"].append(done.stall_seconds ? Json::Value(*done.stall_seconds) : Json::Value());
  }

  if (run.checkpoint() != nullptr) {
    json["resumed_from"] = run.spec().checkpoint.string();
    outcome.text =
        fmt::format("resumed at step {} from {}\n", result.first_step, run.spec().checkpoint.string());
  }
  if (result.steps.empty()) {
    outcome.text += "nothing is left to do; raise --steps to train further\n";
    return outcome;
  }
  outcome.text += describe_step(result.first_step, result.steps.front()) + "\n";
  if (result.steps.size() > 1)
    outcome.text += describe_step(result.steps_done() - 1, result.steps.back()) + "\n";
  outcome.text += fmt::format("{} steps, {} skipped", result.steps.size(), json["skipped_steps"].size());
  add_job_summary(run, result, outcome);
  if (result.stopped)
    outcome.text += fmt::format("stopped on request after {} of {} steps; add --resume to go on\n",
                                result.steps_done(), run.spec().shape.steps);
  return outcome;
}

// One process's part in a training run.
class Training {
 public:
  Training(const TrainOptions& options, const Site& site) : run_(site.run), job_(run_.job()) {
    if (run_.spec().forward_only) throw InputError("the case is forward-only; run it with `lockstep eval`");
    if (run_.spec().restart)
      throw InputError("the case has a restart, which is for `lockstep verify`; remove that key");
    if (options.validates()) add_validation(options);
    const std::filesystem::path out = options.saves.out;
    if (!out.empty()) saving_.emplace(options.saves, site, job_.validation);
    const std::filesystem::path log_file =
        !options.log_file.empty() || out.empty() ? options.log_file : (out / "log.jsonl").string();
    TrainingLog& log = log_.emplace(site.root ? log_file : "");
    if (saving_) saving_->attach(job_, log);
    job_.on_step = [this](int64_t step, const engine::StepResult& result) { report_step(step, result); };
  }

  Outcome run(const properties::Runner& runner) {
    TrainingLog& log = log_.value();
    Json::Value start;
    start["step"] = job_.first_step();
    start["case"] = to_json(run_.spec());
    log.add("start", start);
    const engine::JobResult result = run_.execute(job_, runner);
    Json::Value end;
    end["step"] = result.steps_done();
    end["stopped"] = result.stopped;
    log.add("end", end);

    Outcome outcome = summarise(run_, result);
    if (job_.validation) outcome.json["validations"] = validations_;
    if (!validations_.empty()) outcome.text += last_validation_ + "\n";
    if (saving_) saving_->add_summary(outcome);
    return outcome;
  }

 private:
  // Validation takes every label, and the same samples each time.
  void add_validation(const TrainOptions& options) {
    if (options.validation_data.empty() && !run_.spec().data.empty())
      throw InputError("validation needs samples that training does not take; add --val-data");
    const engine::Setup& setup = run_.setup();
    validation_samples_ =
        open_samples({options.validation_data, setup.sample_length, ~run_.spec().seed},
                     setup.model.vocab_size, options.validation_samples.value_or(kMaxSamples));
    const std::optional<int64_t> available = validation_samples_->sample_count();
    const int64_t count = std::min(options.validation_samples.value_or(available.value_or(setup.batch_size)),
                                   available.value_or(kMaxSamples));
    job_.validation = {validation_samples_.get(),
                       {0, count},
                       options.validation_interval,
                       [this](int64_t steps_done, double loss) { report_validation(steps_done, loss); }};
  }

  void report_step(int64_t step, const engine::StepResult& result) {
    progress_(describe_step(step, result));
    Json::Value event;
    event["step"] = step;
    event["loss"] = finite_or_null(result.loss);
    event["labels"] = static_cast<int64_t>(result.labels);
    event["grad_norm"] = finite_or_null(result.grad_norm);
    event["lr"] = finite_or_null(result.rate);
    event["loss_scale"] = result.loss_scale;
    event["skipped"] = result.skipped;
    log_.value().add("step", event);
    if (!saving_) return;
    saving_->note("loss", result.loss);
    saving_->note(checkpoint::kHealthMetric, result.skipped ? NAN : result.grad_norm);
    if (job_.validation) saving_->note("val_loss", NAN);  // A run that is stopping has no time to measure it.
  }

  void report_validation(int64_t steps_done, double loss) {
    last_validation_ = fmt::format("after {} steps: validation loss {:.4f}", steps_done, loss);
    progress_(last_validation_);
    Json::Value& event = validations_.append(Json::objectValue);
    event["step"] = steps_done;
    event["val_loss"] = finite_or_null(loss);
    log_.value().add("validation", event);
    if (saving_) saving_->note("val_loss", loss);
  }

  const properties::Run& run_;
  engine::Job job_;
  std::unique_ptr<SampleSource> validation_samples_;
  std::optional<Saving> saving_;
  std::optional<TrainingLog> log_;
  std::function<void(std::string_view)> progress_ = make_progress();
  Json::Value validations_ = Json::arrayValue;
  std::string last_validation_;
};

Outcome train(const TrainOptions& options) {
  RunOptions run = options.run;
  run.stops_on_request = !options.saves.out.empty();
  if (run.stops_on_request) run.find_checkpoint = [&] { return find_checkpoint(options.saves); };
  return launch(run, /*records=*/false, [&](const Site& site) -> Work {
    return [training = std::make_shared<Training>(options, site)](const properties::Runner& runner) {
      return training->run(runner);
    };
  });
}

}  // namespace

Command add_train(CLI::App& app) {
  const auto options = std::make_shared<TrainOptions>();
  CLI::App* parser = app.add_subcommand("train", "Train at full speed, with validation and checkpoints");
  add_run_options(*parser, options->run);
  add_save_options(*parser, options->saves);
  add_checkpoint_option(*parser, options->run);
  parser->add_option("--val-data", options->validation_data, "Token file for the validation loss")
      ->type_name("FILE");
  parser
      ->add_option("--val-samples", options->validation_samples,
                   "Samples to validate on; all of --val-data by default")
      ->check(CLI::Range(int64_t{1}, kMaxSamples));
  parser
      ->add_option("--val-every", options->validation_interval,
                   "Steps between validations, besides those at each save and the end")
      ->check(CLI::Range(int64_t{1}, kMaxSteps));
  parser
      ->add_option("--log", options->log_file,
                   "Append a JSON line for each event; log.jsonl in --out by default")
      ->type_name("FILE");
  parser->footer(
      "Example: lockstep train --model config.json --config zero2.json --ranks 2 --seq-len 1024 --steps 1000 "
      "\\\n"
      "             --data train.npy --val-data val.npy --out run --resume");
  return {parser, [options] { return train(*options); }};
}

}  // namespace lockstep::cli
