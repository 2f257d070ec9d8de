// ZenFlow's columns and boundaries. They are discrete, so each is held to be a choice that rounding allows,
// and is then followed.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "oracles/update/formula.h"
#include "oracles/update/step.h"
#include "reference/zenflow.h"

namespace lockstep::oracles::update {

// What the trainer chose in one step.
struct ZenFlowStep {
  bool takes(int parameter) const { return !selected[parameter].empty(); }

  int64_t t = 0;
  bool boundary = false;
  int64_t window = 0;  // The steps that have gone into the sum, this one included.
  bool needs_scores = false;
  reference::Published published = reference::Published::kMaster;
  // By parameter and column. Empty for a parameter that bypasses ZenFlow; none is selected in a skipped step.
  std::vector<std::vector<bool>> selected;
};

class ZenFlowChoices {
 public:
  explicit ZenFlowChoices(const Run& run);

  // Why the run's updates cannot be judged, from now on. Empty if they can, or if it has no ZenFlow.
  const std::string& gap() const { return gap_; }
  // Whether some column has been waiting for a boundary, and none has come.
  bool lacks_boundary() const { return deferred_ && !saw_boundary_; }

  // Null without ZenFlow, or with a gap. Throws InputError for a misshapen tensor.
  std::shared_ptr<const ZenFlowStep> read(const Step& step, bool applied);

  // Call it once for each applied step. `memory` is what the step's replay left.
  std::vector<Finding> judge(const Step& step, const Memory& memory);

 private:
  // The tallies since one possible reset, with every rounding in favour of a boundary, and against it.
  struct Ballot {
    std::vector<reference::Tally> eager;
    std::vector<reference::Tally> reluctant;
  };

  bool takes(int parameter) const;
  std::string missing_key(const Step& step) const;
  std::vector<bool> read_columns(const Step& step, const Parameter& parameter) const;
  std::optional<Finding> judge_columns(const Step& step, int parameter, const ParameterMemory& memory) const;
  std::string follow_boundary(bool recorded);
  void count_votes(const ZenFlowStep& now, const Memory& memory);

  const Run& run_;
  ZenFlow settings_;
  std::string gap_;
  int64_t t_;
  int64_t window_ = 0;
  std::shared_ptr<const ZenFlowStep> previous_;
  // Several only if a doubtful vote fell on a boundary that was due anyway.
  std::vector<Ballot> ballots_;
  bool deferred_ = false;
  bool saw_boundary_ = false;
};

}  // namespace lockstep::oracles::update
