#include "oracles/update/hypotheses.h"

#include <fmt/format.h>

#include <set>
#include <utility>

#include "common/recipe_names.h"
#include "oracles/causes.h"
#include "oracles/update/fitted_hypotheses.h"
#include "reference/newton_schulz.h"
#include "reference/optimizer.h"

namespace lockstep::oracles::update {
namespace {

using Clip = Formula::Clip;
using Leftover = GradientFormula::Leftover;
using Muon = ParameterFormula::Muon;
using Subset = std::vector<int64_t>;

constexpr int64_t kMostForAllSubsets = 8;
constexpr int64_t kMostForEachMember = 64;
constexpr int64_t kElementsForAllSubsets = 1 << 18;
constexpr int kMostNsSteps = 12;

bool is_muon(const ParameterFormula& formula) { return formula.rule.optimizer == Optimizer::kMuon; }

// Proper subsets of 0 .. count - 1: all of them where that is affordable, else the patterns that bugs make.
std::set<Subset> subsets(int64_t count, bool exhaustive) {
  std::set<Subset> result;
  const auto add = [&](const auto& keeps) {
    Subset subset;
    for (int64_t i = 0; i < count; ++i) {
      if (keeps(i)) subset.push_back(i);
    }
    if (!subset.empty() && std::ssize(subset) < count) result.insert(subset);
  };
  for (int64_t mask = 1; exhaustive && count <= kMostForAllSubsets && mask < (int64_t{1} << count); ++mask) {
    add([&](int64_t i) { return (mask >> i & 1) != 0; });
  }
  add([&](int64_t i) { return i == 0 || i == count - 1; });
  for (int64_t k = 0; k < count; ++k) {
    if (k > 1 && k < count - 1 && !(exhaustive && count <= kMostForEachMember)) continue;
    add([&](int64_t i) { return i == k; });
    add([&](int64_t i) { return i != k; });
    add([&](int64_t i) { return i < k; });
    add([&](int64_t i) { return i > k; });
  }
  return result;
}

class Table {
 public:
  explicit Table(const Evidence& evidence)
      : run_(*evidence.step.run), header_(run_.header), step_(evidence.step) {
    if (!run_.layout.empty()) layouts_.push_back(std::make_shared<Layout>(in_samples(header_, run_.layout)));
    if (!run_.layout.empty() || header_.world_size == 1) return;
    for (const Sharding sharding : {Sharding::kByRows, Sharding::kPerTensor, Sharding::kFlat}) {
      layouts_.push_back(std::make_shared<Layout>(in_samples(header_, make_layout(header_, sharding))));
    }
  }

  void leftovers() {
    struct Case {
      Leftover leftover;
      std::string_view cause;
      const char* detail;
    };
    const std::array<Case, 4> cases = {{
        {Leftover::kReplacesUnused, causes::kGradientStale,
         "an unused parameter is updated from its previous gradient"},
        {Leftover::kAddedIfFirstAbsent, causes::kGradientStale,
         "a parameter that the first micro-batch does not use keeps its previous gradient, and adds the new "
         "one"},
        {Leftover::kReplacesIfLastAbsent, causes::kGradientStale,
         "a parameter that the last micro-batch does not use loses its new gradient, and keeps the previous "
         "one"},
        {Leftover::kAdded, causes::kGradientNotCleared,
         "the previous update's gradient is added to this one's"},
    }};
    for (const Case& c : cases) {
      for (int variant = 0; variant < (header_.recipe.clip > 0 ? 4 : 2) && step_.index > 0; ++variant) {
        gradient(c.cause, c.detail, [=](GradientFormula& g) {
          g.leftover = c.leftover;
          g.leftover_in_norm = variant % 2 == 0;
          g.leftover_clipped = variant >= 2;
        });
      }
    }
  }

  void unreduced() {
    const auto ranks = static_cast<double>(header_.world_size);
    for (const double scale : {ranks, 1.0}) {
      if (ranks == 1) break;
      const char* divided = scale == 1 ? ", divided by the rank count" : "";
      for (const std::shared_ptr<const Layout>& layout : layouts_) {
        gradient(causes::kGradientNotReduced,
                 fmt::format("each shard is updated from its owner's own gradient{}", divided),
                 [=](GradientFormula& g) {
                   g.owner_only = true;
                   g.scale *= scale;
                 })
            .whole = [=](Formula& f) { f.layout = layout; };
      }
      std::vector<double> factors(header_.world_size);
      factors[0] = scale;
      gradient(causes::kGradientNotReduced, fmt::format("each rank applies its own gradient{}", divided),
               [=](GradientFormula& g) { g.rank_factors = factors; })
          .whole = [](Formula& f) { f.ranks_diverge = true; };
    }
  }

