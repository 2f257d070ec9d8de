#include "oracles/diff/diff.h"

#include <fmt/core.h>

#include "common/error.h"
#include "oracles/diff/batches.h"
#include "oracles/diff/departures.h"
#include "oracles/diff/gradients.h"
#include "oracles/diff/recipes.h"
#include "oracles/diff/start.h"
#include "oracles/sharpness.h"

namespace lockstep::oracles::diff {
namespace {

constexpr std::array kArithmeticStages = {Stage::kGradient, Stage::kUpdate};

Json::Value describe(const Side& side) {
  const RunHeader& header = side.header();
  Json::Value json;
  json["trace"] = side.path;
  json["subject"] = header.producer;
  json["ranks"] = header.world_size;
  json["micro_batches"] = header.micro_batches;
  json["precision"] = std::string(name_of(header.precision));
  json["start_step"] = header.start_step;
  json["steps"] = header.steps;
  json["first_compared_step"] = side.first;
  return json;
}

// How far the two runs' weights are apart at one step.
struct Drift {
  Drift(const Sides& sides, const Pairing& pairing, const Snapshots& snapshots) {
    Distance total;
    std::vector<double> by_tensor;
    for (const Pair& pair : pairing.pairs) {
      if (!pair.trained()) continue;
      const Distance distance = measure(pair, find_both(pair, snapshots, keys::weight("")));
      total += distance;
      by_tensor.push_back(std::isnan(distance.relative()) ? update::kInfinity : distance.relative());
      std::vector<std::string> prefixes = state_prefixes(sides[0].header(), pair.places[0]);
      prefixes.push_back(keys::master(""));
      for (const std::string& prefix : prefixes) {
        if (!none || total.unequal > 0) break;
        const Operands operands = find_both(pair, snapshots, prefix);
        none = !both_present(operands) || measure(pair, operands).unequal == 0;
      }
    }
    none = none && total.unequal == 0;
    overall = total.relative();
    both_lost = !std::isfinite(total.squares[0]) && !std::isfinite(total.squares[1]);
    // Small tensors that start at zero, such as adapters, count for more than their share of the norm.
    std::sort(by_tensor.begin(), by_tensor.end());
    felt = std::max(overall, by_tensor[by_tensor.size() * 3 / 4]);
  }

  bool none = true;  // Masters and state are equal too, where both traces hold them.
  bool both_lost = false;
  double overall = 0;
  double felt = 0;  // By the gradient.
};

class Comparison {
 public:
  Comparison(const std::filesystem::path& a, const std::filesystem::path& b, const VerifierOptions& options)
      : options_(options),
        sides_{Side("A", a), Side("B", b)},
        pairing_(pair_up(sides_)),
        audits_{Audit(sides_[0], options), Audit(sides_[1], options)} {}

  Result run() && {
    for (const Side& side : sides_) {
      if (side.header().forward_only)
        throw InputError(fmt::format(
            "{}: forward_only is true, so there is no training to compare; use `lockstep check`", side.path));
    }
    compare_recipes(sides_, pairing_, result_);
    if (std::none_of(pairing_.pairs.begin(), pairing_.pairs.end(),
                     [](const Pair& p) { return p.trained() && !p.stretches.empty(); })) {
      give_up("the traces hold no trained element in common; record the same parameters, sampled alike");
    } else if (!compare_starts(sides_, pairing_, options_.draws, result_)) {
      give_up(fmt::format(
          "the traces never meet: A starts after {} and B after {}, and neither reaches the other's "
          "start; record steps that overlap or touch",
          counted(sides_[0].header().start_step, "update"), sides_[1].header().start_step));
    } else if (shared_steps() > 0) {
      compare_steps();
    } else if (!result_.resumed.empty()) {
      compare_across_resume(sides_[0].first > 0 ? 1 : 0);
    } else {
      give_up("a trace holds no step");
    }
    return finish();
  }

 private:
  int64_t shared_steps() const {
    return std::min(sides_[0].header().steps - sides_[0].first, sides_[1].header().steps - sides_[1].first);
  }

  void give_up(const std::string& why) {
    for (const Stage stage :
         {Stage::kBatch, Stage::kStart, Stage::kSamples, Stage::kGradient, Stage::kUpdate})
      result_.doubt(stage, why);
  }

