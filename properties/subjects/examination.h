// Has a subject train a case, and the oracles judge its trace against what the case asked for.
#pragma once

#include <filesystem>
#include <optional>

#include "oracles/verifier.h"
#include "properties/fuzz/properties.h"
#include "properties/subjects/subject.h"

namespace lockstep::properties::subjects {

struct Examination {
  fuzz::Judgement judgement;
  std::optional<oracles::Report> report;  // If there was a trace to judge.
};

// With a `trace_dir`, the trace is copied there. Throws InputError if the subject breaks the protocol.
Examination examine(Subject& subject, const Run& run, const oracles::VerifierOptions& options,
                    const std::filesystem::path& trace_dir = {});

}  // namespace lockstep::properties::subjects
