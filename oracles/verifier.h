// Judges a run, one recorded step at a time.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/record.h"
#include "oracles/report.h"

namespace lockstep::oracles {

struct VerifierOptions {
  std::vector<std::string> allowed_causes;   // --allow
  std::vector<std::string> required_checks;  // --require
  int threads = 1;                           // The result does not depend on it.
  // Told often what is being worked on; never from two threads at once.
  std::function<void(std::string_view)> progress;
  // Spend some replays of a small model on learning what error in a gradient would really be seen.
  bool surveys = false;
  bool draws = false;  // Gather Report::figures, which takes a little longer.
  // Told of each comparison and each finding, in order and on the caller's thread.
  std::function<void(const Measure&)> on_measure;
  std::function<void(const Finding&)> on_finding;
};

class Verifier {
 public:
  // Throws InputError for an unknown cause or check in the options.
  Verifier(RunHeader header, VerifierOptions options);
  ~Verifier();

  // Steps come in order, from 0.
  void check(const StepRecord& record);

  // The steps to come are spread as this header says. Its recipe may differ in `gradient_factor` alone.
  void rearrange(const RunHeader& header);

  // rates[group][step] of the steps checked so far: what the recipe asked for.
  std::vector<std::vector<double>> rates() const;

  Report finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep::oracles
