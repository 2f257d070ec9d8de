// Judges a whole trace on disk.
#pragma once

#include "common/trace.h"
#include "oracles/verifier.h"

namespace lockstep::oracles {

// `header` says what the trainer was asked to do. It has the same ranks, steps and parameters as the
// reader's.
Report verify_trace(const TraceReader& reader, RunHeader header, const VerifierOptions& options);

}  // namespace lockstep::oracles
