// What the commands that judge share.
#pragma once

#include "cli/command.h"
#include "oracles/verifier.h"

namespace lockstep::cli {

// --allow and --require.
void add_judging_options(CLI::App& parser, oracles::VerifierOptions& options);
void add_threads_option(CLI::App& parser, oracles::VerifierOptions& options);

// Whether the command was given --html.
bool wants_page(const CLI::App& parser);

// Judging takes and frees matrices of megabytes for each layer and tensor. This lets the process keep such
// memory, which would otherwise be handed back and faulted in again every time.
void keep_freed_memory();

Exit exit_of(oracles::Verdict verdict);
Outcome outcome_of(const oracles::Report& report);

}  // namespace lockstep::cli
