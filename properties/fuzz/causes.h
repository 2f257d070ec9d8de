// Sorts a subject's failures by cause, so that each is shrunk once and a frequent one hides no other.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "properties/fuzz/properties.h"
#include "properties/fuzz/space.h"

namespace lockstep::properties::fuzz {

// One symptom of one case.
struct Sighting {
  int64_t index = 0;
  Draw draw;
  Judgement judgement;  // Its kind and detail are that symptom's.
};

Judgement with_symptom(Judgement judgement, const std::string& symptom);

// A symptom, together with the features that its smallest case cannot do without.
struct Cause {
  enum class State { kShrunk, kIntermittent, kUnshrunk };

  State state = State::kShrunk;
  Sighting first;
  Sighting smallest;
  std::vector<size_t> trigger;  // Features.
  int64_t cases = 0;
};

struct Triage {
  std::function<Judgement(const Draw&)> judge;
  std::function<bool()> out_of_time;  // From then on, failures are grouped by their symptom alone.
  std::function<void(std::string_view)> progress;
  // Two bugs in one case blur each other's symptoms, and shrinking can part them.
  bool follows_new_symptoms = true;
};

// In the order of their first cases.
std::vector<Cause> group_by_cause(const Space& space, std::vector<Sighting> sightings, const Triage& triage);

// As --only takes it: "stage=2,accumulation=2".
std::string trigger_text(const Space& space, const Cause& cause);

}  // namespace lockstep::properties::fuzz
