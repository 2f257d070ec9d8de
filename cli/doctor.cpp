#include <fmt/core.h>
#include <omp.h>

#include <CLI/CLI.hpp>

#include "cli/launch.h"
#include "cli/spawn.h"
#include "common/json.h"
#include "common/version.h"
#include "engine/backends/cuda_backend.h"
#include "engine/kernels/cpu_kernels.h"

namespace lockstep::cli {
namespace {

// A back end counts as working only if it has just trained this.
Case trial_case(Backend backend, int ranks) {
  constexpr const char* kTrial = R"({
    "model": {"model_type": "llama", "vocab_size": 16, "hidden_size": 8, "intermediate_size": 8,
              "num_hidden_layers": 1, "num_attention_heads": 2},
    "config": {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}},
     "steps": 1, "seq_len": 4})";
  Case trial = parse_case(parse_json(kTrial, "the trial case"), "the trial case");
  trial.backend = backend;
  trial.shape.ranks = ranks;
  return trial;
}

void train_on_processes(Backend backend, int ranks) {
  const Outcome outcome = spawn_ranks(trial_case(backend, ranks), {"train"});
  if (outcome.json.isMember("error")) throw UnavailableError(outcome.json["error"].asString());
}

// Says what worked, or throws UnavailableError.
std::string try_out(Backend backend, Json::Value& json) {
  if (backend == Backend::kSim) {
    const properties::Run run(trial_case(backend, 2));
    run.execute(run.job(), run.simulator(1));
    return "trained a step on 2 simulated ranks";
  }
  if (backend == Backend::kCpu) {
    train_on_processes(backend, 2);
    return "trained a step on 2 processes of " + engine::mpi_library();
  }
  json["gpus"] = 0;
  const engine::CudaModule& cuda = engine::load_cuda();
  json["libraries"] = cuda.libraries();
  const std::vector<engine::Gpu> gpus = cuda.gpus();
  json["gpus"] = narrow<int>(gpus.size());
  const int ranks = gpus.size() > 1 ? 2 : 1;
  train_on_processes(backend, ranks);
  return fmt::format("trained a step on {} of {} GPUs ({}); {}", ranks, gpus.size(), gpus.front().name,
                     json["libraries"].asString());
}

Outcome doctor() {
  Outcome outcome;
  const std::string kernels =
      fmt::format("{}, {} threads, bf16 multiplied {}", engine::cpu::matmul_library(), omp_get_max_threads(),
                  engine::cpu::has_bf16_matmul() ? "natively" : "in fp32");
  outcome.text = fmt::format("lockstep {}: {}\n", version(), kernels);
  outcome.json["version"] = std::string(version());
  outcome.json["kernels"] = kernels;
  for (size_t index = 0; index < kBackendNames.size(); ++index) {
    Json::Value& json = outcome.json["backends"][std::string(kBackendNames[index])];
    try {
      const std::string detail = try_out(static_cast<Backend>(index), json);
      json["detail"] = detail;
      json["available"] = true;
    } catch (const UnavailableError& error) {
      json["detail"] = error.what();
      json["available"] = false;
    }
    outcome.text += fmt::format("  {:<5} {:<4} {}\n", kBackendNames[index],
                                json["available"].asBool() ? "yes" : "no", json["detail"].asString());
  }
  return outcome;
}

}  // namespace

Command add_doctor(CLI::App& app) {
  CLI::App* parser = app.add_subcommand("doctor", "Say which back ends run here, and why not");
  parser->footer("Example: lockstep doctor --json");
  return {parser, doctor};
}

}  // namespace lockstep::cli