  bool stops_before_arithmetic() {
    if (result_.differences.empty()) return false;
    for (const Stage stage : kArithmeticStages)
      result_.miss(stage, fmt::format("from step {} on, the runs differ before it", result_.step));
    return true;
  }

  void compare_across_resume(int resumed) {
    compare_schedules(sides_, resumed, pairing_, result_);
    compare_batches_across_resume(sides_, resumed, result_);
    if (stops_before_arithmetic()) return;
    compare_departures_across_resume(sides_, resumed, audits_, result_);
    for (const Stage stage : kArithmeticStages) result_.miss(stage, "the traces share no step");
  }

  std::array<OpenStep, 2> open(int64_t step) const {
    return {OpenStep(sides_[0], sides_[0].first + step), OpenStep(sides_[1], sides_[1].first + step)};
  }

  void compare_steps() {
    std::array<OpenStep, 2> before = open(0);
    Drift drift(sides_, pairing_, {before[0].step.before, before[1].step.before});
    do {
      if (options_.progress)
        options_.progress(fmt::format("comparing step {} of {}", result_.step, shared_steps()));
      const std::array<const update::Step*, 2> steps = {&before[0].step, &before[1].step};
      compare_rates(sides_, pairing_, result_);
      compare_batches(sides_, steps, result_);
      if (stops_before_arithmetic()) return;
      std::array<OpenStep, 2> after = open(result_.step + 1);
      const Drift next(sides_, pairing_, {after[0].step.before, after[1].step.before});
      const GradientComparison gradients(sides_, pairing_, steps, drift.felt);
      result_.distances.push_back(
          {{steps[0]->recorded_loss(), steps[1]->recorded_loss()}, std::nullopt, next.overall});
      if (gradients.is_finite(0) && gradients.is_finite(1))
        result_.distances.back().gradient = gradients.total().relative();
      if (drift.none && next.none && gradients.total().unequal == 0) {
        moved_alike_ = moved_alike_ || has_moved(*before[0].snapshot, *after[0].snapshot);
      } else {
        compare_arithmetic(steps, gradients, drift);
      }
      if (next.both_lost)
        result_.doubt(
            Stage::kUpdate,
            fmt::format("after step {}, neither run's weights are finite; run `lockstep check` on each",
                        result_.step));
      before = std::move(after);
      drift = next;
    } while (++result_.step < shared_steps() && result_.differences.empty() && !drift.both_lost);
    if (result_.differences.empty()) measure_sharpness();
  }

  bool has_moved(const Snapshot& before, const Snapshot& after) const {
    return std::any_of(pairing_.pairs.begin(), pairing_.pairs.end(), [&](const Pair& pair) {
      const std::string key = keys::weight(pair.places[0].stored.name);
      return pair.trained() && !before.find(0, key).value().same_bits(after.find(0, key).value());
    });
  }

  void compare_arithmetic(const std::array<const update::Step*, 2>& steps,
                          const GradientComparison& gradients, const Drift& drift) {
    if (const Pair* unused = gradients.unused_by_other_rules()) {
      result_.add(Stage::kRecipe, "setting-differs",
                  fmt::format("{} has no gradient; one run leaves it alone, and the other updates it as if "
                              "the gradient were 0",
                              unused->name),
                  "Use every parameter in every step, or freeze those that are not used.");
    }
    if (stops_before_arithmetic()) return;
    std::array<bool, 2> skips = {};
    for (const int side : {0, 1}) {
      audits_[side].advance_to(sides_[side].first + result_.step);
      skips[side] = steps[side]->skipped().value_or(!gradients.is_finite(side));
    }
    // The model is the sharper judge of gradients, unless it fits neither run.
    const auto fits = [](const Audit& audit) {
      return std::none_of(audit.findings.begin(), audit.findings.end(), is_of_model);
    };
    const bool by_model = audits_[0].recomputed_gradients && audits_[1].recomputed_gradients &&
                          (fits(audits_[0]) || fits(audits_[1]));
    compare_departures(sides_, pairing_, audits_,
                       {drift.overall == 0, by_model || !gradients.within_rounding()}, result_);
    if (skips[0] != skips[1]) add_skip(skips[0] ? 0 : 1, *steps[skips[0] ? 0 : 1]);
    const bool named = std::any_of(result_.differences.begin(), result_.differences.end(),
                                   [](const Difference& d) { return d.stage == Stage::kGradient; });
    judged_by_model_ = judged_by_model_ || by_model;
    if (by_model || named || skips[0] || skips[1]) return;
    if (const std::optional<double> detectable = gradients.judge(options_.draws, result_)) {
      if (*detectable > 0) keep_sharper(result_.detectable_gradient_error, *detectable);
      equal_gradients_ = equal_gradients_ || *detectable == 0;
    } else {
      result_.miss(
          Stage::kGradient,
          fmt::format(
              "from step {} on, the weights have drifted too far to compare gradients without the model",
              result_.step));
    }
  }

