#include "oracles/verifier.h"

#include <fmt/core.h>

#include "common/error.h"
#include "oracles/causes.h"
#include "oracles/ledger.h"
#include "oracles/model_oracle.h"
#include "oracles/update/diagnosis.h"
#include "oracles/update/gradient.h"
#include "oracles/update/invariants.h"
#include "oracles/update/overflow.h"
#include "oracles/update/zenflow_choices.h"
#include "reference/loss_scaler.h"
#include "reference/schedule.h"

namespace lockstep::oracles {

using namespace update;

struct Verifier::State {
  State(RunHeader header, VerifierOptions options)
      : run(std::move(header), std::move(options)),
        ledger(run),
        intended(intended_formula(run)),
        diagnostician(intended),
        zenflow(run),
        rates(run.header.recipe.groups.size()) {
    // In mid-run, the scaler's counters are unknown.
    if (run.header.loss_scaling_stated && run.header.start_step == 0)
      scaler.emplace(run.header.recipe.loss_scaling);
    if (!run.header.model_gap.empty()) {
      for (const Check check : {Check::kForward, Check::kBackward}) ledger.miss(check, run.header.model_gap);
    }
  }

  std::vector<Rate> next_rates();
  void check_loss_scale(const Step& step, bool skipped);
  void add_model(const Step& step, const ModelResult& model, const std::optional<Diagnosis>& diagnosis);
  std::optional<Diagnosis> check_update(const Replayer& replayer);
  void draw_worst(const Replayer& replayer, const Replayed& replayed);
  void check_skip(const Replayer& replayer, bool overflowed);
  void pass_over(const Step& step);
  void add(const Step& step, const Comparison& comparison, std::span<const Departure> departures);
  void add_invariants(const Step& step, const std::optional<Diagnosis>& diagnosis);
  std::span<const Departure> departures(const std::optional<Diagnosis>& diagnosis,
                                        const std::string& parameter) const;

