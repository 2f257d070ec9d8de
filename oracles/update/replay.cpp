#include "oracles/update/replay.h"

#include <fmt/core.h>

#include <atomic>

#include "oracles/update/parameter_replay.h"

namespace lockstep::oracles::update {
namespace {

using Clip = Formula::Clip;

bool all_pass(const std::vector<Comparison>& comparisons) {
  return std::all_of(comparisons.begin(), comparisons.end(), [](const Comparison& c) { return c.passes(); });
}

// Runs `judge` on each parameter and gathers the results in the parameters' order, however threads took them.
void judge_each(const Step& step, const Formula& formula, const Memory& memory,
                const std::function<bool(int)>& wanted,
                const std::function<void(int, ParameterReplay&)>& judge, Replayed& result) {
  std::vector<std::vector<Comparison>> comparisons(memory.size());
  result.memory.resize(memory.size());
  step.run->for_each_parameter(fmt::format("step {}, update", step.index), [&](int parameter) {
    if (!wanted(parameter)) return;
    ParameterReplay replay(step, formula, parameter, memory[parameter]);
    judge(parameter, replay);
    comparisons[parameter] = std::move(replay.comparisons);
    result.memory[parameter] = std::move(replay.next);
  });
  for (const std::vector<Comparison>& some : comparisons) {
    result.comparisons.insert(result.comparisons.end(), some.begin(), some.end());
  }
}

}  // namespace

struct Replayer::Clipping {
  std::span<const Scalar> of(const Formula& formula, int parameter) const {
    return formula.clip == Clip::kPerTensor ? std::span(factors).subspan(parameter, 1) : std::span(factors);
  }

