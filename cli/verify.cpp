#include <fmt/core.h>
#include <omp.h>

#include <CLI/CLI.hpp>

#include "cli/judging.h"
#include "cli/launch.h"
#include "cli/subject_options.h"
#include "common/json.h"
#include "properties/subjects/examination.h"
#include "properties/verification.h"

namespace lockstep::cli {
namespace {

struct VerifyOptions {
  RunOptions run{.default_steps = 3, .default_backend = Backend::kSim};
  oracles::VerifierOptions verifier;
  std::string trace_dir;
  std::string case_file;
  SubjectChoice subject;
  std::string script_file;
};

Outcome judge(properties::Verification& verification, const properties::Runner& runner) {
  const properties::Verification::Result result = verification.execute(runner);
  if (result.job.loss_scale_exhausted && result.report.verdict != oracles::Verdict::kFail) {
    return error_outcome(Exit::kRefused, loss_scale_error(result.job));
  }
  Outcome outcome = outcome_of(result.report);
  outcome.json["peak_bytes_per_rank"] = result.job.peak_process_bytes;
  return outcome;
}

Work prepare(const VerifyOptions& options, const Site& site) {
  if (site.root) keep_freed_memory();
  oracles::VerifierOptions verifier = options.verifier;
  verifier.threads = site.threads;
  verifier.progress = make_progress();
  const auto verification =
      std::make_shared<properties::Verification>(site.run, verifier, site.root ? options.trace_dir : "");
  const Json::Value replay = to_json(site.run.spec());
  if (site.root && !options.case_file.empty())
    write_text_file(options.case_file, to_json_text(replay) + "\n");
  const bool simulated = site.run.spec().backend == Backend::kSim;
  return [=](const properties::Runner& runner) {
    Outcome outcome;
    try {
      outcome = judge(*verification, runner);
    } catch (const RunFailure&) {
      if (!simulated) throw;  // Real ranks must be aborted.
      outcome = outcome_of_current_exception();
    }
    if (outcome.exit != Exit::kFail) return outcome;
    outcome.json["case"] = replay;
    outcome.text +=
        fmt::format("\nTo replay, save this as case.json and run `lockstep verify case.json`:\n{}\n",
                    to_json_text(replay, /*indented=*/false));
    return outcome;
  };
}

Outcome outcome_from(const properties::subjects::Examination& examination) {
  const properties::fuzz::Judgement& judgement = examination.judgement;
  if (examination.report) return outcome_of(*examination.report);
  if (judgement.refused)
    return error_outcome(Exit::kRefused, "the subject refuses this case: " + judgement.detail);
  return judgement.failed()
             ? error_outcome(Exit::kFail, fmt::format("{}: {}", judgement.kind, judgement.detail))
             : error_outcome(Exit::kUnchecked, judgement.detail);
}

Outcome verify_subject(const VerifyOptions& options) {
  const properties::Run run(make_case(options.run));
  if (!options.case_file.empty())
    write_text_file(options.case_file, to_json_text(to_json(run.spec())) + "\n");
  oracles::VerifierOptions verifier = options.verifier;
  verifier.threads = options.run.threads.value_or(omp_get_max_threads());
  // Both refuse a bad option, which must not wait for the subject.
  const oracles::Verifier unused(run.header(), verifier);
  if (!options.trace_dir.empty()) const TraceWriter empty_folder(options.trace_dir);
  const auto subject = launch_subject(options.subject);
  Outcome outcome = outcome_from(examine(*subject, run, verifier, options.trace_dir));
  if (options.script_file.empty()) return outcome;
  const std::optional<bool> shows = subject->write_script(run, options.script_file);
  outcome.json["script_shows_fault"] = shows ? Json::Value(*shows) : Json::Value();
  outcome.text +=
      !shows ? "The subject wrote no script.\n"
             : fmt::format("{} shows {} fault by itself.\n", options.script_file, *shows ? "a" : "no");
  return outcome;
}

}  // namespace

Command add_verify(CLI::App& app) {
  const auto options = std::make_shared<VerifyOptions>();
  CLI::App* parser = app.add_subcommand("verify", "Train, and compare each step with the fp64 reference");
  add_run_options(*parser, options->run);
  parser->add_flag("--forward-only", options->run.forward_only,
                   "Verify what `eval` runs, in place of training");
  add_samples_option(*parser, options->run);
  add_checkpoint_option(*parser, options->run);
  add_judging_options(*parser, options->verifier);
  parser->add_option("--save-trace", options->trace_dir, "Save the steps in this new folder, for `check`")
      ->type_name("DIR");
  parser->add_option("--save-case", options->case_file, "Save the run as a case, for replay")
      ->type_name("FILE");
  add_subject_options(*parser, options->subject);
  parser->add_option("--save-script", options->script_file, "Have the subject write a standalone script")
      ->type_name("FILE");
  for (const char* subject : {"--subject", "--subject-cmd"})
    parser->get_option(subject)->excludes("--forward-only", "--samples");
  parser->footer("Example: lockstep verify --model SmolLM2-135M --config zero2.json --ranks 2 --seq-len 256");
  const auto run = [options] {
    if (options->subject.given()) return verify_subject(*options);
    if (!options->script_file.empty()) throw InputError("--save-script needs --subject or --subject-cmd");
    return launch(options->run, /*records=*/true, [&](const Site& site) { return prepare(*options, site); });
  };
  return {parser, run, /*judges=*/true};
}

}  // namespace lockstep::cli
