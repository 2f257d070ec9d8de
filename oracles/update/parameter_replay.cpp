#include "oracles/update/parameter_replay.h"

#include "oracles/update/zenflow_router.h"

namespace lockstep::oracles::update {
namespace {

using Muon = ParameterFormula::Muon;

// Up to this size, a run's last gradient is kept, so that diagnosis can look for it in the next update.
constexpr int64_t kElementsToKeepGradient = 1 << 24;

const char* state_kind(const ParameterGroup& rule, bool second) {
  if (!reference::is_adam(rule.optimizer)) return keys::kMomentum;
  return second ? keys::kExpAvgSq : keys::kExpAvg;
}

bool orthogonalises(const ParameterFormula& formula) {
  return formula.rule.optimizer == Optimizer::kMuon && formula.muon != Muon::kNotOrthogonalised;
}

}  // namespace

ParameterReplay::ParameterReplay(const Step& step, const Formula& formula, int parameter,
                                 const ParameterMemory& memory)
    : next(memory),
      step_(step),
      run_(*step.run),
      whole_(formula),
      formula_(formula.parameters[parameter]),
      index_(parameter),
      parameter_(run_.parameters[parameter]),
      memory_(memory),
      all_fp64_(run_.header.precision == DType::kF64 && run_.arithmetic == DType::kF64),
      gradient_(step, parameter, formula_, memory),
      weight_(step, parameter, formula_) {
  if (formula_.gradient.owner_only || formula_.muon == Muon::kPartlyReduced ||
      whole_.clip == Formula::Clip::kPerShard) {
    shards_ = &(*whole_.layout)[parameter];
  }
}

std::vector<SquareSum> ParameterReplay::squares() {
  if (whole_.norm_after_orthogonalisation && orthogonalises(formula_) && parameter_.count > 0) {
    Moment momentum = open_moment(false, true);
    const Source unclipped = [&](const Range& range, Tile& out) { gradient_.received(range, out); };
    return {muon({1, 0}).squares(muon_input(momentum, unclipped))};
  }
  if (!formula_.gradient.leftover_in_norm) gradient_.forget_leftover();
  const bool by_shard = whole_.clip == Formula::Clip::kPerShard;
  std::vector<SquareSum> sums(by_shard ? run_.header.world_size : 1);
  Tile tile;
  for_each_tile(parameter_.count, shards_, [&](const Range& range) {
    gradient_.received(range, tile);
    sums[by_shard ? range.owner : 0].add(range.count, tile);
  });
  return sums;
}

void ParameterReplay::judge(std::span<const Scalar> clip) {
  if (parameter_.count == 0) return;
  if (!gradient_.used() && formula_.unused == Recipe::Unused::kSkip) return judge_unchanged();
  clip_ = clip;
  next.scores = nullptr;
  next.updates = memory_.updates + 1;
  next.clip_factor = clip.front();
  if (run_.element_count <= kElementsToKeepGradient) {
    next.gradient = kept_gradient_ = std::make_shared<Estimates>(parameter_.count);
  }
  // Some parameters have only ever a reduced gradient. For the others, no parts means a sum of 0.
  next.had_parts |= gradient_.has_parts();
  if (gradient_.reduced() && next.had_parts && step_.holds_parts) judge_reduction();
  // At a rate of 0 the weight shows nothing of the direction.
  if (orthogonalises(formula_) && (weight_.rate() != 0 || formula_.muon != Muon::kIntended)) {
    judge_muon();
  } else if (under_zenflow()) {
    judge_zenflow();
  } else {
    judge_elementwise();
  }
}

void ParameterReplay::judge_unchanged() {
  add(weight_.unchanged());
  Tile nothing, state;
  nothing.clear(kTileSize);
  for (const bool second : {false, true}) {
    if (second && !reference::is_adam(formula_.rule.optimizer)) break;
    Moment moment = open_moment(second, false);
    if (!moment.uses_record()) continue;
    for_each_tile(parameter_.count, nullptr,
                  [&](const Range& range) { moment.advance(range, nothing, state); });
    close_moment(moment, second);
  }
  if (!under_zenflow()) return;
  for (const Comparison& comparison : ZenFlowRouter(step_, index_, formula_).unchanged()) add(comparison);
}

Moment ParameterReplay::open_moment(bool second, bool advances) const {
  const ParameterGroup& rule = formula_.rule;
  const reference::Recurrence exact = second ? reference::second_moment(rule) : reference::first_moment(rule);
  // Without momentum there is no state, whatever a recorder writes under its name.
  const bool recorded =
      !formula_.ignores_recorded_state && (exact.keep != 0 || reference::is_adam(rule.optimizer));
  const std::string key = keys::state(state_kind(rule, second), parameter_.name);
  std::optional<Tensor> before =
      recorded && !formula_.forgets_state ? step_.before->find(0, key) : std::nullopt;
  std::optional<Tensor> after = recorded ? step_.after->find(0, key) : std::nullopt;

  DType stored = formula_.state_type.value_or(run_.header.recipe.types.state);
  const bool muon = rule.optimizer == Optimizer::kMuon;
  if (!run_.header.types_stated) {
    // An optimizer without masters may keep its state in the weight's type.
    stored = coarser(stored, after ? after->dtype() : weight_.stored_type());
    // DeepSpeed keeps Muon's momentum in the gradient's type.
    if (muon) stored = coarser(stored, run_.header.precision);
  }
  const NoisyRecurrence recurrence = advances
                                         ? NoisyRecurrence(exact, run_.arithmetic, stored, muon && !after)
                                         : NoisyRecurrence({1, 0}, DType::kF64, DType::kF64, false);
  const std::shared_ptr<const Estimates>& carried = second ? memory_.second : memory_.first;
  return {recurrence, parameter_.count, std::move(before), formula_.forgets_state ? nullptr : carried,
          std::move(after)};
}

void ParameterReplay::close_moment(const Moment& moment, bool second) {
  if (const auto comparison = moment.comparison(state_kind(formula_.rule, second), all_fp64_))
    add(*comparison);
  (second ? next.second : next.first) = moment.carried();
  next.state_from_zero &= !moment.uses_record();
}

void ParameterReplay::judge_reduction() {
  Gauge gauge;
  Tile sum;
  Lane recorded;
  const Rounding stored(gradient_.reduced()->dtype());
  for_each_tile(parameter_.count, shards_, [&](const Range& range) {
    gradient_.sum(range, sum);
    read(*gradient_.reduced(), range, recorded);
    for (int i = 0; i < range.count; ++i) sum.bias[i] += stored.limit(sum.value[i]);
    gauge.add(range, recorded, sum, sum.value);
    if (step_.watch) step_.watch(kReduction, range, recorded, sum.value);
  });
  add(gauge.result(kReduction, all_fp64_));
}

void ParameterReplay::clipped_gradient(const Range& range, Tile& out) {
  gradient_.received(range, out);
  if (kept_gradient_) kept_gradient_->store(range, out);
  if (whole_.clip != Formula::Clip::kAfterOrthogonalisation || !orthogonalises(formula_)) clip(range, out);
  weight_.add_coupled_decay(range, out);
}

// The product may be stored in the gradient's own type, and the optimizer gets it in the master's.
void ParameterReplay::clip(const Range& range, Tile& gradient) const {
  const Scalar factor = clip_[clip_.size() > 1 ? range.owner : 0];
  const Types& types = run_.header.recipe.types;
  const Rounding master(formula_.master_type.value_or(types.master));
  const Rounding own(types.accumulate);
  const bool clips = factor.value != 1 || factor.bound != 0;
  if (clips) scale_tile(range.count, factor, gradient);
  if (formula_.clipped_scale.value != 1) scale_tile(range.count, formula_.clipped_scale, gradient);
  const double variance = clips ? own.variance() : 0;
  const double underflow = master.underflow + (clips ? own.underflow : 0);
  for (int i = 0; i < range.count; ++i) {
    gradient.variance[i] += variance * gradient.value[i] * gradient.value[i];
    gradient.bias[i] += 2 * master.unit * std::abs(gradient.value[i]) + underflow;
  }
}

void ParameterReplay::momentum_direction(Moment& momentum, const Range& range, const Tile& gradient,
                                         Tile& out) const {
  momentum.advance(range, gradient, out);
  if (!formula_.rule.nesterov) return;
  // Both terms hold the same gradient, whose noise adds up in them and not in quadrature.
  const NoisyRecurrence& again = momentum.recurrence();
  const double overlap = 2 * again.recurrence.keep * std::pow(again.recurrence.take, 2);
  again(range.count, out, gradient, out);
  for (int i = 0; i < range.count; ++i) out.variance[i] += overlap * gradient.variance[i];
}

void ParameterReplay::judge_elementwise() {
  const bool adam = reference::is_adam(formula_.rule.optimizer);
  Moment first = open_moment(false, true);
  std::optional<Moment> second;
  std::optional<NoisyAdam> adam_direction;
  if (adam) {
    second = open_moment(true, true);
    adam_direction.emplace(formula_.rule, std::max<int64_t>(1, next.updates + formula_.counter_offset),
                           run_.arithmetic, second->recurrence().stored,
                           memory_.state_from_zero && !first.uses_record() && !second->uses_record());
  }
  Gauge gauge;
  Tile gradient, square, m, v, direction;
  Lane recorded;
  for_each_tile(parameter_.count, shards_, [&](const Range& range) {
    clipped_gradient(range, gradient);
    if (adam) {
      first.advance(range, gradient, m);
      square_tile(range.count, gradient, square);
      second->advance(range, square, v);
      const bool carried = !first.is_observed() && !second->is_observed();
      (*adam_direction)(range.count, carried ? &gradient : nullptr, m, v, direction);
      if (carried && first.starts_at_zero() && second->starts_at_zero()) {
        adam_direction->sharpen_first(range.count, gradient, first.recurrence(), second->recurrence(),
                                      direction);
      }
    } else {
      momentum_direction(first, range, gradient, direction);
    }
    if (formula_.direction_scale.value != 1) scale_tile(range.count, formula_.direction_scale, direction);
    weight_.apply(range, direction, recorded);
    gauge.add(range, recorded, direction, direction.value);
  });
  close_moment(first, false);
  if (second) close_moment(*second, true);
  add(gauge.result(kUpdate, all_fp64_));
}

bool ParameterReplay::under_zenflow() const {
  return step_.zenflow && step_.zenflow->takes(index_) && reference::is_adam(formula_.rule.optimizer);
}

// The selected columns and the others are gauged apart, so that neither hides the other's scale.
void ParameterReplay::judge_zenflow() {
  ZenFlowRouter router(step_, index_, formula_);
  Moment first = open_moment(false, true);
  Moment second = open_moment(true, true);
  ParameterGroup uncorrected = formula_.rule;
  uncorrected.bias_correction = false;
  const NoisyAdam adam(uncorrected, 1, run_.arithmetic, second.recurrence().stored, false);
  std::array<Gauge, 2> gauges;
  Tile unclipped, gradient, square, m, v, change, part;
  Lane recorded, recorded_part;
  for_each_tile(parameter_.count, shards_, [&](const Range& range) {
    gradient_.received(range, unclipped);
    if (kept_gradient_) kept_gradient_->store(range, unclipped);
    gradient = unclipped;
    clip(range, gradient);
    router.route(range, unclipped, gradient);
    weight_.add_coupled_decay(range, gradient);
    for (int i = 0; i < range.count; ++i) {
      if (!router.moves()[i]) gradient.set_exactly(i, 0);
    }
    first.advance(range, gradient, m, &router.moves());
    square_tile(range.count, gradient, square);
    second.advance(range, square, v, &router.moves());
    router.correct(range.count, m, v);
    adam(range.count, nullptr, m, v, change);
    router.widen(range.count, change);
    if (formula_.direction_scale.value != 1) scale_tile(range.count, formula_.direction_scale, change);
    weight_.apply(range, change, recorded);
    for (const bool deferred : {false, true}) {
      part = change;
      for (int i = 0; i < range.count; ++i) {
        const bool belongs = router.selected()[i] != deferred;
        if (!belongs || !router.moves()[i]) part.set_exactly(i, 0);
        recorded_part[i] = belongs ? recorded[i] : 0;
      }
      gauges[deferred ? 1 : 0].add(range, recorded_part, part, part.value);
    }
  });
  for (const Comparison& comparison : router.comparisons(all_fp64_)) add(comparison);
  close_moment(first, false);
  close_moment(second, true);
  for (const bool deferred : {false, true}) {
    add(gauges[deferred ? 1 : 0].result(kUpdate, all_fp64_));
    comparisons.back().deferred = deferred;
  }
  const std::optional<Tensor>& reduced = gradient_.reduced();
  next.scores = router.scores(reduced && coarser(run_.arithmetic, reduced->dtype()) == run_.arithmetic);
}

MuonUpdate ParameterReplay::muon(Scalar scale) const {
  return {parameter_.shape, formula_.rule, run_.muon_type(formula_.gradient_type), scale};
}

Estimates ParameterReplay::muon_input(Moment& momentum, const Source& gradient) const {
  const double variance = Rounding(run_.muon_type(formula_.gradient_type)).variance();
  Estimates input(parameter_.count);
  Tile g, direction;
  for_each_tile(parameter_.count, shards_, [&](const Range& range) {
    gradient(range, g);
    momentum_direction(momentum, range, g, direction);
    for (int i = 0; i < range.count; ++i)
      direction.variance[i] += variance * direction.value[i] * direction.value[i];
    input.store(range, direction);
  });
  return input;
}

void ParameterReplay::judge_muon() {
  Scalar scale = formula_.direction_scale;
  if (whole_.clip == Formula::Clip::kAfterOrthogonalisation) {
    scale = {scale.value * clip_.front().value, scale.value * clip_.front().bound + scale.bound};
  }
  if (formula_.muon != Muon::kIntended) {
    const std::vector<MuonTerm> terms =
        formula_.muon == Muon::kPartlyReduced ? partly_reduced_terms() : micro_batch_terms();
    return add(weight_.rate() == 0 ? weight_.unchanged() : muon(scale).judge_sum(terms, weight_));
  }
  Moment momentum = open_moment(false, true);
  const Estimates input =
      muon_input(momentum, [&](const Range& range, Tile& out) { clipped_gradient(range, out); });
  close_moment(momentum, false);
  add(muon(scale).judge(input, weight_));
}

// Each owner keeps a whole momentum of its own, so a recorded one can be right only in that owner's shard.
std::vector<MuonTerm> ParameterReplay::partly_reduced_terms() {
  std::vector<MuonTerm> terms;
  next.owner_momenta.clear();
  for (size_t s = 0; s < shards_->size(); ++s) {
    const Shard& shard = (*shards_)[s];
    ParameterFormula local = formula_;
    local.gradient.rank_factors.assign(run_.header.world_size, 0);
    local.gradient.rank_factors[shard.rank] = formula_.remainder;
    Gradient own(step_, index_, local, memory_);
    Moment momentum = open_moment(false, true)
                          .unobserved(s < memory_.owner_momenta.size() ? memory_.owner_momenta[s] : nullptr);
    const Source stitched = [&](const Range& range, Tile& out) {
      if (range.owner == shard.rank) return clipped_gradient(range, out);
      own.sum(range, out);
      clip(range, out);
    };
    terms.push_back({muon_input(momentum, stitched), shard});
    next.owner_momenta.push_back(momentum.carried());
  }
  return terms;
}

std::vector<MuonTerm> ParameterReplay::micro_batch_terms() {
  std::vector<MuonTerm> terms;
  std::shared_ptr<const Estimates> so_far;
  for (int64_t m = 0; m < run_.header.micro_batches; ++m) {
    ParameterFormula single = formula_;
    single.gradient.micro_batch_factors.assign(run_.header.micro_batches, 0);
    single.gradient.micro_batch_factors[m] = 1;
    Gradient part(step_, index_, single, memory_);
    Moment momentum = open_moment(false, true).unobserved(so_far);
    terms.push_back({muon_input(momentum, [&](const Range& range, Tile& out) { part.sum(range, out); }),
                     {0, 0, parameter_.count}});
    so_far = momentum.carried();
  }
  next.first = so_far;
  return terms;
}

void ParameterReplay::add(Comparison comparison) {
  comparison.parameter = index_;
  comparisons.push_back(comparison);
}

}  // namespace lockstep::oracles::update
