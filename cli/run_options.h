// The options that say what to run, shared by verify, train and describe.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "common/case.h"

namespace lockstep::cli {

struct RunOptions {
  // What is taken where neither an option nor the case says.
  int64_t default_steps = 1;
  Backend default_backend = Backend::kSim;

  std::optional<Case> given_case;  // By the command itself, in place of a file.
  std::string case_file;
  std::string model;
  std::string config;
  std::vector<std::string> overrides;
  std::optional<int> ranks;
  std::string precision;
  std::optional<int64_t> sample_length;

  std::string backend;
  std::optional<int64_t> steps;
  std::string data;
  std::optional<int64_t> seed;
  std::optional<int> threads;
  bool share_gpu = false;
  bool forward_only = false;
  std::optional<int64_t> samples;

  std::string checkpoint;
  // Optional. One process of the job calls it first of all, and a result that is not empty replaces
  // `checkpoint`.
  std::function<std::string()> find_checkpoint;
  bool stops_on_request = false;  // Rather than die of SIGTERM.
};

// The options that decide shapes and memory.
void add_shape_options(CLI::App& parser, RunOptions& options);
void add_share_gpu_option(CLI::App& parser, RunOptions& options);
// Those, and all the others.
void add_run_options(CLI::App& parser, RunOptions& options);
// --resume-from.
void add_checkpoint_option(CLI::App& parser, RunOptions& options);
// --samples, for a forward-only run.
void add_samples_option(CLI::App& parser, RunOptions& options);

// Reads the files that the options name. An option overrides the case file.
Case make_case(const RunOptions& options);

DType parse_precision(const std::string& name);

}  // namespace lockstep::cli
