#include "cli/launch.h"

#include <fmt/core.h>
#include <omp.h>
#include <unistd.h>

#include <thread>

#include "cli/spawn.h"
#include "cli/stop.h"
#include "engine/backends/cpu_backend.h"
#include "engine/backends/cuda_backend.h"
#include "properties/fit.h"

namespace lockstep::cli {
namespace {

// Refuses a run that certainly cannot fit this machine, before it has filled it. What is counted is a lower
// bound.
void require_memory(const properties::Run& run, int local_ranks, bool records) {
  const engine::Setup& setup = run.setup();
  const double available =
      static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  const bool on_gpus = run.spec().backend == Backend::kCuda;
  double parameters = 0;
  for (const engine::LogicalTensor& tensor : setup.table.tensors())
    parameters += static_cast<double>(tensor.count);
  const auto weight_bytes = static_cast<double>(size_bytes(setup.recipe.types.compute));
  double needed = records ? 2 * parameters * weight_bytes : 0;
  if (!on_gpus && parameters * weight_bytes * local_ranks / setup.plan.ranks >
                      available) {  // Too large even to plan quickly.
    needed += parameters * weight_bytes * local_ranks / setup.plan.ranks;
  } else {
    const engine::MemoryPlan plan = engine::planned_memory(setup, setup.plan.ranks - 1);
    needed += static_cast<double>((on_gpus ? 0 : plan.total(engine::kDeviceMemory)) +
                                  plan.total(engine::kHostMemory)) *
              local_ranks;
  }
  if (needed <= available) return;
  throw InputError(
      fmt::format("{} with {} needs at least {} for {} ranks, and this machine has {}; use a higher "
                  "zero_optimization.stage, a "
                  "smaller micro-batch or --seq-len, or a smaller model (`lockstep describe` shows where the "
                  "memory goes)",
                  run.spec().model.config_file.string(), run.spec().config.origin, format_bytes(needed),
                  local_ranks, format_bytes(available)));
}

void require_gpus(const properties::Run& run, int local_ranks, bool share_gpu) {
  const engine::CudaModule& cuda = engine::load_cuda();
  engine::require_gpus(cuda, local_ranks, share_gpu);
  const std::vector<engine::Gpu> gpus = cuda.gpus();
  const int sharers = (local_ranks - 1) / narrow<int>(gpus.size()) + 1;
  properties::require_fit(run.setup(), gpus.front().memory_bytes / sharers, run.spec().config.origin,
                          "what its GPU has for it");
}

void print_notes(const properties::Run& run) {
  for (const std::string& note : run.notes()) fmt::print(stderr, "note: {}\n", note);
}

// In a job that a launcher started, the job decides the rank count.
Case case_in_world(RunOptions options, const engine::MpiWorld& world) {
  if (world.size() == 1) return make_case(options);
  if (options.ranks.value_or(world.size()) != world.size()) {
    throw InputError(fmt::format("--ranks is {}, but the job has {} processes; drop --ranks", *options.ranks,
                                 world.size()));
  }
  options.ranks = world.size();
  if (options.backend.empty()) options.backend = "cpu";
  Case spec = make_case(options);
  if (spec.backend == Backend::kSim)
    throw InputError("--backend sim runs all ranks in one process; start it without mpirun or srun");
  return spec;
}

class Launch {
 public:
  Launch(RunOptions options, bool records) : options_(std::move(options)), records_(records) {}

  Outcome run(const Prepare& prepare) {
    if (options_.find_checkpoint && !spawner_) {
      std::string found;
      if (auto refusal = on_all_ranks([&] { found = world_.rank() == 0 ? options_.find_checkpoint() : ""; }))
        return *refusal;
      found = world_.from_root(found);
      if (!found.empty()) options_.checkpoint = found;
    }
    Work work;
    if (auto refusal = on_all_ranks([&] { work = get_ready(prepare); })) return *refusal;
    if (spawns()) return spawn_ranks(spec(), own_arguments(), options_.stops_on_request);

    Outcome outcome;
    try {
      outcome = work(runner());
      if (cuda_) cuda_->finish();
    } catch (const std::exception&) {
      outcome = outcome_of_current_exception();
      if (world_.size() > 1) return abort(std::move(outcome));
    }
    return finish(world_.rank() == 0 ? std::optional(outcome) : std::nullopt);
  }

