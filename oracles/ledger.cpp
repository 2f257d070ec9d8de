#include "oracles/ledger.h"

#include <fmt/format.h>

#include "common/error.h"
#include "oracles/causes.h"
#include "oracles/sharpness.h"

namespace lockstep::oracles {
namespace {

using update::kInfinity;

constexpr size_t kMostFindings = 1000;

constexpr std::array<const char*, kCheckNames.size()> kUsualGaps = {
    "the record holds no model, tokens and losses",
    "the record holds no model and tokens",
    "the record holds no rank's own gradients",
    "the record holds no grad_norm of all parameters",
    "no update was applied",
    "the record holds no optimizer state, which was judged only through the weights",
    "the record holds the weights of one rank only",
    "the record holds no loss scaler to follow from its start",
    "the record is partial"};

// Takes any letter case, and '_' for '-'.
size_t index_in(std::span<const std::string_view> names, const std::string& given, const char* option) {
  std::string name = given;
  for (char& c : name) c = c == '_' ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const auto found = std::find(names.begin(), names.end(), name);
  if (found != names.end()) return found - names.begin();
  throw InputError(
      fmt::format("{} \"{}\" is unknown; use one of: {}", option, given, fmt::join(names, ", ")));
}

double worse(double known, double next) { return std::isnan(next) ? kInfinity : std::max(known, next); }

struct Sharpness {
  double typical = kInfinity;  // For the median element.
  double coarsest = kInfinity;
  double useful_share = 0;
};

Sharpness sharpness_of(const std::vector<std::optional<double>>& by_parameter, const update::Run& run) {
  std::vector<std::pair<double, int64_t>> tensors;
  int64_t total = 0;
  int64_t judged = 0;
  for (size_t i = 0; i < by_parameter.size(); ++i) {
    const std::optional<double>& detectable = by_parameter[i];
    if (!detectable) continue;
    tensors.emplace_back(*detectable, run.parameters[i].whole_count);
    total += run.parameters[i].whole_count;
    if (*detectable <= kCoarsestUseful) judged += run.parameters[i].count;
  }
  if (tensors.empty()) return {};
  return {median_by_count(tensors), std::max_element(tensors.begin(), tensors.end())->first,
          static_cast<double>(judged) / static_cast<double>(std::max<int64_t>(1, total))};
}

}  // namespace

Ledger::Ledger(const update::Run& run)
    : run_(run),
      detectable_(run.parameters.size()),
      deferred_detectable_(run.parameters.size()),
      gradient_bounds_(run.parameters.size()),
      surveyed_bounds_(run.parameters.size()) {
  for (const std::string& cause : run.options.allowed_causes) {
    allowed_.emplace(causes::kAll[index_in(causes::kAll, cause, "--allow")]);
  }
  for (const std::string& check : run.options.required_checks) {
    required_.push_back(static_cast<Check>(index_in(kCheckNames, check, "--require")));
  }
  for (const update::Parameter& parameter : run.parameters) indices_.emplace(parameter.name, indices_.size());
  report_.subject = run.header.producer;
}

void Ledger::begin_step(std::optional<double> loss, bool skipped) {
  if (skipped) report_.skipped_steps.push_back(report_.steps);
  ++report_.steps;
  report_.losses.push_back(loss);
}

bool Ledger::allows(std::span<const update::Departure> departures) const {
  return !departures.empty() && std::all_of(departures.begin(), departures.end(),
                                            [&](const auto& d) { return allowed_.contains(d.cause); });
}

void Ledger::count(const Measure& measure) {
  if (run_.options.draws) figures_.add(measure);
  if (run_.options.on_measure) run_.options.on_measure(measure);
  const auto& [step, parameter, quantity, error, ratio, detectable] = measure;
  auto found = report_.quantities.find(quantity);
  if (found == report_.quantities.end())
    found = report_.quantities.emplace(quantity, QuantitySummary()).first;
  QuantitySummary& summary = found->second;
  summary = {summary.comparisons + 1, worse(summary.worst_error, error), worse(summary.worst_ratio, ratio)};
  report_.worst_error = worse(report_.worst_error, error);
  report_.worst_ratio = worse(report_.worst_ratio, ratio);
}

void Ledger::count(const update::Comparison& comparison) {
  const bool whole_step = comparison.parameter == update::kNoParameter;
  count({report_.steps - 1, whole_step ? std::string_view() : run_.parameters[comparison.parameter].name,
         comparison.quantity, comparison.error, comparison.ratio,
         comparison.has_signal ? comparison.detectable : 0});
  if (comparison.quantity == update::kUpdate) {
    std::optional<double>& best =
        (comparison.deferred ? deferred_detectable_ : detectable_)[comparison.parameter];
    if (comparison.has_signal) best = std::min(best.value_or(kInfinity), comparison.detectable);
  } else if (comparison.quantity == keys::kGradNorm) {
    if (run_.header.holds_all_elements()) mark(Check::kNorm);
  } else {
    mark(comparison.quantity == update::kReduction ? Check::kReduction : Check::kState);
  }
}

void Ledger::count_gradient_bound(std::string_view parameter, double bound, std::optional<double> widest) {
  mark(Check::kBackward);
  if (bound == 0) return;  // Nothing reaches the parameter, as in a micro-batch without labels.
  std::optional<double>& best = gradient_bounds_[indices_.at(parameter)];
  best = std::min(best.value_or(kInfinity), bound);
  if (widest && std::isfinite(*widest)) surveyed_bounds_[indices_.at(parameter)] = widest;
}

void Ledger::count_forward_bound(double bound) {
  if (bound > 0) forward_bound_ = std::min(forward_bound_, bound);
}

bool Ledger::add(Finding finding, std::span<const update::Departure> departures) {
  // The cause to name is one that the user has not yet accepted.
  std::vector<std::string_view> details;
  for (const update::Departure& departure : departures) {
    if (finding.cause.empty() || !allowed_.contains(departure.cause)) finding.cause = departure.cause;
    details.push_back(departure.detail);
  }
  if (!details.empty()) finding.explanation = fmt::format("{}", fmt::join(details, ", and "));
  if (allowed_.contains(finding.cause)) {
    ++report_.allowed[finding.cause];
    return false;
  }
  report_.worst_error = worse(report_.worst_error, finding.error);
  report_.worst_ratio = worse(report_.worst_ratio, finding.error / finding.bound);
  if (const auto index = indices_.find(finding.parameter); index != indices_.end() && !run_.layout.empty()) {
    finding.shards = run_.layout[index->second];
  }
  if (const ElementSample* sample = run_.header.sample_of(finding.parameter); sample && finding.element >= 0)
    finding.element = sample->position_of(finding.element);
  if (run_.options.on_finding) run_.options.on_finding(finding);
  // A demand for equal bits is never counted, and shows only here.
  if (run_.options.draws && finding.bound == 0)
    figures_.add({finding.step, finding.parameter, finding.quantity, finding.error, kInfinity});
  if (failed_parameters_.insert(finding.parameter).second || report_.findings.size() < kMostFindings) {
    report_.findings.push_back(std::move(finding));
  } else {
    ++report_.findings_omitted;
  }
  return true;
}

void Ledger::miss(Check check, std::string why) { report_.gaps[static_cast<size_t>(check)] = std::move(why); }

// A tensor is judged only as finely as the coarser of its two paths.
std::vector<std::optional<double>> Ledger::detectable() const {
  std::vector<std::optional<double>> result = detectable_;
  for (size_t i = 0; i < result.size(); ++i) result[i] = std::max(result[i], deferred_detectable_[i]);
  return result;
}

void Ledger::measure_sharpness(Report& report) const {
  const Sharpness updates = sharpness_of(detectable(), run_);
  report.detectable_error = updates.typical;
  report.coarsest_detectable_error = updates.coarsest;
  report.parameter_share = updates.useful_share;
  std::vector<std::optional<double>> bounds = gradient_bounds_;
  for (size_t i = 0; i < bounds.size(); ++i) bounds[i] = std::max(bounds[i], surveyed_bounds_[i]);
  const Sharpness gradients = sharpness_of(bounds, run_);
  report.detectable_gradient_error = gradients.typical;
  report.coarsest_detectable_gradient_error = gradients.coarsest;
}

std::string Ledger::gap(Check check, const Report& report) const {
  const auto index = static_cast<size_t>(check);
  if (!report.gaps[index].empty()) return report.gaps[index];
  if (run_.header.forward_only && check != Check::kReplicas) {
    if (check != Check::kForward) return "the run is forward only";
    if (!outputs_expected_) return "there were no samples";
    if (forward_bound_ <= kCoarsestUseful) return "";
    if (std::isinf(forward_bound_)) return "no finite loss or last_logits had a bound; record them";
    return fmt::format("rounding would hide a relative error of {:.2g} in the outputs; use a finer precision",
                       forward_bound_);
  }
  if (check == Check::kUpdate) {
    const std::vector<std::optional<double>> tests = detectable();
    if (std::none_of(tests.begin(), tests.end(), [](const auto& d) { return d.has_value(); })) {
      return "no weight was due to move; record a step that is not skipped and has a rate above 0";
    }
    if (report.detectable_error <= kCoarsestUseful) return "";
    return fmt::format(
        "rounding would hide a relative error of {:.2g} in a typical update; record the master "
        "weights, or a step with a larger rate",
        report.detectable_error);
  }
  if (check == Check::kBackward && made_[index] && !(report.detectable_gradient_error <= kCoarsestUseful)) {
    if (std::isinf(report.detectable_gradient_error))
      return "gradients were zero, not finite or unbounded; record more steps, with labels";
    return fmt::format(
        "rounding would hide a relative error of {:.2g} in a typical gradient; use a finer precision, or "
        "in fp16 a larger loss scale",
        report.detectable_gradient_error);
  }
  if (check == Check::kAllParameters && !run_.header.sampled.empty()) {
    return fmt::format("the record holds samples, so updates were judged for {:.3g}% of the elements{}",
                       100 * report.parameter_share,
                       run_.header.partial ? " of the parameters that it lists" : "");
  }
  if (check == Check::kAllParameters && !run_.header.partial) {
    if (report.parameter_share == 1) return "";
    return fmt::format("updates were judged finely enough for {:.4g}% of the elements",
                       100 * report.parameter_share);
  }
  return made_[index] ? "" : kUsualGaps[index];
}

Report Ledger::finish() const {
  Report report = report_;
  if (run_.options.draws) report.figures = figures_.to_json();
  measure_sharpness(report);
  for (size_t i = 0; i < kCheckNames.size(); ++i) report.gaps[i] = gap(static_cast<Check>(i), report);
  if (!report.findings.empty()) {
    report.verdict = Verdict::kFail;
    return report;
  }
  if (run_.header.forward_only && !outputs_expected_ && report.steps > 0) {
    report.notes.insert("without samples, all that was judged is that the run ends with empty outputs");
  } else {
    report.reason =
        report.gaps[static_cast<size_t>(run_.header.forward_only ? Check::kForward : Check::kUpdate)];
  }
  if (!doubt_.empty()) report.reason = doubt_;
  for (const Check check : required_) {
    const auto index = static_cast<size_t>(check);
    if (!report.reason.empty() || report.gaps[index].empty()) continue;
    report.reason = fmt::format("{} is required, but {}", kCheckNames[index], report.gaps[index]);
  }
  report.verdict = report.reason.empty() ? Verdict::kPass : Verdict::kUnchecked;
  return report;
}

}  // namespace lockstep::oracles
