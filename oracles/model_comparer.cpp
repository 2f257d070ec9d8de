#include "oracles/model_comparer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <span>

#include "common/error.h"
#include "oracles/causes.h"
#include "oracles/model_bound.h"
#include "oracles/model_digest.h"
#include "oracles/model_norm.h"
#include "oracles/model_routing.h"
#include "oracles/model_scaling.h"
#include "oracles/update/factors.h"

namespace lockstep::oracles {
namespace {

using reference::PassResult;
using reference::Transformer;

// Replays go on while some comparison fails, up to as many as fit in kReplayWork. Work is parameters times
// tokens.
constexpr int64_t kReplayWork = int64_t{1} << 32;
constexpr int64_t kMostReplays = 256;
constexpr int64_t kMostReplaysOfLargeWork = 12;
// In a pretrained model, some tensors' errors have long tails. Unless most tensors fail, they get this many
// at any cost.
constexpr int64_t kMostReplaysOfSomeTensors = 32;
constexpr int64_t kReplaysBesideASureFailure = 8;
// A survey takes this many replays, and is made only of work so small that they cost milliseconds. In larger
// work an error sums many roundings, so that one replay is much like another.
constexpr int64_t kSurveyReplays = 16;
constexpr int64_t kSurveyWork = int64_t{1} << 22;
// Passes with less work than this are over before anybody could read of their progress.
constexpr int64_t kReportedWork = int64_t{1} << 24;

// A micro-batch, as a part of a recorded gradient.
struct Term {
  const RecordedMicroBatch* batch;
  PassResult exact;
  Peaks peaks;
  std::optional<RoutingCheck> routing;  // Empty if the reference did not run.
  double loss_deviation = 0;            // Of the latest replay.
  double logit_deviation = 0;
  bool near_pole = false;

  bool has_tie() const { return routing && routing->has_unrecorded_tie(); }
};

struct Check {
  ModelComparison comparison;
  int subject;  // A parameter's position, or for a loss or logits their term's.
  DType coarsest_type;
  double true_norm;
  Deviation recorded;
  Spread spread;
  Spread scale_spread = spread;  // Of Deviation::along.
  bool missing = false;
  bool unbounded = false;

  bool is_gradient() const { return !comparison.parameter.empty(); }
  bool fails() const { return !(recorded.distance <= bound()); }

  void add(const Deviation& of_replay, bool near_pole) {
    spread.add(of_replay.distance);
    scale_spread.add(of_replay.along);
    unbounded = near_pole;
  }