  void lost_parts() {
    if (!step_.weighs_equally()) {
      gradient(causes::kMicroBatchesUnweighted,
               "ranks and micro-batches weigh equally, whatever their loss_weight",
               [](GradientFormula& g) { g.unweighted = true; });
    }
    lost(causes::kMicroBatchesLost, "micro-batches", header_.micro_batches,
         &GradientFormula::micro_batch_factors);
    lost(causes::kRanksLost, "ranks", header_.world_size, &GradientFormula::rank_factors);
  }

  void clipping() {
    const std::vector<ParameterGroup>& groups = header_.recipe.groups;
    const bool clips = header_.recipe.clip > 0;
    if (std::any_of(groups.begin(), groups.end(),
                    [](const auto& g) { return g.optimizer == Optimizer::kMuon; })) {
      if (clips) {
        wrong_clipping(causes::kClipAfterOrthogonalisation,
                       "the norm is measured on the orthogonalised matrices, and they are what is clipped",
                       [](Formula& f) {
                         f.norm_after_orthogonalisation = true;
                         f.clip = Clip::kAfterOrthogonalisation;
                       });
        whole(causes::kClipAfterOrthogonalisation,
              "the gradient's norm is used to clip the orthogonalised matrices",
              [](Formula& f) { f.clip = Clip::kAfterOrthogonalisation; });
      }
      whole(causes::kNormAfterOrthogonalisation,
            "the reported norm measures the orthogonalised matrices, not the gradient",
            [](Formula& f) { f.norm_after_orthogonalisation = true; });
    }
    for (const std::shared_ptr<const Layout>& layout : layouts_) {
      wrong_clipping(causes::kClipByLocalNorm, "each rank measures, and clips by, the norm of its own shards",
                     [=](Formula& f) {
                       f.clip = Clip::kPerShard;
                       f.layout = layout;
                     });
    }
    if (!clips) return;
    whole(causes::kClipSkipped, "the gradient is not clipped", [](Formula& f) { f.clip = Clip::kOff; });
    whole(causes::kClipInverted, "a gradient below the limit is raised to it",
          [](Formula& f) { f.clip = Clip::kInverted; });
    whole(causes::kClipByLocalNorm, "each tensor is clipped by its own norm",
          [](Formula& f) { f.clip = Clip::kPerTensor; });
    whole(causes::kNormAfterClipping, "the reported norm is that of the clipped gradient",
          [](Formula& f) { f.norm_after_clipping = true; });
  }

  void muon_mechanisms() {
    for (const bool raw : {true, false}) {
      each(causes::kMuonNotOrthogonalised,
           raw ? "momentum and Newton-Schulz never run: the matrix moves by its raw gradient"
               : "Newton-Schulz never runs: the matrix moves by its momentum",
           [=](int, ParameterFormula& p) {
             p.muon = Muon::kNotOrthogonalised;
             if (raw) p.rule.momentum = 0;
             return is_muon(p);
           });
    }
    for (const std::shared_ptr<const Layout>& layout : layouts_) {
      for (const double remainder : {1.0, static_cast<double>(header_.world_size), 0.0}) {
        each(causes::kMuonPartlyReduced,
             fmt::format(
                 "the matrix straddles shards, and each owner orthogonalises its reduced shard joined to {}",
                 remainder == 0 ? "zeros" : "its own unreduced gradient"),
             [=](int parameter, ParameterFormula& p) {
               p.muon = Muon::kPartlyReduced;
               p.remainder = remainder;
               return is_muon(p) && (*layout)[parameter].size() > 1;
             })
            .whole = [=](Formula& f) { f.layout = layout; };
      }
    }
    if (header_.micro_batches == 1) return;
    each(causes::kMuonPerMicroBatch,
         "momentum and Newton-Schulz run on each micro-batch, and the results are added",
         [](int, ParameterFormula& p) {
           p.muon = Muon::kPerMicroBatch;
           return is_muon(p);
         });
  }

  void muon_shape_factors() {
    using Factor = double (*)(const Shape&, double rows, double columns);
    const std::array<std::pair<const char*, Factor>, 6> factors = {{
        {"taken from the last two axes",
         [](const Shape& s, double, double) {
           return reference::shape_factor(ShapeFactor::kOriginal, s[s.size() - 2], s.back());
         }},
        {"missing", [](const Shape&, double, double) { return 1.0; }},
        {"sqrt(max(1, rows / columns))",
         [](const Shape&, double r, double c) { return std::sqrt(std::max(1.0, r / c)); }},
        {"that of the transposed matrix",
         [](const Shape&, double r, double c) { return std::sqrt(std::max(1.0, c / r)); }},
        {"sqrt(rows / columns)", [](const Shape&, double r, double c) { return std::sqrt(r / c); }},
        {"0.2 * sqrt(max(rows, columns))",
         [](const Shape&, double r, double c) { return 0.2 * std::sqrt(std::max(r, c)); }},
    }};
    for (const auto& entry : factors) {
      each(causes::kMuonShapeFactor, fmt::format("the shape factor is {}", entry.first),
           [&run = run_, factor = entry.second](int parameter, ParameterFormula& p) {
             if (!is_muon(p)) return false;
             const Shape& shape = run.parameters[parameter].shape;
             const reference::MatrixStack stack(shape);
             p.direction_scale.value =
                 factor(shape, static_cast<double>(stack.rows), static_cast<double>(stack.columns)) /
                 reference::shape_factor(p.rule.shape_factor, stack.rows, stack.columns);
             return p.direction_scale.value != 1;
           });
    }
  }

