// What must hold of every valid case.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "oracles/report.h"
#include "properties/run.h"

namespace lockstep::properties::fuzz {

enum class Property {
  kReference,  // The engine's steps equal the reference's, with no race or hang.
  kAccepted,   // The config is not refused.
  kPlans,      // Another Plan for the same maths agrees within the bound.
  kOverlap,    // overlap_comm changes no bit.
  kMemory,     // Nor do offload and recomputation.
  kReplay,     // The saved case gives the same bits.
  kGuards,     // Made invalid, the config is refused on every rank by the guard that it breaks.
  kFaults,     // A defect injected on one rank ends the run as what it is.
  kNames,      // Checkpoints' names parse back, and give a resume the live ranking.
  kResume,     // A restart that keeps the layout changes no bit.
};
inline constexpr std::array<std::string_view, 10> kPropertyNames = {
    "reference", "accepted", "plans", "overlap", "memory", "replay", "guards", "faults", "names", "resume"};

inline std::string_view name_of(Property property) {
  return kPropertyNames.at(static_cast<size_t>(property));
}
using lockstep::name_of;

// Where cases run. In a job of real processes all of them make the same calls, and rank 0 has the results.
struct Bench {
  Backend backend = Backend::kSim;
  Runner job;  // Runs a rank of the job. Empty on `sim`, where each case has ranks of its own.
  const Bug* bug = nullptr;

  // What rank 0 passed.
  int64_t from_root(int64_t value) const;
};

struct Judgement {
  oracles::Verdict verdict = oracles::Verdict::kPass;
  Property property = Property::kReference;  // The one that failed.
  std::string kind;       // Of the failure, or why the case is unchecked; the same for like cases.
  std::string detail;     // The same, for this case.
  bool internal = false;  // The failure was an exception that no command should end with.
  bool refused = false;   // An outside subject declined the case, which leaves it unchecked.
  // Of an outside subject: every kind of failure that the case showed, with its detail.
  std::map<std::string, std::string> symptoms;

  DType precision = DType::kF32;
  int ranks = 0;
  int64_t parameters = 0;

  // Of a case that ran to its end.
  std::vector<bool> reached;  // By edge.
  int64_t tokens = 0;         // In all steps.
  double detectable_error = 0;
  double worst_ratio = 0;

  bool failed() const { return verdict == oracles::Verdict::kFail; }
};

// A message, made the same for like cases.
std::string without_figures(const std::string& text);
std::string describe(const oracles::Finding& finding);

// Checks kAccepted and kReference, and then `others`, up to the first failure. A case with a restart has
// kResume in place of `others`. In a job of real processes, what a rank throws while it trains is passed on,
// since the job cannot go on.
Judgement judge(const Case& spec, std::span<const Property> others, const Bench& bench);

}  // namespace lockstep::properties::fuzz
