// Takes a run to its back end, starting ranks or joining them, and sees that its outcome is reported once.
#pragma once

#include <functional>

#include "cli/run_options.h"
#include "properties/run.h"

namespace lockstep::cli {

struct Site {
  const properties::Run& run;
  bool root;    // Whether this process runs rank 0.
  int threads;  // All of this machine's, for what rank 0 does while the others wait.
  std::function<bool()> stop_requested;
};

// A command in two parts. Preparing may refuse, and is over on all ranks before any starts to train.
using Work = std::function<Outcome(const properties::Runner&)>;
using Prepare = std::function<Work(const Site&)>;

// `records` says whether rank 0 will also hold a record of each step, for the check that memory suffices.
Outcome launch(const RunOptions& options, bool records, const Prepare& prepare);

// The message for a run that ended because even the smallest loss scale overflowed.
std::string loss_scale_error(const engine::JobResult& result);

}  // namespace lockstep::cli