  void muon_settings() {
    for (int steps = 1; steps <= kMostNsSteps; ++steps) {
      // The first update cannot tell the two apart, so the usual setting is tried first.
      for (const bool nesterov : {true, false}) {
        each(causes::kMuonSettings,
             fmt::format("{} Newton-Schulz iterations run, {} Nesterov momentum", steps,
                         nesterov ? "with" : "without"),
             [=](int, ParameterFormula& p) {
               const bool differs = p.rule.ns_steps != steps || p.rule.nesterov != nesterov;
               p.rule.ns_steps = steps;
               p.rule.nesterov = nesterov;
               return is_muon(p) && differs;
             });
      }
    }
  }

  void other_groups() {
    // At a rate of 0 every optimizer leaves the weights alone, so one without state would explain any fault.
    const auto is_still = [](const Rate& rate) { return rate.now.value == 0; };
    if (std::all_of(step_.rates.begin(), step_.rates.end(), is_still)) return;
    for (size_t g = 0; g < header_.recipe.groups.size(); ++g) {
      ParameterGroup rule = header_.recipe.groups[g];
      rule.parameters.clear();
      if (rule.optimizer == Optimizer::kMuon) continue;
      each(causes::kWrongOptimizer,
           fmt::format("it is trained by {} with the settings of group {}",
                       kOptimizerNames[static_cast<int>(rule.optimizer)], g),
           [=](int, ParameterFormula& p) {
             const bool differs = p.rate_group != static_cast<int>(g);
             p.ignores_recorded_state =
                 reference::is_adam(p.rule.optimizer) != reference::is_adam(rule.optimizer);
             p.rule = rule;
             p.rate_group = static_cast<int>(g);
             p.decoupled_decay = reference::decouples_decay(rule.optimizer);
             return differs;
           });
    }
    each(causes::kWrongOptimizer, "it moves by its raw gradient, as under plain SGD",
         [](int, ParameterFormula& p) {
           p.rule.optimizer = Optimizer::kSgd;
           p.rule.momentum = 0;
           return true;
         });
  }

  void rules() {
    for (const bool decoupled : {true, false}) {
      each(causes::kWrongDecay,
           decoupled ? "decay shrinks the weight, as in AdamW, and is not added to the gradient"
                     : "decay is added to the gradient, and does not shrink the weight",
           [=](int, ParameterFormula& p) {
             return std::exchange(p.decoupled_decay, decoupled) != decoupled && p.rule.weight_decay != 0;
           });
    }
    std::set<double> decays = {0, 0.01, 0.1};
    for (const ParameterGroup& group : header_.recipe.groups) decays.insert(group.weight_decay);
    for (const double decay : decays) {
      each(causes::kWrongDecay, fmt::format("the weight decay is {}", decay),
           [=](int, ParameterFormula& p) { return std::exchange(p.rule.weight_decay, decay) != decay; });
    }
    each(causes::kWrongUnusedRule,
         "a parameter without a gradient is treated against the recipe's rule for `unused`",
         [](int, ParameterFormula& p) {
           p.unused = p.unused == Recipe::Unused::kZero ? Recipe::Unused::kSkip : Recipe::Unused::kZero;
           return true;
         });
    each(causes::kWrongNesterov, "SGD's Nesterov setting is the opposite of the recipe's",
         [](int, ParameterFormula& p) {
           p.rule.nesterov = !p.rule.nesterov;
           return p.rule.optimizer == Optimizer::kSgd;
         });
    each(causes::kUpdateMissing, "the weight does not move", [](int, ParameterFormula& p) {
      p.rate_scale.value = 0;
      return true;
    });
    each(causes::kStateLost, "the optimizer's state is zero again before the update",
         [](int, ParameterFormula& p) { return p.forgets_state = true; });
  }

