#include "cli/saving.h"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cmath>

#include "common/json.h"

namespace lockstep::cli {
namespace {

constexpr double kDefaultMinutes = 15;
constexpr int64_t kDefaultKeep = 3;
constexpr int64_t kDefaultKeepLast = 2;  // So that one damaged checkpoint does not end the run.
// The ranks of a job that was killed take a moment to die.
constexpr std::chrono::seconds kResumePatience(5);

std::string newest_in(const checkpoint::RunFolder& folder, bool resume) {
  if (!folder.holds_checkpoints()) return "";
  if (!resume) {
    throw InputError(fmt::format(
        "{} holds checkpoints; add --resume to go on from the newest, or give --out another folder",
        folder.path().string()));
  }
  if (!folder.unreadable().empty()) {
    throw InputError(fmt::format("cannot tell which checkpoint in {} is the newest: {}",
                                 folder.path().string(), folder.unreadable().front()));
  }
  return std::filesystem::absolute(folder.candidates().front().path);
}

checkpoint::Metrics with_position(const std::map<std::string, double>& metrics, int64_t step, int64_t epoch,
                                  int64_t samples) {
  checkpoint::Metrics all = {{"step", step}, {"epoch", epoch}, {"consumed_samples", samples}};
  all.insert(metrics.begin(), metrics.end());
  return all;
}

checkpoint::Retention retention_of(const SaveOptions& options, bool validates) {
  const std::string monitor = options.monitor.empty() && validates ? "val_loss" : options.monitor;
  if (monitor == "val_loss" && !validates)
    throw InputError("--monitor val_loss needs validation; add --val-data");
  if (monitor.empty() && options.keep)
    throw InputError(
        "--keep ranks checkpoints by a metric; add --val-data or --monitor loss, or use --keep-last");
  return {monitor, options.mode == "max" ? checkpoint::Mode::kMax : checkpoint::Mode::kMin,
          options.keep.value_or(kDefaultKeep), options.keep_last.value_or(kDefaultKeepLast)};
}

// Scores can be compared only if this is the same.
std::string terms_of(const SaveOptions& options, const std::string& monitor,
                     const std::optional<engine::Validation>& validation) {
  if (monitor.empty()) return "";
  std::string terms = fmt::format("{} {}", options.mode, monitor);
  if (monitor != "val_loss") return terms;
  const int64_t count = validation.value().taken.end;
  return fmt::format("{} on {} samples, {}", terms, count,
                     properties::data_digest(*validation.value().samples, count));
}

}  // namespace

void add_save_options(CLI::App& parser, SaveOptions& options) {
  CLI::Option* out =
      parser.add_option("--out", options.out, "Save checkpoints and a log in this folder")->type_name("DIR");
  const auto add = [&](const char* name, auto& value, const std::string& meaning) {
    return parser.add_option(name, value, meaning)->needs(out);
  };
  parser.add_flag("--resume", options.resume, "Go on from the newest checkpoint in --out, if it has one")
      ->needs(out);
  add("--save-every", options.interval, "Steps between saves")->check(CLI::Range(int64_t{1}, kMaxSteps));
  add("--save-minutes", options.minutes,
      fmt::format("Minutes between saves; {} without --save-every", kDefaultMinutes))
      ->check(CLI::PositiveNumber);
  add("--name", options.name, "How checkpoints are named; {step}, or with validation {step}-{val_loss:.4f}")
      ->type_name("TEMPLATE");
  add("--monitor", options.monitor, "The metric that ranks checkpoints; val_loss if there is validation")
      ->check(CLI::IsMember({"val_loss", "loss"}));
  add("--mode", options.mode, "Whether its min or max is best; min by default")
      ->check(CLI::IsMember({"min", "max"}));
  add("--keep", options.keep,
      fmt::format("Best checkpoints to keep, or -1 for all; {} by default", kDefaultKeep))
      ->check(CLI::Range(int64_t{-1}, kMaxSteps));
  add("--keep-last", options.keep_last,
      fmt::format("Newest checkpoints to keep besides; {} by default", kDefaultKeepLast))
      ->check(CLI::Range(int64_t{1}, kMaxSteps));
}

std::string find_checkpoint(const SaveOptions& options) {
  std::error_code ignored;
  if (!std::filesystem::exists(options.out, ignored)) return "";
  const checkpoint::RunFolder folder(options.out, options.resume ? kResumePatience : std::chrono::seconds(0));
  return newest_in(folder, options.resume);
}

Saving::Saving(const SaveOptions& options, const Site& site,
               const std::optional<engine::Validation>& validation)
    : options_(options),
      stop_requested_(site.stop_requested),
      name_(!options.name.empty() ? options.name
            : validation          ? "{step}-{val_loss:.4f}"
                                  : "{step}"),
      retention_(retention_of(options, validation.has_value())),
      metrics_{{"loss", NAN}, {checkpoint::kHealthMetric, NAN}},
      manifests_(site.run) {
  if (validation) note("val_loss", NAN);
  name_.check(with_position(metrics_, 0, 0, 0));
  if (!site.root) return;
  checkpoint::RunFolder& folder = folder_.emplace(options.out);
  const std::string newest = newest_in(folder, options.resume);
  if (const auto apart = folder.rank_on(terms_of(options, retention_.monitor, validation)); !apart.empty()) {
    fmt::print(
        stderr,
        "note: these were ranked by another --monitor, --mode or validation set, so they all stay: {}\n",
        fmt::join(apart, ", "));
  }
  if (newest.empty()) {
    if (options.resume && site.run.checkpoint() == nullptr)
      fmt::print(stderr, "note: {} holds no checkpoint yet, so the run starts at step 0\n", options.out);
    return;
  }
  if (newest != site.run.spec().checkpoint)
    throw InputError(
        fmt::format("{}: another job saved there while this one was starting; run it again", options.out));
  folder.resume_from(folder.candidates().front());
}

Saving::~Saving() {
  if (folder_) folder_->abandon(last_step_);
}

void Saving::attach(engine::Job& job, TrainingLog& log) {
  target_ = {.layout = manifests_.layout(),
             .draft =
                 [this](int64_t step) {
                   return engine::SaveTarget::Draft{checkpoint::staging_path(options_.out, step),
                                                    manifests_.id_at(step)};
                 },
             .begin = [this, &log](const Counters& counters) { return begin(counters, log); }};
  job.save_target = &target_;
  job.save_interval = options_.interval;
  const std::chrono::duration<double, std::ratio<60>> period(
      options_.minutes.value_or(options_.interval > 0 ? INFINITY : kDefaultMinutes));
  job.poll = [this, period] {
    return engine::Requests{.stop = stop_requested_(),
                            .save = folder_ && Clock::now() - last_save_ >= period};
  };
}

engine::SaveTarget::Commit Saving::begin(const Counters& counters, TrainingLog& log) {
  last_step_ = counters.step;
  last_save_ = Clock::now();
  Manifest manifest = manifests_.at(counters);
  manifest.metrics = metrics_;
  return [this, &log, manifest, draft = folder_.value().stage(counters.step), start = last_save_] {
    const int64_t step = manifest.counters.step;
    checkpoint::write_durably(draft / checkpoint::kManifestFile, to_text(manifest));
    checkpoint::RunFolder& folder = folder_.value();
    Json::Value event;
    event["step"] = step;
    event["name"] = folder
                        .commit(step, name_.format(with_position(manifest.metrics, step, manifest.epoch,
                                                                 step * manifest.batch_size)))
                        .name();
    event["seconds"] = std::chrono::duration<double>(Clock::now() - start).count();
    event["removed"] = to_json_list(folder.retain(retention_));
    log.add("checkpoint", event);
  };
}

void Saving::add_summary(Outcome& outcome) const {
  if (!folder_ || folder_->candidates().empty()) return;
  const std::string newest = folder_->candidates().front().path;
  outcome.json["checkpoint"] = newest;
  outcome.text += fmt::format("newest checkpoint: {}\n", newest);
  if (retention_.monitor.empty()) return;
  const std::vector<checkpoint::Saved> ranking = folder_->ranking(retention_.monitor, retention_.mode);
  if (ranking.empty()) return;
  outcome.json["best_checkpoint"] = ranking.front().path.string();
  outcome.text += fmt::format("best by {}: {}\n", retention_.monitor, ranking.front().path.string());
}

}  // namespace lockstep::cli
