// Two right runs drift apart, so their updates cannot be held against each other. Each is held against the
// reference instead, from its own state, and what is compared is how they depart from it.
#pragma once

#include <map>
#include <set>

#include "oracles/diff/pairing.h"
#include "oracles/diff/result.h"
#include "oracles/verifier.h"

namespace lockstep::oracles::diff {

// Runs the checks of `lockstep check` on one trace, as far as it is asked to.
class Audit {
 public:
  Audit(const Side& side, VerifierOptions options);
  Audit(const Audit&) = delete;
  Audit& operator=(const Audit&) = delete;

  // Judges the steps up to this one. The members below then describe it.
  void advance_to(int64_t step);
  bool has_begun() const { return next_ > 0; }
  Report finish() { return verifier_.finish(); }

  // Whether an error as large as this finding's would have shown in `parameter`.
  bool would_show(const Finding& finding, const std::string& parameter) const;

  std::vector<Finding> findings;
  bool recomputed_gradients = false;
  std::set<std::string> causes;  // Of all steps so far. The empty one stands for any unknown.

 private:
  const Side& side_;
  Verifier verifier_;
  int64_t next_ = 0;
  std::map<std::string, std::map<std::string, double>> hidden_errors_;  // By parameter and quantity.
};

using Audits = std::array<Audit, 2>;

// Whether the finding is of the model's forward or backward pass.
bool is_of_model(const Finding& finding);

struct StepFacts {
  bool same_state;  // The step began from equal weights.
  bool heed_model;  // Findings of the model count.
};

// Both audits are at result.step. A departure that the runs share is a note, and any other a difference or a
// doubt.
void compare_departures(const Sides& sides, const Pairing& pairing, const Audits& audits, StepFacts facts,
                        Result& result);

// For a run that starts where the other ends: a departure that only it shows.
void compare_departures_across_resume(const Sides& sides, int resumed, Audits& audits, Result& result);

}  // namespace lockstep::oracles::diff
