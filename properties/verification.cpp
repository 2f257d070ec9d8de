#include "properties/verification.h"

#include <fmt/core.h>

#include <algorithm>

#include "properties/restart.h"

namespace lockstep::properties {

Verification::Verification(const Run& run, const oracles::VerifierOptions& options,
                           const std::filesystem::path& trace_dir)
    : run_(run), threads_(options.threads), progress_(options.progress), verifier_(run.header(), options) {
  if (run.job().first_step() >= run.spec().shape.steps) {
    throw InputError(fmt::format(
        "{}: it is at step {} already, and --steps counts from the run's start; raise --steps above that",
        run.spec().checkpoint.string(), run.job().first_step()));
  }
  if (!trace_dir.empty() && run.spec().restart && run.spec().restart->reshards())
    throw InputError("a trace has one layout, and this case's restart changes it; drop --save-trace");
  if (!trace_dir.empty()) writer_.emplace(trace_dir);
}

Verification::Result Verification::execute(const Runner& runner, const Observer& observer) {
  const int ranks = run_.spec().shape.ranks;
  engine::Job job = run_.job();
  int64_t judged_steps = 0;
  std::optional<MemorySnapshot> last_state;
  job.on_record = [&](int64_t step_of_run, const MemorySnapshot& before, const MemorySnapshot& after) {
    const int64_t step = step_of_run - job.first_step();
    if (writer_) {
      last_state = after;
      writer_->write_step(step, ranks, before);
    }
    verifier_.check({step, before, after});
    if (observer) observer(step, before, after);
    ++judged_steps;
    if (progress_)
      progress_(fmt::format("judged {} of {} steps", judged_steps, job.steps - job.first_step()));
  };
  Result result;
  if (run_.spec().restart) {
    execute_with_restart(runner, job.on_record, result);
  } else {
    result.job = run_.execute(job, runner);
  }
  if (judged_steps == 0) return result;  // Another rank's process.
  if (writer_) {
    RunHeader header = run_.header();
    header.steps = judged_steps;
    header.rates = verifier_.rates();
    writer_->write_step(judged_steps, ranks, last_state.value());
    writer_->write_header(header);
  }
  result.report = verifier_.finish();
  if (findings_.empty()) return result;
  std::vector<oracles::Finding>& all = result.report.findings;
  const auto later =
      std::find_if(all.begin(), all.end(), [&](const auto& f) { return f.step >= findings_.front().step; });
  all.insert(later, findings_.begin(), findings_.end());
  result.report.verdict = oracles::Verdict::kFail;
  result.report.reason.clear();
  return result;
}

void Verification::execute_with_restart(const Runner& runner, const Observer& judge, Result& result) {
  Restarter restarter(run_, runner);
  if (!restarter.is_possible()) {
    result.report.reason = "a restart needs a temporary folder that all ranks share; set TMPDIR to one";
    return;
  }
  const auto add = [&](const std::vector<oracles::Finding>& some) {
    findings_.insert(findings_.end(), some.begin(), some.end());
  };
  const int64_t restart_step = run_.spec().restart.value().step;
  std::optional<MemorySnapshot> saved;
  const Observer on_record = [&](int64_t step, const MemorySnapshot& before, const MemorySnapshot& after) {
    if (step + 1 == restart_step) saved = after;
    if (step == restart_step) {
      add(restarter.check_state(saved.value(), before));
      add(restarter.check_export(saved.value()));
    }
    judge(step, before, after);
  };
  engine::Job first = restarter.first_leg();
  first.on_record = on_record;
  result.job = run_.execute(first, runner);
  if (result.job.loss_scale_exhausted) return;

  const Run& resumed = restarter.resume();
  verifier_.rearrange(resumed.header());
  engine::Job second = restarter.second_leg();
  second.on_record = on_record;
  const engine::JobResult rest =
      resumed.execute(second, run_.spec().backend == Backend::kSim ? resumed.simulator(threads_) : runner);
  if (saved) add(restarter.check_validation(rest.steps.front().loss));
  result.job.steps.insert(result.job.steps.end(), rest.steps.begin(), rest.steps.end());
  result.job.loss_scale_exhausted = rest.loss_scale_exhausted;
}

}  // namespace lockstep::properties