  double bound() const {
    if (unbounded) return std::numeric_limits<double>::infinity();
    // However coarse the precision, a gradient that stands out of the noise may not be left out.
    if (missing) return spread.typical();
    // Noise turns a gradient more than it scales it. But one replay's error of scale is often near 0 by luck,
    // and without the floor some tensor would always ask for more replays.
    constexpr double kLeastScaleBound = 1.5;
    const double scale_bound = std::max(scale_spread.bound(), kLeastScaleBound * spread.typical());
    if (!(recorded.along > scale_bound)) return spread.bound();
    return std::min(spread.bound(), recorded.distance * (scale_bound / recorded.along));
  }
};

double distance(std::span<const double> a, std::span<const double> b) {
  double square_sum = 0;
  for (size_t i = 0; i < a.size(); ++i) square_sum += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(square_sum);
}

// The tokens' errors may cancel in the mean by luck, so each one counts by itself as well.
double loss_deviation(const PassResult& replay, const PassResult& exact) {
  if (exact.token_losses.empty()) return std::abs(replay.loss() - exact.loss());
  return std::hypot(replay.loss() - exact.loss(), distance(replay.token_losses, exact.token_losses) /
                                                      static_cast<double>(exact.token_losses.size()));
}

// A norm's derivative has a pole at 0. If rounding moves an input that far towards it, a correct trainer may
// land much nearer than any replay, and nothing bounds its error.
bool is_near_pole(const PassResult& replay, const PassResult& exact) {
  constexpr double kLargestSteadyChange = 1.25;
  return !std::equal(
      replay.narrow_norm_gains.begin(), replay.narrow_norm_gains.end(), exact.narrow_norm_gains.begin(),
      [](double a, double b) { return std::max(a, b) <= kLargestSteadyChange * std::min(a, b); });
}

// Whether another replay could still change a verdict.
bool in_doubt(const std::vector<Check*>& failing, std::span<const Term> terms, int64_t replay_count,
              int64_t most_replays) {
  bool sure_failure = false;
  bool doubtful_failure = false;
  for (const Check* check : failing)
    (check->spread.rules_out(check->recorded.distance) ? sure_failure : doubtful_failure) = true;
  for (const Term& term : terms) {
    if (!term.routing) continue;
    for (const Contest& contest : term.routing->contests()) {
      if (contest.fails()) (contest.spread.rules_out(contest.upset) ? sure_failure : doubtful_failure) = true;
    }
  }
  // In small work, one difference of two rounded numbers may decide a gradient. It takes few values, so that
  // several replays in a row can match the reference exactly, and nothing is sure yet.
  if (replay_count < most_replays / 8) return sure_failure || doubtful_failure;
  // One sure failure fails the step, but the findings beside it deserve a bound with tails.
  return doubtful_failure && !(sure_failure && replay_count >= kReplaysBesideASureFailure);
}

// T is the type that replays run in.
template <typename T>
class Comparer {
 public:
  Comparer(const RunHeader& header, const Snapshot& snapshot, const ModelInputs& inputs,
           const ModelPrecision& precision, int threads,
           const std::function<void(std::string_view)>& progress)
      : header_(header),
        snapshot_(snapshot),
        inputs_(inputs),
        types_(precision.types),
        narrow_balancing_(precision.narrow_balancing),
        single_replay_(precision.single_replay),
        scaling_(header, inputs, types_),
        exact_model_(
            *header.model, weight_reader(),
            options({threads, reporter("reference", progress), DType::kF64, precision.frequency_type})),
        noisy_model_(
            *header.model, weight_reader(),
            options({threads, reporter("calibration", progress), types_.compute, precision.frequency_type})),
        exact_(inputs.recorded),
        other_(inputs.recorded),
        trained_(inputs.parameters.size()),
        none_(inputs.parameters.size()) {
    for (const int position : inputs.trained) trained_[position] = true;
    if (inputs.grad_norm) norm_.emplace(inputs);
  }

  ModelResult run() {
    std::vector<Term> terms;
    terms.reserve(inputs_.micro_batches.size());
    for (const RecordedMicroBatch& batch : inputs_.micro_batches) terms.push_back({&batch});
    if (inputs_.reduced_only) {
      compare(terms);
    } else {
      result_.comparisons.reserve(terms.size() * (inputs_.trained.size() + 2));
      for (Term& term : terms) compare({&term, 1});
    }
    if (norm_) result_.comparisons.push_back(norm_->compare(inputs_.grad_norm.value(), types_, scaling_));

    double loss_sum = 0;
    double peak_sum = 0;
    for (const Term& term : terms) {
      loss_sum += term.exact.loss() * static_cast<double>(term.batch->label_count);
      peak_sum += term.peaks.backward;
      result_.overflow_possible |= scaling_.forward_could_overflow(term.peaks);
    }
    if (inputs_.label_count > 0 || !header_.forward_only)
      result_.loss = loss_sum / static_cast<double>(std::max<int64_t>(1, inputs_.label_count));
    result_.overflow_possible |= !std::isfinite(loss_sum) || scaling_.backward_could_overflow(peak_sum);
    return std::move(result_);
  }

