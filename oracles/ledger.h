// Gathers what the checks of each step found, and draws the verdict.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "oracles/figures.h"
#include "oracles/report.h"
#include "oracles/update/formula.h"
#include "oracles/update/gauge.h"
#include "oracles/update/step.h"

namespace lockstep::oracles {

class Ledger {
 public:
  // Throws InputError for an unknown cause or check in the run's options.
  explicit Ledger(const update::Run& run);

  void begin_step(std::optional<double> loss, bool skipped);

  // Whether there are departures, and the user allows them all.
  bool allows(std::span<const update::Departure> departures) const;

  void count(const Measure& measure);
  void count(const update::Comparison& comparison);
  // The parameter's gradient was compared with the model's, under this relative bound. `widest` is as in
  // ModelComparison.
  void count_gradient_bound(std::string_view parameter, double bound, std::optional<double> widest);

  // A loss or logits were compared with the model's, under this relative bound.
  void count_forward_bound(double bound);

  // Names `departures` as the finding's cause. Returns false if the finding is allowed, and so not listed.
  bool add(Finding finding, std::span<const update::Departure> departures = {});

  void note(const std::string& text) { report_.notes.insert(text); }

  void mark(Check check) { made_[static_cast<size_t>(check)] = true; }
  // Says why a check was not made at some step, which then counts as not made at all.
  void miss(Check check, std::string why);

  // Something could be neither failed nor passed, so the run cannot pass.
  void doubt(std::string why) { doubt_ = std::move(why); }
  // A forward-only step held tokens, or may have.
  void expect_outputs() { outputs_expected_ = true; }

  Figures& figures() { return figures_; }

  Report finish() const;

 private:
  std::vector<std::optional<double>> detectable() const;
  void measure_sharpness(Report& report) const;
  std::string gap(Check check, const Report& report) const;

  const update::Run& run_;
  std::set<std::string, std::less<>> allowed_;
  std::vector<Check> required_;
  Report report_;
  Figures figures_;
  std::array<bool, kCheckNames.size()> made_ = {};
  std::set<std::string> failed_parameters_;
  std::map<std::string_view, int> indices_;
  // By parameter: the sharpest test of its update so far. Empty while it was never due to move.
  std::vector<std::optional<double>> detectable_;
  std::vector<std::optional<double>> deferred_detectable_;  // Likewise, of ZenFlow's unselected columns.
  std::vector<std::optional<double>> gradient_bounds_;      // Likewise, of its gradient.
  std::vector<std::optional<double>> surveyed_bounds_;      // Where there is one, it counts instead.
  double forward_bound_ = update::kInfinity;                // Likewise, of any loss or logits.
  bool outputs_expected_ = false;
  std::string doubt_;
};

}  // namespace lockstep::oracles
