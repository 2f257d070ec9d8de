#include "oracles/update/invariants.h"

#include <fmt/core.h>

#include <cstring>

#include "oracles/causes.h"
#include "oracles/update/gauge.h"
#include "oracles/update/weight.h"
#include "oracles/update/zenflow_choices.h"

namespace lockstep::oracles::update {
namespace {

using reference::Published;

// The finding for `found` against `expected` rounded to `type`; empty if they are equal.
std::optional<Finding> difference(const Tensor& found, const Tensor& expected, DType type) {
  Finding finding;
  double residuals = 0, squares = 0;
  Lane values, rounded, bytes;
  for_each_tile(found.count(), nullptr, [&](const Range& range) {
    convert(expected.data() + range.begin * size_bytes(expected.dtype()), expected.dtype(), bytes.data(),
            type, range.count);
    const int64_t width = size_bytes(type);
    if (found.dtype() == type &&
        std::memcmp(found.data() + range.begin * width, bytes.data(), range.count * width) == 0)
      return;
    convert(bytes.data(), type, rounded.data(), DType::kF64, range.count);
    read(found, range, values);
    if (std::memcmp(values.data(), rounded.data(), range.count * sizeof(double)) == 0) return;
    for (int i = 0; i < range.count; ++i) {
      if (values[i] == rounded[i] || (std::isnan(values[i]) && std::isnan(rounded[i]))) continue;
      if (finding.element < 0) finding.element = range.begin + i;
      residuals += std::pow(values[i] - rounded[i], 2);
    }
  });
  if (finding.element < 0) return std::nullopt;
  for_each_tile(found.count(), nullptr, [&](const Range& range) {
    read(expected, range, values);
    for (int i = 0; i < range.count; ++i) squares += values[i] * values[i];
  });
  finding.error =
      relative_error(std::sqrt(residuals), std::sqrt(squares > 0 ? squares : residuals), 0, false);
  return finding;
}

std::optional<Finding> other_bits(const Tensor& found, const Tensor& expected) {
  if (found.same_bits(expected)) return std::nullopt;
  std::optional<Finding> finding = difference(found, expected, expected.dtype());
  // Equal values of one type can still differ in the sign of a zero.
  return finding || found.dtype() != expected.dtype() ? finding : Finding();
}

class Checker {
 public:
  Checker(const Step& step, const std::string& name) : step_(step), header_(step.run->header), name_(name) {}

  void check_replicas(const Snapshot& snapshot, const Tensor& weight) {
    const std::string key = keys::weight(name_);
    for (int rank = 1; rank < header_.world_size; ++rank) {
      const std::optional<Tensor> replica = snapshot.find(rank, key);
      if (!replica) continue;
      result.saw_replicas = true;
      if (std::optional<Finding> finding = other_bits(*replica, weight)) {
        finding->rank = rank;
        return add(*finding, kReplicas,
                   fmt::format("{}, rank {} holds other bits than rank 0", when(snapshot), rank));
      }
    }
  }

  void check_master(const Snapshot& snapshot, const Tensor& weight) {
    const std::optional<Tensor> master = snapshot.find(0, keys::master(name_));
    if (!master) return;
    std::optional<Finding> finding = not_rounded(weight, *master);
    if (!finding) return;
    if (&snapshot == step_.after && weight.same_bits(find_weight(*step_.before, name_))) {
      finding->cause = causes::kWeightNotRefreshed;
    }
    add(*finding, "weight",
        fmt::format("{}, the weight is not its master rounded to the nearest", when(snapshot)));
  }

  // After the step, of a tensor that ZenFlow takes.
  void check_staleness(const std::vector<bool>& selected, const Tensor& weight) {
    const std::optional<Tensor> master = step_.after->find(0, keys::master(name_));
    const std::optional<Tensor> old_master = step_.before->find(0, keys::master(name_));
    const Published due = step_.zenflow->published;
    if (!master || !old_master) return check_master(*step_.after, weight);
    const auto under = [&](Published published) {
      if (published == Published::kMaster) return not_rounded(weight, *master);
      const reference::Columns columns(weight.shape());
      const std::vector<double> fresh = master->values();
      std::vector<double> values =
          (published == Published::kOldMaster ? *old_master : find_weight(*step_.before, name_)).values();
      for (int64_t i = 0; i < weight.count(); ++i) {
        if (selected[columns.of(i)]) values[i] = fresh[i];
      }
      return not_rounded(weight, Tensor::from(values, weight.shape()));
    };
    std::optional<Finding> finding = under(due);
    if (!finding) return;
    // In the order of Published.
    constexpr std::array kValues = {"their new masters", "their masters from before the step",
                                    "what they were before the step"};
    for (const Published other : {Published::kMaster, Published::kOldWeight, Published::kOldMaster}) {
      if (under(other)) continue;
      finding->cause = causes::kZenFlowStaleness;
      return add(*finding, "weight",
                 fmt::format("the unselected weights are {}, not {}", kValues[static_cast<size_t>(other)],
                             kValues[static_cast<size_t>(due)]));
    }
    if (due == Published::kMaster) return check_master(*step_.after, weight);
    add(*finding, "weight",
        fmt::format("after the step, selected weights must be their masters, and the others {}",
                    kValues[static_cast<size_t>(due)]));
  }