 private:
  // Compares the terms' losses, and the gradient that is their sum.
  void compare(std::span<Term> terms) {
    run_exact(terms);
    checks_.clear();
    int64_t work = 1;
    for (int i = 0; i < std::ssize(terms); ++i) {
      add_loss_check(terms[i], i);
      add_logit_check(terms[i], i);
      work += work_of(*terms[i].batch);
    }
    other_.clear();
    for (const int position : inputs_.trained) add_gradient_check(position, *terms.front().batch);

    const int64_t most_replays = std::clamp(kReplayWork / work, kMostReplaysOfLargeWork, kMostReplays);
    calibrate(terms, most_replays);
    if (inputs_.surveys && !surveyed_ && work <= kSurveyWork) survey({terms.begin(), terms.end()});

    for (Check& check : checks_) {
      const bool overflowed = !check.is_gradient() && !std::isfinite(check.recorded.distance) &&
                              scaling_.forward_could_overflow(terms[check.subject].peaks);
      if (overflowed) continue;
      if (check.fails()) explain(check, check.is_gradient() ? terms : terms.subspan(check.subject, 1));
      report(check);
    }
    for (Term& term : terms) {
      report_routing(term);
      term.routing.reset();
      term.exact.routers.clear();  // They are large.
    }
  }

  void explain(Check& check, std::span<const Term> terms) {
    if (!std::isfinite(check.recorded.distance)) return;
    if (std::none_of(terms.begin(), terms.end(), std::mem_fn(&Term::has_tie))) {
      if (check.is_gradient() && !check.missing) name_scale(check, *terms.front().batch);
      return;
    }
    check.unbounded = true;
    ++result_.doubts;
  }

  // Names the cause if the recorded gradient, divided by some factor, would pass.
  void name_scale(Check& check, const RecordedMicroBatch& batch) {
    const double bound = check.spread.bound();
    const update::Scalar fit = {check.recorded.scale, bound / check.true_norm};
    if (!(fit.bound < update::kLoosestFit) || !std::isnormal(fit.value)) return;
    const std::optional<double> simple = update::simple_value(fit);
    const bool many = element_count(inputs_.recorded[check.subject].shape) >= update::kFewestElements;
    // A fitted factor explains any error that is barely too large.
    if (!many || (!simple && std::abs(fit.value - 1) < 3 * fit.bound)) return;
    const double factor = simple.value_or(fit.value);
    other_.clear(check.subject);
    other_.add(check.subject, find_gradient(check.subject, batch).value());
    if (!(other_.deviation(check.subject, exact_, 1 / factor).distance <= bound)) return;
    check.comparison.cause = causes::kGradientScaled;
    check.comparison.explanation = "the gradient is multiplied by " + update::factor_text(factor);
  }

  void report_routing(const Term& term) {
    const RecordedMicroBatch& batch = *term.batch;
    // After an overflow, routers choose among values that are not numbers.
    if (!term.routing || scaling_.forward_could_overflow(term.peaks)) return;
    if (!batch.impossible_choice.empty()) {
      result_.comparisons.push_back(
          {quantities::kChoices, "", batch.rank, batch.index, 1, 0, "", batch.impossible_choice});
    }
    for (ModelComparison& comparison : term.routing->comparisons(term.near_pole))
      result_.comparisons.push_back(std::move(comparison));
  }

  // The first replay is whole. Later ones serve only the checks that still fail.
  void calibrate(std::span<Term> terms, int64_t most_replays) {
    std::vector<Check*> open;
    for (Check& check : checks_) open.push_back(&check);
    std::vector<bool> wanted = trained_;
    int64_t count = 0;
    int64_t limit = 0;
    const double factor = scaling_.replay_factor();
    // A replay that decides otherwise near a tie can lie any distance beyond those before it.
    const auto may_jump = [&] {
      return !open.empty() &&
             (narrow_balancing_ || std::any_of(terms.begin(), terms.end(), std::mem_fn(&Term::has_tie)));
    };
    do {
      other_.clear();
      for (Term& term : terms) replay(term, count, wanted);
      const bool near_pole = std::any_of(terms.begin(), terms.end(), std::mem_fn(&Term::near_pole));
      for (Check* check : open) {
        if (check->is_gradient()) {
          const Deviation deviation = other_.deviation(check->subject, exact_);
          check->add({factor * deviation.distance, factor * deviation.along}, near_pole);
        } else {
          const Term& term = terms[check->subject];
          const bool logits = check->comparison.quantity == quantities::kLastLogits;
          check->add({logits ? term.logit_deviation : term.loss_deviation}, term.near_pole);
        }
      }
      std::erase_if(open, [](const Check* check) { return !check->fails(); });
      wanted.assign(inputs_.parameters.size(), false);
      for (const Check* check : open) {
        if (check->is_gradient()) wanted[check->subject] = true;
      }
      const bool few = 2 * open.size() <= checks_.size();
      limit = few ? std::max(most_replays, kMostReplaysOfSomeTensors) : most_replays;
    } while (++count < limit && !single_replay_ &&
             (may_jump() || in_doubt(open, terms, count, most_replays)));
  }

