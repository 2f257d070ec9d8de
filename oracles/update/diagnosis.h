// Finds a known wrong formula under which a failed step is right.
#pragma once

#include <deque>
#include <optional>

#include "oracles/update/replay.h"

namespace lockstep::oracles::update {

// Each parameter that has departures in `formula` passes in `replayed`. Others may still fail.
struct Diagnosis {
  Formula formula;
  Replayed replayed;
};

class Diagnostician {
 public:
  explicit Diagnostician(const Formula& intended) : intended_(intended) {}

  // Tells of a step that passed from `memory`. A fault can hide in state that is not recorded, for instance
  // under a rate of 0, so the first steps of such a run are kept to be replayed too.
  void passed(const Step& step, const Memory& memory, const Replayed& replayed);

  // `failed` is the step under the intended formula. Empty if nothing fits.
  std::optional<Diagnosis> diagnose(const Replayer& replayer, const Memory& memory, const Replayed& failed);

  // Drops what it knows of earlier steps, which were laid out otherwise.
  void forget() {
    last_.reset();
    first_steps_.clear();
    keeps_steps_ = false;
  }

 private:
  class Search;

  const Formula& intended_;
  std::optional<Formula> last_;  // Of the last step that was explained.
  Memory first_memory_;
  std::deque<Step> first_steps_;
  bool keeps_steps_ = true;
  int fruitless_searches_ = 0;
};

}  // namespace lockstep::oracles::update