  void check_frozen() {
    const std::optional<Tensor> after = step_.after->find(0, keys::weight(name_));
    if (!after) return;
    std::optional<Tensor> before = step_.before->find(0, keys::weight(name_));
    if (!before) before = step_.before->stored_weight(name_);
    if (!before) return;
    const ElementSample* sample = header_.sample_of(name_);
    if (sample != nullptr && before->shape() != after->shape()) before = sample->gather(*before);
    check_replicas(*step_.after, *after);
    if (std::optional<Finding> finding = other_bits(*after, *before)) {
      add(*finding, "frozen", "the weight is in no group, yet it changed");
    }
  }

  InvariantResult result;

 private:
  std::optional<Finding> not_rounded(const Tensor& weight, const Tensor& exact) const {
    std::optional<Finding> finding = difference(weight, exact, weight.dtype());
    // A recorder may store a weight in a wider type than the trainer's.
    return finding && difference(weight, exact, header_.recipe.types.compute) ? finding : std::nullopt;
  }

  const char* when(const Snapshot& snapshot) const {
    return &snapshot == step_.after ? "after the step" : "before the step";
  }

  void add(Finding finding, const char* quantity, std::string explanation) {
    finding.step = step_.index;
    finding.parameter = name_;
    finding.quantity = quantity;
    finding.explanation = std::move(explanation);
    result.findings.push_back(std::move(finding));
  }

  const Step& step_;
  const RunHeader& header_;
  const std::string& name_;
};

}  // namespace

std::vector<Finding> find_lost_weights(const Step& step) {
  std::vector<Finding> findings;
  Lane values;
  for (const Parameter& parameter : step.run->parameters) {
    const Tensor weight = find_weight(*step.before, parameter.name);
    int64_t element = -1;
    for_each_tile(parameter.count, nullptr, [&](const Range& range) {
      read(weight, range, values);
      // Unlike the search, a count is vectorised.
      const auto finite = std::count_if(values.begin(), values.begin() + range.count,
                                        [](double x) { return std::isfinite(x); });
      if (element < 0 && finite < range.count) element = range.begin + first_not_finite(values, range.count);
    });
    if (element < 0) continue;
    findings.push_back({.step = step.index,
                        .parameter = parameter.name,
                        .quantity = "weight",
                        .error = kInfinity,
                        .explanation = "the weight is not finite before the step",
                        .element = element});
  }
  return findings;
}

InvariantResult check_invariants(const Step& step) {
  const Run& run = *step.run;
  std::vector<InvariantResult> results(run.parameters.size());
  run.for_each_parameter(fmt::format("step {}, replicas", step.index), [&](int parameter) {
    const std::string& name = run.parameters[parameter].name;
    Checker checker(step, name);
    for (const Snapshot* snapshot : {step.before, step.after}) {
      if (snapshot == step.before && step.index > 0) continue;
      const Tensor weight = find_weight(*snapshot, name);
      checker.check_replicas(*snapshot, weight);
      if (snapshot == step.after && step.zenflow && step.zenflow->takes(parameter)) {
        checker.check_staleness(step.zenflow->selected[parameter], weight);
      } else if (step.zenflow || !run.has_zenflow) {
        checker.check_master(*snapshot, weight);
      }
    }
    results[parameter] = std::move(checker.result);
  });
  for (const std::string& name : run.frozen) {
    Checker checker(step, name);
    checker.check_frozen();
    results.push_back(std::move(checker.result));
  }
  InvariantResult all;
  for (const InvariantResult& result : results) {
    all.findings.insert(all.findings.end(), result.findings.begin(), result.findings.end());
    all.saw_replicas |= result.saw_replicas;
  }
  return all;
}

}  // namespace lockstep::oracles::update