  // Goes on replaying as if each gradient still failed. It works on copies, so that no verdict depends on it.
  void survey(std::vector<Term> terms) {
    if (std::any_of(checks_.begin(), checks_.end(), std::mem_fn(&Check::fails))) return;
    if (std::none_of(terms.begin(), terms.end(), [](const Term& term) { return term.batch->has_gradient; }))
      return;
    surveyed_ = true;
    std::vector<Check> copies = checks_;
    for (int64_t number = 1; number <= kSurveyReplays; ++number) {
      other_.clear();
      for (Term& term : terms) replay(term, kMostReplays + number, trained_);
      for (size_t i = 0; i < checks_.size(); ++i) {
        if (!checks_[i].is_gradient()) continue;
        copies[i].spread.add(scaling_.replay_factor() *
                             other_.deviation(checks_[i].subject, exact_).distance);
        std::optional<double>& widest = checks_[i].comparison.widest_bound;
        // The trainer's own noise may offset a part of its error.
        widest = std::max(widest.value_or(0), copies[i].spread.bound() + copies[i].spread.typical());
      }
    }
  }

  // Calls use(elements) with those elements of a gradient that the record holds.
  template <typename U, typename Use>
  void with_recorded(int parameter, std::span<const U> gradient, const Use& use) const {
    const ElementSample* sample = inputs_.samples[parameter];
    if (sample == nullptr) return use(gradient);
    use(std::span<const U>(sample->gather(gradient)));
  }

  // Takes the running micro-batch's part of a recorded gradient to its part of the update's.
  double to_update() const { return inputs_.reduced_only ? 1 : scaling_.share_in_update(*running_); }

  void run_exact(std::span<Term> terms) {
    exact_.clear();
    term_squares_.assign(inputs_.parameters.size(), 0);
    const auto sink = [this](int parameter, std::span<const double> gradient) {
      if (norm_) norm_->add_exact(parameter, gradient, to_update());
      with_recorded(parameter, gradient, [&](std::span<const double> elements) {
        exact_.add(parameter, elements, 1);
        if (inputs_.reduced_only) term_squares_[parameter] += sum_of_squares(elements);
      });
    };
    for (Term& term : terms) {
      const RecordedMicroBatch& batch = *term.batch;
      if (batch.tokens.ids.empty()) continue;
      running_ = &batch;
      term.exact = exact_model_.run(batch.tokens, scaling_.share(batch) / batch.divisor(), sink, std::nullopt,
                                    batch.has_gradient ? trained_ : none_);
      term.routing.emplace(header_, batch, term.exact, types_.compute);
      // Ranks that share a sample each round the sum over their own tokens, and those sums may cancel.
      for (size_t i = 0; inputs_.splits_samples && i < term_squares_.size(); ++i)
        term_squares_[i] += term.exact.token_squares[i];
    }
  }