  std::vector<Scalar> factors;  // One; or one for each rank, or for each parameter.
  std::vector<Comparison> comparisons;
};

Formula intended_formula(const Run& run) {
  std::vector<ParameterGroup> rules = run.header.recipe.groups;
  for (ParameterGroup& rule : rules) rule.parameters.clear();
  Formula formula;
  for (const Parameter& parameter : run.parameters) {
    const ParameterGroup& rule = rules[parameter.group];
    formula.parameters.push_back({.rule = rule,
                                  .rate_group = parameter.group,
                                  .decoupled_decay = reference::decouples_decay(rule.optimizer),
                                  .unused = run.header.recipe.unused});
  }
  return formula;
}

Memory initial_memory(const Run& run, const Snapshot& first) {
  Memory memory(run.parameters.size());
  for (size_t i = 0; i < memory.size() && run.header.start_step > 0; ++i) {
    const bool never_used = run.header.recipe.unused == Recipe::Unused::kSkip &&
                            !first.find(0, keys::state(keys::kExpAvg, run.parameters[i].name));
    memory[i].updates = never_used ? 0 : run.header.start_step;
  }
  return memory;
}

bool Replayed::passes() const { return all_pass(comparisons); }

Replayer::Replayer(const Step& step, const Formula& intended, const Memory& memory)
    : step_(step), run_(*step.run) {
  intended_squares_ = squares(intended, memory);
}

bool Replayer::gradient_is_finite() const {
  return std::all_of(intended_squares_.begin(), intended_squares_.end(),
                     [](const std::vector<SquareSum>& sums) { return std::isfinite(sums.front().value); });
}

bool Replayer::can_clip() const {
  return run_.header.holds_all_elements() || run_.header.recipe.clip <= 0 || reported_norm(0);
}

bool Replayer::keeps_squares(const Formula& formula, int parameter) const {
  if (intended_squares_.empty() || formula.clip == Clip::kPerShard || formula.norm_after_orthogonalisation)
    return false;
  const ParameterFormula& own = formula.parameters[parameter];
  if (own.gradient == GradientFormula() && !own.gradient_type) return true;
  return own.gradient.late_scale == 1 &&
         step_.before->find(0, keys::reduced_grad(run_.parameters[parameter].name));
}

std::vector<std::vector<SquareSum>> Replayer::squares(const Formula& formula, const Memory& memory) const {
  std::vector<std::vector<SquareSum>> sums(memory.size());
  run_.for_each_parameter(fmt::format("step {}, norm", step_.index), [&](int parameter) {
    sums[parameter] = keeps_squares(formula, parameter)
                          ? intended_squares_[parameter]
                          : ParameterReplay(step_, formula, parameter, memory[parameter]).squares();
  });
  return sums;
}

Scalar Replayer::intended_norm() const {
  SquareSum total;
  for (const std::vector<SquareSum>& sums : intended_squares_) total += sums.front();
  return total.root(run_);
}

std::optional<Scalar> Replayer::reported_norm(int rank) const {
  const std::optional<Tensor> tensor = step_.before->find(rank, keys::kGradNorm);
  if (!tensor) return std::nullopt;
  const double norm = tensor->item();
  // A norm that the gradient's type can hold may have been rounded to it, and the quotient after it too.
  const DType narrow = run_.header.recipe.types.accumulate;
  return Scalar{norm, Rounding(tensor->dtype()).limit(norm) +
                          (round_to(narrow, norm) == norm ? 2 * Rounding(narrow).limit(norm) : 0)};
}

// Compares one rank's reported norm with `norm`. If it is right, it is the better basis for clipping.
void Replayer::judge_norm(const Formula& formula, int rank, Scalar& norm,
                          std::vector<Comparison>& comparisons) const {
  const std::optional<Scalar> reported = reported_norm(rank);
  if (!reported) return;
  if (formula.clip == Clip::kByReportedNorm) norm = *reported;
  if (formula.norm_misreported) return;
  const double scale = formula.reported_norm_scale *
                       (formula.norm_after_clipping ? clip_factor(run_, formula.clip, norm).value : 1);
  Scalar expected = {scale * norm.value, scale * norm.bound};
  // What a partial or sampled record holds is only a lower limit, but all ranks must report the same.
  const bool lower_limit = !run_.header.holds_all_elements();
  if (lower_limit && std::isfinite(reported->value)) {
    const double claim =
        (formula.clip == Clip::kPerShard ? *reported : reported_norm(0).value_or(*reported)).value;
    const double rounding = SquareSum{claim * claim, 0, 0, run_.element_count}.root(run_).bound;
    if (claim > expected.value) expected = {claim, expected.bound + rounding};
  }
  expected.bound += Rounding(step_.before->find(rank, keys::kGradNorm)->dtype()).limit(expected.value);
  Comparison& comparison = comparisons.emplace_back(
      compare_scalar(keys::kGradNorm, reported->value, expected,
                     run_.header.precision == DType::kF64 && run_.arithmetic == DType::kF64));
  comparison.rank = rank;
  if (comparison.passes() && scale == 1 && (lower_limit || reported->bound < norm.bound)) norm = *reported;
}

Replayer::Clipping Replayer::clipping(const Formula& formula, const Memory& memory) const {
  const std::vector<std::vector<SquareSum>> sums = squares(formula, memory);
  const bool by_shard = formula.clip == Clip::kPerShard;
  std::vector<SquareSum> totals(by_shard ? run_.header.world_size : 1);
  for (const std::vector<SquareSum>& of_parameter : sums) {
    for (size_t i = 0; i < of_parameter.size(); ++i) totals[i] += of_parameter[i];
  }
  Clipping result;
  for (int rank = 0; rank < (formula.ranks_diverge ? 1 : run_.header.world_size); ++rank) {
    Scalar norm = totals[by_shard ? rank : 0].root(run_);
    Scalar true_norm = formula.reports_true_norm ? intended_norm() : norm;
    judge_norm(formula, rank, formula.reports_true_norm ? true_norm : norm, result.comparisons);
    if (rank > 0 && !by_shard) continue;
    result.factors.push_back(clip_factor(run_, formula.clip, norm));
  }
  if (formula.clip == Clip::kPerTensor) {
    result.factors.clear();
    for (const auto& of_parameter : sums)
      result.factors.push_back(clip_factor(run_, formula.clip, of_parameter.front().root(run_)));
  }
  return result;
}

Replayed Replayer::skip(const Formula& formula, const Memory& memory) const {
  Replayed result;
  judge_each(
      step_, formula, memory, [](int) { return true; },
      [](int, ParameterReplay& replay) { replay.judge_unchanged(); }, result);
  return result;
}

std::optional<Replayed> Replayer::run(const Formula& formula, const Memory& memory,
                                      const std::function<bool(int)>& may_fail) const {
  const Clipping clip = clipping(formula, memory);
  std::atomic<bool> given_up = may_fail && !all_pass(clip.comparisons) && !may_fail(kNoParameter);
  Replayed result = {clip.comparisons};
  const auto judge = [&](int parameter, ParameterReplay& replay) {
    replay.judge(clip.of(formula, parameter));
    if (may_fail && !all_pass(replay.comparisons) && !may_fail(parameter)) given_up = true;
  };
  judge_each(
      step_, formula, memory, [&](int) { return !given_up; }, judge, result);
  return given_up ? std::nullopt : std::optional(std::move(result));
}

bool Replayer::fits(const Formula& formula, const Memory& memory, int parameter) const {
  if (parameter == kNoParameter) return all_pass(clipping(formula, memory).comparisons);
  const std::optional<Scalar> reported = reported_norm(0);
  const bool trusts_report = reported && formula.clip != Clip::kPerShard &&
                             formula.reported_norm_scale == 1 && !formula.reports_true_norm &&
                             !keeps_squares(formula, parameter);
  Clipping clip;
  if (formula.clip != Clip::kPerTensor && (run_.header.recipe.clip <= 0 || trusts_report)) {
    clip.factors = {clip_factor(run_, formula.clip, reported.value_or(Scalar()))};
  } else {
    clip = clipping(formula, memory);
  }
  ParameterReplay replay(step_, formula, parameter, memory[parameter]);
  replay.judge(clip.of(formula, parameter));
  return all_pass(replay.comparisons);
}

}  // namespace lockstep::oracles::update