 private:
  const Case& spec() const { return run_.value().spec(); }

  bool spawns() const { return spec().backend != Backend::kSim && spec().shape.ranks > world_.size(); }

  // Ends the job if `part` throws on any rank.
  std::optional<Outcome> on_all_ranks(const std::function<void()>& part) const {
    std::optional<Outcome> refusal;
    try {
      part();
    } catch (const std::exception&) {
      refusal = outcome_of_current_exception();
    }
    const std::optional<int> first = world_.first_rank_where(refusal.has_value());
    if (!first) return std::nullopt;
    return finish(world_.rank() == *first ? refusal : std::nullopt);
  }

  int machine_threads() const { return options_.threads.value_or(omp_get_max_threads()); }

  Work get_ready(const Prepare& prepare) {
    Case spec = spawner_ ? spawner_->read_case() : case_in_world(options_, world_);
    if (spec.backend != Backend::kSim && spec.shape.ranks > world_.size() && engine::launched_rank()) {
      throw InputError(fmt::format(
          "--ranks is {}, but the job has 1 process; start it without mpirun or srun", spec.shape.ranks));
    }
    const properties::Run& run = run_.emplace(std::move(spec));
    const bool root = world_.rank() == 0;
    if (!spawner_) {
      const int local_ranks = world_.size() > 1 ? world_.ranks_on_this_machine() : run.spec().shape.ranks;
      if (run.spec().backend == Backend::kCuda) require_gpus(run, local_ranks, options_.share_gpu);
      require_memory(run, local_ranks, records_ && root);
      if (root) print_notes(run);
    }
    return prepare({run, root && !spawns(), machine_threads(),
                    [this] { return stop_requested() || (spawner_ && spawner_->stop_requested()); }});
  }

  properties::Runner runner() {
    if (spec().backend == Backend::kSim) return run_.value().simulator(machine_threads());
    if (spec().backend == Backend::kCuda) {
      cuda_.emplace(engine::load_cuda(), world_, options_.share_gpu,
                    run_.value().setup().plan.timeout_seconds);
      return [this](const engine::RankMain& rank_main) { cuda_.value().run(rank_main); };
    }
    // A launcher that pins each rank to its own cores has already shared them out.
    const bool pinned = !spawner_ && !options_.threads &&
                        omp_get_num_procs() < static_cast<int>(std::thread::hardware_concurrency());
    const int threads =
        pinned ? machine_threads() : std::max(1, machine_threads() / world_.ranks_on_this_machine());
    return [this, threads](const engine::RankMain& rank_main) {
      const Plan& plan = run_.value().setup().plan;
      engine::run_on_cpu(world_, threads, plan.timeout_seconds, rank_main, plan.worker_thread_share);
    };
  }

  // All ranks end together, and one of them has the outcome.
  Outcome finish(const std::optional<Outcome>& outcome) const {
    if (outcome && spawner_) spawner_->hand_over(world_.rank(), *outcome);
    world_.finish();
    return outcome && !spawner_ ? *outcome : Outcome{.silent = true};
  }

  // This rank failed alone, and the others may be waiting for it.
  Outcome abort(Outcome outcome) const {
    const std::string error = outcome.json["error"].asString();
    if (!error.starts_with("rank ")) outcome.json["error"] = fmt::format("rank {}: {}", world_.rank(), error);
    if (spawner_) spawner_->hand_over(world_.rank(), outcome);
    outcome.silent = spawner_.has_value();
    outcome.after_report = [exit = outcome.exit] { engine::MpiWorld::abort(static_cast<int>(exit)); };
    return outcome;
  }

  RunOptions options_;
  bool records_;
  const std::optional<Spawner> spawner_ = Spawner::find();
  const engine::MpiWorld world_;
  std::optional<properties::Run> run_;
  std::optional<engine::CudaJob> cuda_;
};

}  // namespace

Outcome launch(const RunOptions& options, bool records, const Prepare& prepare) {
  if (options.stops_on_request) catch_stop_signals();
  return Launch(options, records).run(prepare);
}

std::string loss_scale_error(const engine::JobResult& result) {
  return fmt::format(
      "step {} overflowed at loss scale {}, which is fp16.min_loss_scale, so the run cannot go on; use bf16, "
      "or lower the learning rate",
      result.steps_done() - 1, result.steps.back().loss_scale);
}

}  // namespace lockstep::cli