  // Adds the gradient to other_. Most replays run at the scale that underflows most. That can also wipe out
  // the noise of a vanishing gradient, which a trainer may just keep, so some run far above it.
  void replay(Term& term, int64_t number, const std::vector<bool>& wanted) {
    const RecordedMicroBatch& batch = *term.batch;
    if (!term.routing) return;
    running_ = &batch;
    const double scale = scaling_.smallest_backward_scale(batch) * (number % 4 == 3 ? 0x1p12 : 1);
    const double factor = scaling_.share(batch) / (scale * batch.divisor());
    const auto sink = [this, factor, number](int parameter, std::span<const T> gradient) {
      if (norm_ && number == 0) norm_->add_replay(parameter, gradient, factor * to_update());
      with_recorded(parameter, gradient,
                    [&](std::span<const T> elements) { other_.add(parameter, elements, factor); });
    };
    // All terms share the seed. A trainer rounds equal values alike in every micro-batch, so such errors do
    // not average out of the sum.
    const auto seed = static_cast<uint64_t>(number);
    const PassResult noisy = noisy_model_.run(batch.tokens, scale, sink,
                                              reference::PassNoise{types_.compute, seed, narrow_balancing_},
                                              batch.has_gradient ? wanted : none_);
    term.routing->add(noisy);
    term.logit_deviation = distance(noisy.last_logits, term.exact.last_logits);
    term.loss_deviation = loss_deviation(noisy, term.exact);
    term.near_pole |= is_near_pole(noisy, term.exact);
    term.peaks.forward = std::max(term.peaks.forward, noisy.forward_peak);
    term.peaks.backward =
        std::max(term.peaks.backward, noisy.backward_peak / scale * scaling_.largest_backward_scale(batch));
  }

  void add_loss_check(const Term& term, int term_position) {
    const RecordedMicroBatch& batch = *term.batch;
    if (!batch.loss) return;
    const double recorded = batch.loss->item();
    // The mean over no labels is NaN in PyTorch, and 0 elsewhere.
    if (batch.label_count == 0 && (std::isnan(recorded) || recorded == 0)) return;
    const double exact = term.exact.loss();
    // The mean is taken in fp32 at least, unless the value itself shows that it was held in the compute type.
    DType held = round_to(types_.compute, recorded) == recorded ? types_.compute : dtype_of<T>();
    if (is_float(batch.loss->dtype())) held = coarsest({held, batch.loss->dtype()});
    const double variance =
        2 * rounding_variance(held, exact * exact, 0) +
        static_cast<double>(batch.label_count) * rounding_variance(dtype_of<T>(), exact * exact, 0);
    checks_.push_back({{"loss", "", batch.rank, batch.index},
                       term_position,
                       coarsest({held, types_.compute}),
                       std::abs(exact),
                       {std::abs(recorded - exact)},
                       Spread(variance)});
  }

  void add_logit_check(const Term& term, int term_position) {
    const RecordedMicroBatch& batch = *term.batch;
    if (!batch.last_logits) return;
    const double squares = sum_of_squares(term.exact.last_logits);
    const DType stored = batch.last_logits->dtype();
    checks_.push_back({{quantities::kLastLogits, "", batch.rank, batch.index},
                       term_position,
                       coarsest({stored, types_.compute}),
                       std::sqrt(squares),
                       {distance(batch.last_logits->values(), term.exact.last_logits)},
                       Spread(rounding_variance(stored, squares, batch.last_logits->count()))});
  }

  std::optional<Tensor> find_gradient(int position, const RecordedMicroBatch& batch) const {
    const ParameterSpec& parameter = inputs_.recorded[position];
    const std::string key =
        inputs_.reduced_only ? keys::reduced_grad(parameter.name) : keys::grad(batch.index, parameter.name);
    return find_shaped(snapshot_, batch.rank, key, parameter.shape);
  }

