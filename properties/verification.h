// Trains a Run, and has the oracles judge each step as it is recorded.
#pragma once

#include <filesystem>
#include <optional>

#include "common/trace.h"
#include "oracles/verifier.h"
#include "properties/run.h"

namespace lockstep::properties {

class Verification {
 public:
  struct Result {
    oracles::Report report;  // Meaningful in rank 0's process.
    engine::JobResult job;   // With a restart, its steps are those of both legs.
  };

  // With a `trace_dir`, the steps are saved there too. Throws InputError for bad options.
  Verification(const Run& run, const oracles::VerifierOptions& options,
               const std::filesystem::path& trace_dir = {});

  // Call it once. `observer` sees each record after the oracles.
  using Observer = decltype(engine::Job::on_record);
  Result execute(const Runner& runner, const Observer& observer = {});

 private:
  // Adds to `result` and to `findings_`.
  void execute_with_restart(const Runner& runner, const Observer& judge, Result& result);

  const Run& run_;
  int threads_;
  std::vector<oracles::Finding> findings_;  // Of the restart itself.
  std::function<void(std::string_view)> progress_;
  oracles::Verifier verifier_;
  std::optional<TraceWriter> writer_;
};

}  // namespace lockstep::properties