  Run run;
  Ledger ledger;
  Formula intended;
  Diagnostician diagnostician;
  ZenFlowChoices zenflow;
  Memory memory;
  std::optional<reference::LossScaler> scaler;
  std::vector<std::vector<double>> rates;
  int64_t steps = 0;
  int64_t applied = 0;
  bool lost_track = false;  // An update could not be replayed, so carried state is unknown.
  bool poisoned = false;    // A weight is not finite, so later steps say nothing more.
};

std::vector<Rate> Verifier::State::next_rates() {
  const RunHeader& header = run.header;
  std::vector<Rate> result;
  for (size_t g = 0; g < header.recipe.groups.size(); ++g) {
    const ParameterGroup& group = header.recipe.groups[g];
    const auto at = [&](int64_t offset) {
      if (header.rates.empty()) {
        return reference::scheduled_rate(header.recipe.schedule, group,
                                         header.start_step + applied + 1 + offset);
      }
      return header.rates[g][std::clamp<int64_t>(steps + offset, 0, std::ssize(header.rates[g]) - 1)];
    };
    LOCKSTEP_CHECK(header.rates.empty() || steps < std::ssize(header.rates[g]));
    // Near the end of a schedule the rate is a small difference of large terms.
    const double cancellation =
        8 * Rounding(DType::kF64).unit * std::max({group.lr, group.warmup_max_lr, group.warmup_min_lr});
    result.push_back({{at(0), cancellation}, at(-1), at(1)});
    rates[g].push_back(at(0));
  }
  return result;
}

void Verifier::State::check_loss_scale(const Step& step, bool skipped) {
  if (!scaler) return;
  const double expected = scaler->scale();
  scaler->update(skipped);
  for (int rank = 0; rank < run.header.world_size; ++rank) {
    const std::optional<Tensor> recorded = step.before->find(rank, keys::kLossScale);
    if (!recorded) continue;
    ledger.mark(Check::kLossScale);
    const double scale = recorded->item();
    if (scale == expected || scale == round_to(DType::kF32, expected)) continue;
    ledger.add(
        {.step = step.index,
         .quantity = keys::kLossScale,
         .error = std::abs(scale / expected - 1),
         .explanation = fmt::format("the loss scale is {}, but the scaler's rules give {}", scale, expected),
         .rank = rank});
    return scaler.reset();
  }
}

std::span<const Departure> Verifier::State::departures(const std::optional<Diagnosis>& diagnosis,
                                                       const std::string& parameter) const {
  for (size_t i = 0; diagnosis && i < run.parameters.size(); ++i) {
    if (run.parameters[i].name == parameter) return diagnosis->formula.parameters[i].departures;
  }
  return {};
}

void Verifier::State::add_model(const Step& step, const ModelResult& model,
                                const std::optional<Diagnosis>& diagnosis) {
  if (!model.gap.empty()) {
    for (const Check check : {Check::kForward, Check::kBackward}) ledger.miss(check, model.gap);
  }
  if (!model.allowance.empty()) ledger.note(model.allowance);
  if (model.doubts > 0) {
    const std::string why =
        "a loss or gradient is not the reference's, but a router is so near a tie that the trainer may have "
        "chosen other experts; record expert_choices and expert_drops";
    ledger.doubt(why);
    for (const Check check : {Check::kForward, Check::kBackward}) ledger.miss(check, why);
  }
  if (!model.empty) ledger.expect_outputs();
  for (const ModelComparison& c : model.comparisons) {
    const bool reduced = c.quantity == "reduced_gradient";
    const bool norm = c.quantity == keys::kGradNorm;
    if (c.quantity != "loss_weight") ledger.mark(norm ? Check::kNorm : Check::kForward);
    if (!c.parameter.empty()) ledger.count_gradient_bound(c.parameter, c.bound, c.widest_bound);
    if (c.quantity == "loss" || c.quantity == quantities::kLastLogits) ledger.count_forward_bound(c.bound);
    if (reduced) ledger.mark(Check::kReduction);
    const Finding finding = {.step = step.index,
                             .parameter = c.parameter,
                             .quantity = c.quantity,
                             .error = c.error,
                             .bound = c.bound,
                             .cause = c.cause,
                             .explanation = c.explanation,
                             .rank = c.rank,
                             .micro_batch = c.micro_batch};
    std::span<const Departure> why =
        c.quantity == "loss_weight" ? std::span<const Departure>() : model.departures;
    if (why.empty() && reduced) why = departures(diagnosis, c.parameter);
    // Whatever spoils some gradient spoils the norm.
    for (size_t i = 0; norm && diagnosis && why.empty() && i < run.parameters.size(); ++i)
      why = diagnosis->formula.parameters[i].departures;
    if (c.error <= c.bound || ledger.add(finding, why)) {
      ledger.count(
          {step.index, c.parameter, c.quantity, c.error, c.error == 0 ? 0 : c.error / c.bound, c.bound});
    }
  }
}

void Verifier::State::add(const Step& step, const Comparison& comparison,
                          std::span<const Departure> departures) {
  if (comparison.passes()) return;
  const bool finite = std::isfinite(comparison.error);
  poisoned |= !finite && comparison.quantity == kUpdate;
  ledger.add(
      {.step = step.index,
       .parameter = comparison.parameter == kNoParameter ? "" : run.parameters[comparison.parameter].name,
       .quantity = std::string(comparison.quantity),
       .error = comparison.error,
       .bound =
           finite && comparison.ratio < 1 / std::sqrt(kLeastBound) ? comparison.error / comparison.ratio : 0,
       .rank = comparison.rank,
       .element = comparison.worst_element},
      departures);
}

std::optional<Diagnosis> Verifier::State::check_update(const Replayer& replayer) {
  const Step& step = replayer.step();
  Replayed replayed = *replayer.run(intended, memory);
  std::optional<Diagnosis> diagnosis;
  if (replayed.passes()) {
    diagnostician.passed(step, memory, replayed);
  } else {
    diagnosis = diagnostician.diagnose(replayer, memory, replayed);
  }
  const auto explained = [&](const Comparison& c) {
    return diagnosis ? std::span(diagnosis->formula.departures_of(c.parameter))
                     : std::span<const Departure>();
  };
  // What an allowed departure explains is judged under that departure.
  for (const Comparison& comparison : replayed.comparisons) {
    add(step, comparison, explained(comparison));
    if (!ledger.allows(explained(comparison))) ledger.count(comparison);
  }
  for (const Comparison& comparison :
       diagnosis ? diagnosis->replayed.comparisons : std::vector<Comparison>()) {
    if (ledger.allows(explained(comparison))) ledger.count(comparison);
  }
  if (run.options.draws) draw_worst(replayer, replayed);
  // Unrecorded state follows what the trainer did, so that one fault does not spoil every later step.
  memory = std::move(diagnosis ? diagnosis->replayed.memory : replayed.memory);
  if (step.holds_parts) ledger.mark(Check::kReduction);
  return diagnosis;
}

// Replays the step's worst matrix once more, this time keeping where its error lies.
void Verifier::State::draw_worst(const Replayer& replayer, const Replayed& replayed) {
  std::vector<const ParameterSpec*> specs;
  for (const ParameterGroup& group : run.header.recipe.groups) {
    for (const ParameterSpec& spec : group.parameters) specs.push_back(&spec);
  }
  const Comparison* worst = nullptr;
  for (const Comparison& c : replayed.comparisons) {
    if (c.quantity != kUpdate && c.quantity != kReduction) continue;
    const bool cut = !run.layout.empty() && run.layout[c.parameter].size() > 1;
    if (ledger.figures().takes({replayer.step().index, c.ratio, specs[c.parameter]->shape.size() > 1, cut}))
      worst = &c;
  }
  if (worst == nullptr) return;
  const ParameterSpec& spec = *specs[worst->parameter];
  HeatMap map(spec.shape, run.layout.empty() ? std::vector<Shard>() : run.layout[worst->parameter]);
  const ElementSample* sample = run.header.sample_of(spec.name);
  Step watched = replayer.step();
  watched.watch = [&](std::string_view quantity, const Range& range, const Lane& recorded,
                      const Lane& expected) {
    for (int i = 0; quantity == worst->quantity && i < range.count; ++i) {
      const int64_t index = range.begin + i;
      map.add(sample != nullptr ? sample->position_of(index) : index, recorded[i], expected[i]);
    }
  };
  Replayer(watched, intended, memory).fits(intended, memory, worst->parameter);
  ledger.figures().set_heat_map(
      map.to_json({watched.index, spec.name, worst->quantity, worst->error, worst->ratio}));
}

void Verifier::State::check_skip(const Replayer& replayer, bool overflowed) {
  Replayed replayed = replayer.skip(intended, memory);
  const Departure departure = {causes::kOverflowNotSkipped,
                               "a gradient is not finite, yet the step changed weights or state"};
  for (const Comparison& comparison : replayed.comparisons) {
    // The cause cannot be allowed once values are not finite.
    add(replayer.step(), comparison,
        std::span(
            &departure,
            overflowed && !(ledger.allows({&departure, 1}) && !std::isfinite(comparison.error)) ? 1 : 0));
    if (comparison.passes()) ledger.count(comparison);
  }
  memory = std::move(replayed.memory);
}

// Under a ZenFlow that cannot be followed, even the weights that a micro-batch read are in doubt.
void Verifier::State::pass_over(const Step& step) {
  ledger.begin_step(step.recorded_loss(), step.skipped().value_or(false));
  for (size_t i = 0; i < kCheckNames.size(); ++i) {
    if (static_cast<Check>(i) != Check::kReplicas) ledger.miss(static_cast<Check>(i), zenflow.gap());
  }
  for (const Finding& finding : find_lost_weights(step)) poisoned |= ledger.add(finding);
  add_invariants(step, std::nullopt);
}

void Verifier::State::add_invariants(const Step& step, const std::optional<Diagnosis>& diagnosis) {
  const InvariantResult invariants = check_invariants(step);
  if (invariants.saw_replicas || run.header.world_size == 1) ledger.mark(Check::kReplicas);
  for (const Finding& finding : invariants.findings) {
    const bool explained = finding.quantity == kReplicas && diagnosis && diagnosis->formula.ranks_diverge;
    ledger.add(finding, explained ? departures(diagnosis, finding.parameter) : std::span<const Departure>());
  }
}

Verifier::Verifier(RunHeader header, VerifierOptions options)
    : state_(std::make_unique<State>(std::move(header), std::move(options))) {}

Verifier::~Verifier() = default;

void Verifier::check(const StepRecord& record) {
  State& s = *state_;
  const RunHeader& header = s.run.header;
  LOCKSTEP_CHECK(record.step == s.steps);
  Step step(s.run, record, s.next_rates(), s.scaler ? s.scaler->scale() : 1);
  ++s.steps;
  if (record.step == 0) {
    s.memory = initial_memory(s.run, record.before);
    for (const Finding& finding : find_lost_weights(step)) s.poisoned |= s.ledger.add(finding);
  }
  if (s.poisoned) return s.ledger.begin_step(step.recorded_loss(), step.skipped().value_or(false));
  if (!s.zenflow.gap().empty() && !header.forward_only) return s.pass_over(step);

  ModelResult model;
  if (header.model) {
    const auto silent = [](std::string_view) {};
    model = check_model(header, record, s.run.options.threads,
                        s.run.options.progress ? s.run.options.progress : silent,
                        s.run.options.surveys && record.step == 0);
  }
  if (header.forward_only) {
    s.ledger.begin_step(model.loss, /*skipped=*/false);
    s.add_model(step, model, std::nullopt);
    return s.add_invariants(step, std::nullopt);
  }
  const Replayer replayer(step, s.intended, s.memory);
  const OverflowResult overflow = check_overflow(
      step, replayer.gradient_is_finite(),
      header.model && model.gap.empty() ? std::optional(model.overflow_possible) : std::nullopt);
  if (!s.lost_track) step.zenflow = s.zenflow.read(step, !overflow.skipped && !overflow.overflowed);
  if (!s.zenflow.gap().empty()) return s.pass_over(step);
  s.ledger.begin_step(model.loss ? model.loss : step.recorded_loss(), overflow.skipped);
  for (const Finding& finding : overflow.findings) s.ledger.add(finding);
  s.check_loss_scale(step, overflow.skipped);
  s.applied += overflow.skipped ? 0 : 1;

  std::optional<Diagnosis> diagnosis;
  if (overflow.skipped || overflow.overflowed) {
    s.check_skip(replayer, overflow.overflowed);
  } else if (replayer.can_clip() && !s.lost_track) {
    diagnosis = s.check_update(replayer);
    for (const Finding& finding : s.zenflow.judge(step, s.memory)) s.ledger.add(finding);
  } else {
    s.lost_track = true;
    step.zenflow = nullptr;
    s.ledger.miss(Check::kUpdate, "a partial or sampled record with clipping needs grad_norm at every step");
  }
  s.add_model(step, model, diagnosis);
  s.add_invariants(step, diagnosis);
}

void Verifier::rearrange(const RunHeader& header) {
  Run& run = state_->run;
  run.header.world_size = header.world_size;
  run.header.micro_batches = header.micro_batches;
  run.header.deepspeed = header.deepspeed;
  run.header.recipe.gradient_factor = header.recipe.gradient_factor;
  const std::optional<Sharding> sharding = stated_sharding(run.header);
  run.layout = sharding ? make_layout(run.header, *sharding) : Layout();
  state_->diagnostician.forget();
}

std::vector<std::vector<double>> Verifier::rates() const { return state_->rates; }

Report Verifier::finish() {
  if (state_->zenflow.lacks_boundary() && state_->zenflow.gap().empty()) {
    state_->ledger.miss(
        Check::kAllParameters,
        "no ZenFlow window ended, so the unselected columns were never updated; record more steps");
  }
  return state_->ledger.finish();
}

}  // namespace lockstep::oracles
