#include "properties/reproduction.h"

#include "engine/backends/sim_timeline.h"
#include "properties/fault.h"
#include "properties/naming.h"
#include "properties/verification.h"

namespace lockstep::properties {
namespace {

Attempt attempt(const Case& spec, const Bug* bug, bool draws) {
  const Run run(spec, bug);
  try {
    const oracles::Report report = Verification(run, {.draws = draws}).execute(run.simulator(1)).report;
    if (report.verdict == oracles::Verdict::kPass) {
      if (const auto disguise = disguise_of_injected_fault(run))
        return {oracles::Verdict::kFail, *disguise + "\n"};
      if (const auto misread = check_names(spec.seed, bug)) return {oracles::Verdict::kFail, *misread + "\n"};
    }
    Attempt result{report.verdict, to_text(report)};
    if (draws) {
      result.figures = report.figures;
      result.figures["report"] = to_json(report);
    }
    for (const oracles::Finding& finding : report.findings) {
      if (result.cause.empty()) result.cause = finding.cause;
    }
    return result;
  } catch (const engine::SimFailure& failure) {
    Attempt result{oracles::Verdict::kFail, std::string(failure.what()) + "\n"};
    result.figures["timelines"] = failure.timelines;
    return result;
  } catch (const InputError& refusal) {
    if (bug == nullptr) throw;
    return {oracles::Verdict::kFail, "a valid case was refused: " + std::string(refusal.what()) + "\n"};
  } catch (const std::logic_error& crash) {
    if (bug == nullptr) throw;  // Our own defect.
    return {oracles::Verdict::kFail, "the run crashed: " + std::string(crash.what()) + "\n"};
  }
}

}  // namespace

Reproduction reproduce(const Bug& bug, const Case& spec, bool draws) {
  return {attempt(spec, &bug, draws), attempt(spec, nullptr, /*draws=*/false)};
}

}  // namespace lockstep::properties
