#include "oracles/diff/departures.h"

#include <fmt/core.h>

#include "oracles/causes.h"
#include "oracles/model_oracle.h"
#include "oracles/update/factors.h"
#include "oracles/update/gauge.h"

namespace lockstep::oracles::diff {
namespace {

using namespace causes;

// What these do to the result depends on how the work is split.
constexpr std::array kOfTheSplit = {kMicroBatchesLost,   kMicroBatchesUnweighted, kRanksLost,
                                    kGradientNotReduced, kClipByLocalNorm,        kMuonPartlyReduced,
                                    kMuonPerMicroBatch};
constexpr std::array kOfTheReportedNorm = {kNormAfterOrthogonalisation, kNormAfterClipping, kNormMisreported};
constexpr std::array kOfAResume = {kStateLost, kCounterOffset, kScheduleOffset};

bool among(std::span<const std::string_view> names, std::string_view name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool is_gradient(std::string_view quantity) {
  return quantity == "gradient" || quantity == "reduced_gradient";
}

bool is_models(std::string_view quantity) {
  constexpr std::array<std::string_view, 5> kOutputs = {"loss", "loss_weight", quantities::kChoices,
                                                        quantities::kDrops, quantities::kLastLogits};
  return is_gradient(quantity) || among(kOutputs, quantity);
}

bool same_split(const Sides& sides) {
  const RunHeader& a = sides[0].header();
  const RunHeader& b = sides[1].header();
  return a.world_size == b.world_size && a.micro_batches == b.micro_batches &&
         update::stated_sharding(a) == update::stated_sharding(b);
}

// What the other trace calls a parameter. Empty for a quantity of the whole step, and absent if it has none.
std::optional<std::string> twin_of(const Pairing& pairing, int side, const std::string& parameter) {
  if (parameter.empty()) return parameter;
  for (const Pair& pair : pairing.pairs) {
    if (pair.places[side].stored.name == parameter) return pair.places[1 - side].stored.name;
  }
  return std::nullopt;
}

enum class Standing { kShared, kDoubtful, kOwn };

Standing standing_of(const Finding& finding, const std::string& twin, const Audit& other, const Sides& sides,
                     bool same_state) {
  const Finding* alike = nullptr;
  for (const Finding& candidate : other.findings) {
    if (candidate.parameter != twin || is_of_model(candidate) != is_of_model(finding)) continue;
    if (!finding.cause.empty() && candidate.cause == finding.cause) {
      if (among(kOfTheSplit, finding.cause) && !same_split(sides)) return Standing::kOwn;
      if (candidate.explanation == finding.explanation) return Standing::kShared;
    }
    if (alike == nullptr || candidate.quantity == finding.quantity) alike = &candidate;
  }
  if (alike == nullptr) {
    if (other.would_show(finding, twin)) return Standing::kOwn;
    return !finding.cause.empty() && other.causes.contains(finding.cause) ? Standing::kShared
                                                                          : Standing::kDoubtful;
  }
  // One fault can get two names from two kinds of record. But errors of two sizes are not one error, unless
  // the states that they grew from differ.
  const bool named = !finding.cause.empty() && !alike->cause.empty();
  const double slack =
      alike->bound + finding.bound + update::kLoosestFit * std::min(alike->error, finding.error);
  const bool apart = alike->quantity == finding.quantity && std::abs(alike->error - finding.error) > slack;
  return apart && (same_state || named) ? Standing::kOwn : Standing::kDoubtful;
}

std::string account_of(const Finding& finding) {
  if (!finding.explanation.empty()) return finding.explanation;
  return fmt::format("its {} is wrong, and no known wrong formula fits", finding.quantity);
}

void add_difference(const Side& side, Finding finding, bool other_is_right, Result& result) {
  const bool of_gradient =
      is_of_model(finding) || finding.quantity == update::kReduction || is_of_gradient(finding.cause);
  const auto known =
      std::find_if(result.differences.begin(), result.differences.end(), [&](const Difference& d) {
        return d.run == side.label && (d.finding.cause == finding.cause || finding.cause.empty());
      });
  if (known != result.differences.end()) return;
  finding.step = result.step;
  finding.explanation =
      fmt::format("{} departs from the recipe{}: {}", side.label,
                  other_is_right ? ", and the other run does not" : " in its own way", account_of(finding));
  result.differences.push_back(
      {of_gradient ? Stage::kGradient : Stage::kUpdate, std::move(finding),
       fmt::format("Fix {}'s trainer. `lockstep check {}` lists all that it gets wrong.", side.label,
                   side.path),
       side.label});
}

// Those with a cause come first, as they say more.
std::vector<Finding> in_order(std::vector<Finding> findings) {
  std::stable_partition(findings.begin(), findings.end(), [](const Finding& f) { return !f.cause.empty(); });
  return findings;
}

}  // namespace

bool is_of_model(const Finding& finding) { return is_models(finding.quantity); }

Audit::Audit(const Side& side, VerifierOptions options)
    : side_(side), verifier_(side.header(), [&] {
        options.on_finding = [this](const Finding& finding) {
          findings.push_back(finding);
          causes.insert(finding.cause);
        };
        options.on_measure = [this](const Measure& measure) {
          recomputed_gradients |= is_gradient(measure.quantity);
          double& hidden = hidden_errors_[std::string(measure.parameter)][std::string(measure.quantity)];
          hidden = std::max({hidden, measure.error, measure.detectable});
        };
        return std::move(options);
      }()) {}

void Audit::advance_to(int64_t step) {
  for (; next_ <= step; ++next_) {
    findings.clear();
    hidden_errors_.clear();
    recomputed_gradients = false;
    verifier_.check({next_, *side_.reader.open_step(next_), *side_.reader.open_step(next_ + 1)});
  }
}

bool Audit::would_show(const Finding& finding, const std::string& parameter) const {
  if (finding.bound == 0 && finding.quantity != keys::kGradNorm)
    return true;  // No rounding hides unequal bits.
  const auto measured = hidden_errors_.find(parameter);
  if (measured == hidden_errors_.end()) return false;
  return std::any_of(measured->second.begin(), measured->second.end(), [&](const auto& entry) {
    const auto& [quantity, hidden] = entry;
    // A fault shows in its own link and in later ones. The model's links stand apart.
    const bool follows = is_of_model(finding)
                             ? is_models(quantity)
                             : quantity == finding.quantity || quantity == update::kUpdate ||
                                   (finding.quantity == update::kReduction && quantity != "gradient");
    return follows && !(finding.error <= 2 * hidden);
  });
}

void compare_departures(const Sides& sides, const Pairing& pairing, const Audits& audits, StepFacts facts,
                        Result& result) {
  for (const int side : {0, 1}) {
    const Audit& other = audits[1 - side];
    for (const Finding& finding : in_order(audits[side].findings)) {
      const std::string& label = sides[side].label;
      const std::optional<std::string> twin = twin_of(pairing, side, finding.parameter);
      if (among(kOfTheReportedNorm, finding.cause) || finding.quantity == keys::kLossScale) {
        result.notes.insert(
            fmt::format("{} reports a wrong {}, which by itself changes no weight", label, finding.quantity));
        continue;
      }
      if (is_of_model(finding) && !facts.heed_model) {
        result.notes.insert(
            fmt::format("{}'s losses or gradients are not its model's; see `lockstep check`", label));
        continue;
      }
      Standing standing =
          twin ? standing_of(finding, *twin, other, sides, facts.same_state) : Standing::kDoubtful;
      if (is_of_model(finding) && !other.recomputed_gradients) standing = Standing::kOwn;
      if (standing == Standing::kOwn) {
        add_difference(sides[side], finding, other.findings.empty(), result);
      } else if (standing == Standing::kShared) {
        result.notes.insert(fmt::format("both runs depart from the recipe alike, by {}; see `lockstep check`",
                                        finding.cause));
      } else {
        result.doubt(
            is_of_model(finding) ? Stage::kGradient : Stage::kUpdate,
            fmt::format(
                "{} departs from the recipe ({}; {}), and the other trace does not show whether it does the "
                "same; run `lockstep check` on each",
                label, headline(finding), account_of(finding)));
      }
    }
  }
}

void compare_departures_across_resume(const Sides& sides, int resumed, Audits& audits, Result& result) {
  Audit& saved = audits[1 - resumed];
  if (sides[resumed].header().steps == 0) return;
  audits[resumed].advance_to(0);
  for (const Finding& finding : in_order(audits[resumed].findings)) {
    saved.advance_to(sides[1 - resumed].first - 1);
    if (saved.causes.contains(finding.cause)) {
      result.notes.insert("both runs depart from the recipe; see `lockstep check`");
    } else if (among(kOfAResume, finding.cause)) {
      add_difference(sides[resumed], finding, true, result);
    } else {
      result.doubt(Stage::kUpdate,
                   fmt::format("{}'s first step departs from the recipe ({}; {}); run `lockstep check` on it",
                               sides[resumed].label, headline(finding), account_of(finding)));
    }
  }
}

}  // namespace lockstep::oracles::diff
