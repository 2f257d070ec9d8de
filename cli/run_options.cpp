#include "cli/run_options.h"

#include <CLI/CLI.hpp>

#include "common/checkpoint/run_folder.h"
#include "common/error.h"
#include "common/field.h"
#include "common/json.h"
#include "common/samples.h"

namespace lockstep::cli {

void add_shape_options(CLI::App& parser, RunOptions& options) {
  parser
      .add_option("--model", options.model, "Hugging Face model folder, or a config.json for seeded weights")
      ->type_name("PATH");
  parser.add_option("--config", options.config, "DeepSpeed JSON file")->type_name("FILE");
  parser.add_option("--set", options.overrides, "Override a config key; repeatable")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  parser.add_option("--ranks", options.ranks, "Data-parallel ranks; 1 by default")
      ->check(CLI::Range(1, kMaxRanks));
  parser
      .add_option("--precision", options.precision,
                  "fp64, fp32, bf16 or fp16; by default, as the config says")
      ->type_name("TYPE");
  parser
      .add_option("--seq-len", options.sample_length,
                  "Tokens in a sample; by default a 2-D array's row, or 32")
      ->check(CLI::Range(1, 1 << 24));
}

void add_share_gpu_option(CLI::App& parser, RunOptions& options) {
  parser.add_flag("--share-gpu", options.share_gpu,
                  "Let ranks share a GPU; slow, and only for checking correctness");
}

void add_run_options(CLI::App& parser, RunOptions& options) {
  parser.add_option("CASE", options.case_file, "A saved case, in place of --model and --config");
  add_shape_options(parser, options);
  const std::string backend(kBackendNames.at(static_cast<size_t>(options.default_backend)));
  parser.add_option("--backend", options.backend, "sim, cpu or cuda; " + backend + " by default")
      ->type_name("NAME");
  add_share_gpu_option(parser, options);
  parser
      .add_option("--steps", options.steps,
                  "Updates to attempt; " + std::to_string(options.default_steps) + " by default")
      ->check(CLI::Range(int64_t{1}, kMaxSteps));
  parser
      .add_option("--data", options.data,
                  "Token file, llm.c's .bin or NumPy's .npy; random tokens by default")
      ->type_name("FILE");
  parser.add_option("--seed", options.seed, "Seeds random weights, tokens and schedules; 0 by default")
      ->check(CLI::NonNegativeNumber);
  parser
      .add_option("--threads", options.threads,
                  "Threads on this machine, over all ranks; all cores by default")
      ->check(CLI::Range(1, 1024));
}

void add_checkpoint_option(CLI::App& parser, RunOptions& options) {
  parser
      .add_option("--resume-from", options.checkpoint,
                  "Go on from this checkpoint; --steps counts those before it too")
      ->type_name("DIR");
}

void add_samples_option(CLI::App& parser, RunOptions& options) {
  parser
      .add_option("--samples", options.samples,
                  "Samples to run forward; by default all of --data, or --steps batches")
      ->check(CLI::Range(int64_t{0}, kMaxSamples))
      ->excludes("--steps");
}

Case make_case(const RunOptions& options) {
  Case run;
  if (options.given_case) {
    run = *options.given_case;
  } else if (!options.case_file.empty()) {
    run = parse_case(read_json_file(options.case_file), options.case_file);
  } else if (options.model.empty() || (options.config.empty() && !options.forward_only)) {
    throw InputError("give both --model and --config, or a case file; see --help");
  } else {
    run.shape.steps = options.default_steps;
    run.backend = options.default_backend;
    run.config = {"the default config", Json::objectValue};
  }
  if (!options.model.empty()) run.model = open_model(options.model);
  if (!options.config.empty()) run.config = read_config(options.config);
  for (const std::string& assignment : options.overrides) apply_override(run.config, assignment);
  if (!options.precision.empty()) run.shape.precision = parse_precision(options.precision);
  if (!options.backend.empty()) {
    const auto* found = std::find(kBackendNames.begin(), kBackendNames.end(), to_lower(options.backend));
    if (found == kBackendNames.end())
      throw InputError("--backend is " + options.backend + ", but must be sim, cpu or cuda");
    run.backend = static_cast<Backend>(found - kBackendNames.begin());
  }
  if (!options.data.empty()) run.data = options.data;
  if (!options.checkpoint.empty()) {
    // A folder's newest is not taken, since the ranks would each look, and a job may be saving there.
    run.checkpoint = checkpoint::newest_checkpoint(options.checkpoint);
    if (run.checkpoint != options.checkpoint)
      throw InputError("--resume-from takes one checkpoint, such as " + run.checkpoint.string());
  }
  run.shape.ranks = options.ranks.value_or(run.shape.ranks);
  run.shape.steps = options.steps.value_or(run.shape.steps);
  run.sample_length = options.sample_length.value_or(run.sample_length);
  run.seed = options.seed.value_or(run.seed);
  run.forward_only |= options.forward_only || options.samples;
  if (options.samples) run.samples = options.samples;
  if (run.forward_only && !run.samples && !options.steps && !options.data.empty()) {
    run.samples =
        open_samples({run.data, run.sample_length}, /*vocab_size=*/1, /*used_samples=*/0)->sample_count();
  }
  return run;
}

DType parse_precision(const std::string& name) {
  const std::optional<DType> type = parse_float_type(name);
  if (!type) throw InputError("--precision is " + name + ", but must be fp64, fp32, bf16 or fp16");
  return *type;
}

}  // namespace lockstep::cli