  // Leaves the recorded gradient in other_. One that is absent counts as zero.
  void add_gradient_check(int position, const RecordedMicroBatch& batch) {
    const bool reduced = inputs_.reduced_only;
    const ParameterSpec& parameter = inputs_.recorded[position];
    const std::optional<Tensor> recorded = find_gradient(position, batch);
    if (recorded) other_.add(position, *recorded);
    const Deviation deviation = other_.deviation(position, exact_);
    if (!std::isfinite(deviation.distance) && !std::isfinite(other_.norm(position))) return;

    const double norm = exact_.norm(position);
    const double squares = norm * norm + term_squares_[position];
    const int64_t count = element_count(parameter.shape);
    const DType stored = recorded ? recorded->dtype() : DType::kF64;
    double variance = 0;
    if (squares > 0) {
      variance = rounding_variance(stored, norm * norm, count) +
                 (reduced ? scaling_.reduced_variance(squares, count)
                          : scaling_.local_variance(batch, squares, count));
    }
    const DType type =
        coarsest({types_.compute, types_.accumulate, reduced ? types_.reduce : stored, stored});
    checks_.push_back({reduced ? ModelComparison{"reduced_gradient", parameter.name}
                               : ModelComparison{"gradient", parameter.name, batch.rank, batch.index},
                       position, type, norm, deviation, Spread(variance)});
    checks_.back().missing = !recorded;
  }

  void report(Check& check) {
    const double typical = check.spread.typical();
    const double unit = error_unit(check.true_norm, typical, check.coarsest_type);
    result_.overflow_possible |= std::isinf(typical);
    check.comparison.error = check.recorded.distance / unit;
    check.comparison.bound = check.bound() / unit;
    if (check.comparison.widest_bound) *check.comparison.widest_bound /= unit;
    result_.comparisons.push_back(std::move(check.comparison));
  }

  int64_t work_of(const RecordedMicroBatch& batch) const {
    return inputs_.element_count * std::ssize(batch.tokens.ids);
  }

  reference::TransformerOptions options(reference::TransformerOptions chosen) const {
    chosen.expert_capacity_factor = header_.recipe.expert_capacity_factor;
    chosen.keep_last_logits = std::any_of(inputs_.micro_batches.begin(), inputs_.micro_batches.end(),
                                          [](const auto& batch) { return batch.last_logits.has_value(); });
    chosen.keep_token_squares = inputs_.splits_samples && chosen.weight_type == DType::kF64;
    return chosen;
  }

  reference::WeightReader weight_reader() const {
    return [this](int parameter) {
      const std::optional<Tensor> weight = snapshot_.stored_weight(inputs_.parameters[parameter].name);
      LOCKSTEP_CHECK(weight.has_value());
      return *weight;
    };
  }

  std::function<void(std::string_view)> reporter(
      std::string_view pass, const std::function<void(std::string_view)>& progress) const {
    if (!progress || work_of(inputs_.micro_batches.front()) < kReportedWork) return {};
    return [this, pass, &progress](std::string_view stage) {
      progress(
          fmt::format("{} of rank {}, micro-batch {}: {}", pass, running_->rank, running_->index, stage));
    };
  }

  const RunHeader& header_;
  const Snapshot& snapshot_;
  const ModelInputs& inputs_;
  Types types_;
  bool narrow_balancing_;
  bool single_replay_;
  GradientScaling scaling_;
  Transformer<double> exact_model_;
  Transformer<T> noisy_model_;
  const RecordedMicroBatch* running_ = nullptr;
  GradientDigest exact_;
  GradientDigest other_;  // The recorded gradient, and then each replay's.
  std::optional<WholeNorm<T>> norm_;
  std::vector<bool> trained_;
  std::vector<bool> none_;  // Asks for no gradient.
  // By parameter: the squared norms of a reduced gradient's terms, summed.
  std::vector<double> term_squares_;
  std::vector<Check> checks_;
  bool surveyed_ = false;
  ModelResult result_;
};

}  // namespace

ModelResult compare_with_reference(const RunHeader& header, const Snapshot& snapshot,
                                   const ModelInputs& inputs, const ModelPrecision& precision, int threads,
                                   const std::function<void(std::string_view)>& progress) {
  if (precision.types.compute == DType::kF64) {
    return Comparer<double>(header, snapshot, inputs, precision, threads, progress).run();
  }
  return Comparer<float>(header, snapshot, inputs, precision, threads, progress).run();
}

}  // namespace lockstep::oracles
