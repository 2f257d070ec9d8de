#include "oracles/diff/start.h"

#include <fmt/core.h>

#include "oracles/causes.h"
#include "oracles/diff/batches.h"
#include "oracles/diff/distance.h"
#include "reference/optimizer.h"

namespace lockstep::oracles::diff {
namespace {

using update::coarser;

// Tensors that differ in one way, and the worst of them.
struct Mismatches {
  void add(const Pair& pair, const std::string& key_prefix, const Distance& distance) {
    ++count;
    if (worst != nullptr && distance.relative() <= error) return;
    worst = &pair;
    prefix = key_prefix;
    error = distance.relative();
  }

  int64_t count = 0;
  const Pair* worst = nullptr;
  std::string prefix;
  double error = 0;
};

// The first step of one trace, laid on some step of the other.
class Meeting {
 public:
  Meeting(const Sides& sides, const Pairing& pairing, int resumed, int64_t saved_step)
      : sides_(sides),
        pairing_(pairing),
        resumed_(resumed),
        saved_(1 - resumed),
        saved_step_(saved_step),
        firsts_{sides[0].reader.open_step(0), sides[1].reader.open_step(0)},
        later_(sides[saved_].reader.open_step(saved_step)) {}

  bool has_same_weights() const {
    return std::all_of(pairing_.pairs.begin(), pairing_.pairs.end(), [&](const Pair& pair) {
      return !pair.trained() || compare(pair, find(pair, keys::weight("")), &Types::compute).unequal == 0;
    });
  }

  void report(bool draws, Result& result) const {
    Mismatches weights;
    for (const Pair& pair : pairing_.pairs) {
      const Distance distance = compare(pair, find(pair, keys::weight("")), &Types::compute);
      if (distance.unequal > 0) weights.add(pair, keys::weight(""), distance);
    }
    add(weights, "weights-differ", "the weights differ",
        continues()
            ? "Load the checkpoint of this very step, and make sure that no key was missing or skipped."
            : "Start both runs from one checkpoint. The same seed does not give the same weights on other "
              "ranks, devices or versions.",
        draws, result);
    if (weights.count > 0) return;
    if (continues()) report_masters(draws, result);
    report_state(draws, result);
  }

 private:
  bool continues() const { return saved_step_ > 0 || sides_[saved_].header().start_step > 0; }

  // Only step 0 is sure to hold a frozen weight.
  Operands find(const Pair& pair, const std::string& prefix) const {
    Snapshots snapshots = {firsts_[0].get(), firsts_[1].get()};
    if (pair.places[saved_].group != kFrozen) snapshots[saved_] = later_.get();
    return find_both(pair, snapshots, prefix);
  }

  // Values are equal, unless the runs hold them in different types. Then each may be a rounding of one
  // source.
  Distance compare(const Pair& pair, const Operands& operands, DType Types::*role) const {
    if (!both_present(operands)) return measure(pair, operands);
    const std::array stored = {operands[0][0].first.dtype(), operands[1][0].first.dtype()};
    const std::array asked = {sides_[0].header().recipe.types.*role, sides_[1].header().recipe.types.*role};
    if (stored[0] == stored[1] && asked[0] == asked[1]) return measure(pair, operands);
    return measure(pair, operands, std::array{coarser(stored[0], asked[0]), coarser(stored[1], asked[1])});
  }

  void add(const Mismatches& found, std::string_view cause, std::string_view what, std::string advice,
           bool draws, Result& result) const {
    if (found.count == 0) return;
    result.add(Stage::kStart, cause, fmt::format("{}, in {}", what, counted(found.count, "tensor")),
               std::move(advice), saved_step_ > 0 ? sides_[resumed_].label : "");
    Finding& finding = result.differences.back().finding;
    finding.parameter = found.worst->name;
    finding.quantity = found.prefix.substr(0, found.prefix.size() - 1);
    finding.error = found.error;
    if (draws && !result.figures.isMember("heat_map")) {
      result.figures["heat_map"] =
          draw(*found.worst, find(*found.worst, found.prefix),
               {0, finding.parameter, finding.quantity, finding.error, update::kInfinity});
    }
  }

  // Whether the resumed run's master holds no more than its weight does.
  bool is_its_weight(const Pair& pair, const Values& master) const {
    Pair own = pair;
    for (Stretch& stretch : own.stretches) stretch.indices.fill(stretch.indices[resumed_]);
    return measure(own, {master, find(pair, keys::weight(""))[resumed_]}).unequal == 0;
  }

  void report_masters(bool draws, Result& result) const {
    const std::string& label = sides_[resumed_].label;
    Mismatches lost, changed;
    for (const Pair& pair : pairing_.pairs) {
      const Operands masters = find(pair, keys::master(""));
      if (!pair.trained() || (masters[0].empty() && masters[1].empty())) continue;
      if (!both_present(masters)) {
        result.notes.insert(fmt::format("only {} records master weights, so they were not compared",
                                        sides_[masters[0].empty() ? 1 : 0].label));
      } else if (const Distance distance = compare(pair, masters, &Types::master); distance.unequal > 0) {
        (is_its_weight(pair, masters[resumed_]) ? lost : changed).add(pair, keys::master(""), distance);
      }
    }
    const char* advice = "Save the master weights with the optimizer's state, and load both.";
    add(lost, "masters-lost", label + " made its master weights anew from the rounded ones", advice, draws,
        result);
    add(changed, "masters-differ", "the weights are the same, but not their masters", advice, draws, result);
    const DType before = sides_[saved_].header().recipe.types.master;
    const DType after = sides_[resumed_].header().recipe.types.master;
    if (saved_step_ > 0 && size_bytes(after) == 2 && size_bytes(before) > 2) {
      result.add(Stage::kStart, "masters-lost",
                 fmt::format("{} updates weights in {}, where the saved run had {} masters", label,
                             name_of(after), name_of(before)),
                 "Resume with the same precision settings.", label);
    }
  }

