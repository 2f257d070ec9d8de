#include "properties/reproduction.h"

#include "properties/fault.h"
#include "properties/naming.h"
#include "properties/verification.h"

namespace lockstep::properties {
namespace {

Attempt attempt(const Case& spec, const Bug* bug) {
  const Run run(spec, bug);
  try {
    const oracles::Report report = Verification(run, {}).execute(run.simulator(1)).report;
    if (report.verdict == oracles::Verdict::kPass) {
      if (const auto disguise = disguise_of_injected_fault(run))
        return {oracles::Verdict::kFail, *disguise + "\n"};
      if (const auto misread = check_names(spec.seed, bug)) return {oracles::Verdict::kFail, *misread + "\n"};
    }
    Attempt result{report.verdict, to_text(report)};
    for (const oracles::Finding& finding : report.findings) {
      if (result.cause.empty()) result.cause = finding.cause;
    }
    return result;
  } catch (const RunFailure& failure) {
    return {oracles::Verdict::kFail, std::string(failure.what()) + "\n"};
  } catch (const InputError& refusal) {
    if (bug == nullptr) throw;
    return {oracles::Verdict::kFail, "a valid case was refused: " + std::string(refusal.what()) + "\n"};
  } catch (const std::logic_error& crash) {
    if (bug == nullptr) throw;  // Our own defect.
    return {oracles::Verdict::kFail, "the run crashed: " + std::string(crash.what()) + "\n"};
  }
}

}  // namespace

Reproduction reproduce(const Bug& bug, const Case& spec) {
  return {attempt(spec, &bug), attempt(spec, nullptr)};
}

}  // namespace lockstep::properties