  void add_skip(int side, const update::Step& step) {
    result_.add(
        Stage::kUpdate, "skip-differs",
        fmt::format("only {} skips this update for overflow, at a loss scale of {}", sides_[side].label,
                    step.loss_scale),
        "Overflow depends on the type, the loss scale and the split. Start from a lower scale, or use bf16.",
        sides_[side].label);
  }

  static void keep_sharper(std::optional<double>& known, double next) {
    known = std::min(known.value_or(next), next);
  }

  // Agreement means something only if a difference would have shown.
  void measure_sharpness() {
    if (!audits_[0].has_begun()) {
      result_.detectable_error = result_.detectable_gradient_error = 0;
      if (!moved_alike_)
        result_.doubt(Stage::kUpdate,
                      "no weight moved; record a step that is not skipped and has a rate above 0");
      return;
    }
    double by_model = 0;
    for (const int side : {0, 1}) {
      const Report report = audits_[side].finish();
      const std::string& gap = report.gaps[static_cast<size_t>(Check::kUpdate)];
      const std::string& why = gap.empty() ? report.reason : gap;
      if (!why.empty())
        result_.doubt(gap.empty() ? Stage::kGradient : Stage::kUpdate,
                      fmt::format("in {}, {}", sides_[side].label, why));
      result_.detectable_error = std::max(result_.detectable_error.value_or(0), report.detectable_error);
      by_model = std::max(by_model, report.detectable_gradient_error);
    }
    if (judged_by_model_) keep_sharper(result_.detectable_gradient_error, by_model);
    if (equal_gradients_ || moved_alike_) {
      if (!(result_.detectable_gradient_error.value_or(1) <= kCoarsestUseful))
        result_.detectable_gradient_error = 0;
    } else if (!(result_.detectable_gradient_error.value_or(1) <= kCoarsestUseful)) {
      result_.doubt(
          Stage::kGradient,
          "rounding would hide a difference of 50% in a typical gradient; record in a finer precision");
    }
  }

  Result finish() {
    std::stable_sort(result_.differences.begin(), result_.differences.end(),
                     [](const Difference& a, const Difference& b) { return a.stage < b.stage; });
    if (!result_.differences.empty() && result_.differences.front().stage == Stage::kGradient)
      result_.miss(Stage::kUpdate, "it follows from the gradient");
    for (const int side : {0, 1}) {
      result_.runs[sides_[side].label] = describe(sides_[side]);
      if (options_.draws && audits_[side].has_begun())
        result_.figures[sides_[side].label] = audits_[side].finish().figures;
    }
    result_.verdict = result_.reason.empty() ? Verdict::kPass : Verdict::kUnchecked;
    if (!result_.differences.empty()) result_.verdict = Verdict::kFail;
    return std::move(result_);
  }

  const VerifierOptions& options_;
  Sides sides_;
  Pairing pairing_;
  Audits audits_;
  Result result_;
  bool moved_alike_ = false;  // In some step, equal states moved to equal states.
  bool equal_gradients_ = false;
  bool judged_by_model_ = false;
};

}  // namespace

Result compare(const std::filesystem::path& a, const std::filesystem::path& b,
               const VerifierOptions& options) {
  return Comparison(a, b, options).run();
}

}  // namespace lockstep::oracles::diff
