#include "oracles/trace_check.h"

namespace lockstep::oracles {

Report verify_trace(const TraceReader& reader, RunHeader header, const VerifierOptions& options) {
  Verifier verifier(std::move(header), options);
  std::unique_ptr<Snapshot> before = reader.open_step(0);
  for (int64_t step = 0; step < reader.header().steps; ++step) {
    std::unique_ptr<Snapshot> after = reader.open_step(step + 1);
    verifier.check({step, *before, *after});
    before = std::move(after);
  }
  return verifier.finish();
}

}  // namespace lockstep::oracles