  void counters() {
    each(causes::kWrongBiasCorrection, "Adam's bias correction is the opposite of the recipe's",
         [](int, ParameterFormula& p) {
           p.rule.bias_correction = !p.rule.bias_correction;
           return reference::is_adam(p.rule.optimizer);
         });
    std::set<int64_t> offsets = {
        -3, -2, -1, 1, 2, 3, -header_.start_step, (header_.micro_batches - 1) * (step_.index + 1)};
    offsets.erase(0);
    std::vector<int64_t> nearest_first(offsets.begin(), offsets.end());
    std::stable_sort(nearest_first.begin(), nearest_first.end(),
                     [](int64_t a, int64_t b) { return std::abs(a) < std::abs(b); });
    for (const int64_t offset : nearest_first) {
      each(causes::kCounterOffset,
           fmt::format("Adam's step counter is {} {}", std::abs(offset), offset > 0 ? "ahead" : "behind"),
           [=](int, ParameterFormula& p) {
             p.counter_offset = offset;
             return reference::is_adam(p.rule.optimizer);
           });
    }
    for (const int offset : {1, -1}) {
      each(causes::kScheduleOffset,
           fmt::format("the rate is that of the {} step", offset > 0 ? "next" : "previous"),
           [=](int, ParameterFormula& p) {
             p.schedule_offset = offset;
             return true;
           });
    }
  }

  void zenflow() {
    if (!step_.zenflow) return;
    using Fault = ParameterFormula::ZenFlowFault;
    const auto add = [&](Fault fault, std::string_view cause, const char* detail) {
      each(cause, detail, [=](int, ParameterFormula& p) {
        return std::exchange(p.zenflow, fault) == Fault::kNone && reference::is_adam(p.rule.optimizer);
      });
    };
    add(Fault::kSumNotMean, causes::kZenFlowMean,
        "the unselected columns take the window's sum, not its mean");
    add(Fault::kDividedByInterval, causes::kZenFlowMean,
        "a short window's sum is divided by update_interval");
    add(Fault::kStepDropped, causes::kZenFlowMean, "this step's gradient is missing from the window's sum");
    add(Fault::kHostExponentIsStep, causes::kCounterOffset,
        "the unselected columns' bias correction counts steps, not their updates");
    add(Fault::kExponentIsStep, causes::kCounterOffset,
        "the bias correction counts steps, not each column's updates");
    add(Fault::kSelectedUnclipped, causes::kClipSkipped, "the selected columns' gradient is not clipped");
  }

  std::vector<Hypothesis> entries;

 private:
  Hypothesis& each(std::string_view cause, std::string detail, Hypothesis::Each change) {
    return entries.emplace_back(cause, std::move(detail), std::move(change));
  }

  Hypothesis& gradient(std::string_view cause, std::string detail,
                       const std::function<void(GradientFormula&)>& change) {
    return each(cause, std::move(detail), [=](int, ParameterFormula& p) {
      change(p.gradient);
      return true;
    });
  }

  void whole(std::string_view cause, std::string detail, std::function<void(Formula&)> change) {
    each(cause, std::move(detail), nullptr).whole = std::move(change);
  }

  // The norm that a trainer reports need not be the one that it clips by.
  void wrong_clipping(std::string_view cause, const std::string& detail,
                      const std::function<void(Formula&)>& change) {
    whole(cause, detail, change);
    if (header_.recipe.clip <= 0) return;
    whole(cause, detail + "; the reported norm is right", [=](Formula& f) {
      change(f);
      f.reports_true_norm = true;
    });
  }

  void lost(std::string_view cause, const char* noun, int64_t count,
            std::vector<double> GradientFormula::*member) {
    for (const Subset& kept : subsets(count, run_.element_count <= kElementsForAllSubsets)) {
      for (const bool averaged : {false, true}) {
        std::vector<double> factors(count);
        for (const int64_t i : kept)
          factors[i] = averaged ? static_cast<double>(count) / static_cast<double>(kept.size()) : 1;
        gradient(cause,
                 fmt::format("of {} {}, the gradient {} only {}", count, noun,
                             averaged ? "averages" : "holds", fmt::join(kept, ", ")),
                 [=](GradientFormula& g) { g.*member = factors; });
      }
    }
  }

  const Run& run_;
  const RunHeader& header_;
  const Step& step_;
  std::vector<std::shared_ptr<const Layout>> layouts_;  // The stated one, or else the usual ones.
};

}  // namespace

std::vector<Hypothesis> hypotheses(const Evidence& evidence) {
  Table table(evidence);
  table.leftovers();
  table.clipping();
  table.zenflow();
  table.muon_shape_factors();
  table.muon_mechanisms();
  table.unreduced();
  table.rules();
  table.counters();
  table.other_groups();
  table.lost_parts();
  table.muon_settings();
  add_fitted_hypotheses(evidence, table.entries);
  return std::move(table.entries);
}

}  // namespace lockstep::oracles::update
