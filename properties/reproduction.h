// Runs one case twice on `sim`: with a bug planted, and without.
#pragma once

#include <string>

#include "oracles/report.h"
#include "properties/bugs.h"

namespace lockstep::properties {

struct Attempt {
  oracles::Verdict verdict = oracles::Verdict::kUnchecked;
  std::string account;  // The oracles' report, or the race, hang or crash that ended the run.
  std::string cause;    // The first that the oracles named, if any.
  Json::Value figures;  // For a page: the `report` and what it draws, or the `timelines`.
};

struct Reproduction {
  Attempt planted;
  Attempt fixed;

  bool caught() const { return planted.verdict == oracles::Verdict::kFail; }
  bool fixed_passes() const { return fixed.verdict == oracles::Verdict::kPass; }
};

// Throws InputError if the case is not valid.
Reproduction reproduce(const Bug& bug, const Case& spec, bool draws = false);

}  // namespace lockstep::properties