  void report_state(bool draws, Result& result) const {
    Mismatches lost, changed;
    for (const Pair& pair : pairing_.pairs) {
      if (!pair.trained()) continue;
      for (const std::string& prefix : state_prefixes(sides_[saved_].header(), pair.places[saved_])) {
        const Operands state = find(pair, prefix);
        const Distance distance = compare(pair, state, &Types::state);
        // Only in step 0 does absent state mean zero.
        if (saved_step_ > 0 && state[saved_].empty() && !pair.stretches.empty()) {
          if (sides_[saved_].header().recipe.unused == Recipe::Unused::kSkip && state[resumed_].empty())
            continue;
          result.doubt(
              Stage::kStart,
              fmt::format(
                  "the weights are the same, but {} holds no optimizer state to compare with; record it",
                  sides_[saved_].label));
        } else if (distance.unequal > 0) {
          (distance.squares[resumed_] == 0 ? lost : changed).add(pair, prefix, distance);
        }
      }
    }
    add(lost, causes::kStateLost, sides_[resumed_].label + " starts with zero optimizer state",
        "Save the optimizer's state with the checkpoint, and load it after the optimizer is built and "
        "sharded.",
        draws, result);
    add(changed, "state-differs", "the weights are the same, but not the optimizer's state",
        "Load the optimizer's state of the same step as the weights. If the rank count changed, check how it "
        "was cut anew.",
        draws, result);
  }

  const Sides& sides_;
  const Pairing& pairing_;
  int resumed_;
  int saved_;
  int64_t saved_step_;
  std::array<std::unique_ptr<Snapshot>, 2> firsts_;
  std::unique_ptr<Snapshot> later_;
};

// The count of applied updates before each step of the trace, as far as `until`.
std::vector<int64_t> update_counts(const Side& side, int64_t until) {
  std::vector<int64_t> counts = {side.header().start_step};
  for (int64_t step = 0; step < side.header().steps && counts.back() <= until; ++step)
    counts.push_back(counts.back() + (OpenStep(side, step).step.skipped().value_or(false) ? 0 : 1));
  return counts;
}

// The step of `saved` with as many updates behind it as `resumed` starts with. Skipped steps share one count.
std::optional<int64_t> step_by_count(const Side& saved, const Side& resumed) {
  const int64_t count = resumed.header().start_step;
  const std::vector<int64_t> counts = update_counts(saved, count);
  const auto [begin, end] = std::equal_range(counts.begin(), counts.end(), count);
  if (begin == end) return std::nullopt;
  for (auto at = begin; end - begin > 1 && at != end; ++at) {
    if (same_samples(OpenStep(saved, at - counts.begin()).step, OpenStep(resumed, 0).step))
      return at - counts.begin();
  }
  return (begin == counts.begin() ? begin : end - 1) - counts.begin();
}

}  // namespace

std::vector<std::string> state_prefixes(const RunHeader& header, const Place& place) {
  const ParameterGroup& group = header.recipe.groups[place.group];
  if (reference::is_adam(group.optimizer))
    return {keys::state(keys::kExpAvg, ""), keys::state(keys::kExpAvgSq, "")};
  if (group.momentum == 0) return {};
  return {keys::state(keys::kMomentum, "")};
}

bool compare_starts(Sides& sides, const Pairing& pairing, bool draws, Result& result) {
  const auto meet = [&](int resumed, int64_t step) {
    sides[1 - resumed].first = step;
    if (step > 0) result.resumed = sides[resumed].label;
    Meeting(sides, pairing, resumed, step).report(draws, result);
    return true;
  };
  const int later = sides[1].header().start_step >= sides[0].header().start_step ? 1 : 0;
  const std::optional<int64_t> counted_step = step_by_count(sides[1 - later], sides[later]);
  if (counted_step && Meeting(sides, pairing, later, *counted_step).has_same_weights())
    return meet(later, *counted_step);
  for (const int resumed : {1, 0}) {
    const Side& saved = sides[1 - resumed];
    for (int64_t step = saved.header().steps; step >= 0; --step) {
      if (!Meeting(sides, pairing, resumed, step).has_same_weights()) continue;
      const int64_t due = update_counts(saved, std::numeric_limits<int64_t>::max()).at(step);
      const int64_t stated = sides[resumed].header().start_step;
      result.add(Stage::kStart, stated == 0 ? "step-counter-reset" : causes::kCounterOffset,
                 fmt::format("{} starts from {}'s weights after {}, but counts {}", sides[resumed].label,
                             saved.label, counted(due, "update"), stated),
                 "Restore the count of updates with the optimizer's state: Adam's bias correction and the "
                 "schedule depend on it.",
                 sides[resumed].label);
      return meet(resumed, step);
    }
  }
  return counted_step && meet(later, *counted_step);
}

}  // namespace lockstep::oracles::diff
