#include "properties/run.h"

#include <fmt/core.h>

#include "common/version.h"
#include "engine/backends/sim_backend.h"
#include "properties/fit.h"
#include "properties/resumption.h"

namespace lockstep::properties {

namespace {

void require_possible(const Case& spec, int64_t first_step) {
  const auto refuse = [&](std::string_view problem) {
    throw InputError(fmt::format("{}: {}", spec.config.origin, problem));
  };
  if (spec.forward_only && (spec.restart || !spec.checkpoint.empty()))
    refuse("a forward-only run has no checkpoints; give it the model that `lockstep ckpt export` writes");
  if (!spec.restart) return;
  if (spec.restart->step <= first_step || spec.restart->step >= spec.shape.steps)
    refuse(fmt::format("restart.step is {}, but must lie between {} and the run's {} steps",
                       spec.restart->step, first_step, spec.shape.steps));
  if (spec.backend != Backend::kSim && spec.restart->ranks.value_or(spec.shape.ranks) != spec.shape.ranks)
    refuse(
        "restart.ranks changes the rank count, which one job of real processes cannot do; use --backend sim");
}

}  // namespace

double sum_over_ranks(const Runner& runner, const std::function<double(int)>& own) {
  const Tensor sum(DType::kF64, {});
  runner([&](engine::Device& device, engine::Communicator& communicator) {
    engine::Scheduler scheduler(device, communicator, /*overlap=*/false);
    const engine::Span word = scheduler.allocate("verdict", DType::kF64, 1);
    const Tensor value = Tensor::scalar(own(communicator.rank()));
    communicator.barrier();  // A collective has a deadline.
    scheduler.compute(engine::Upload{value, word});
    scheduler.communicate(engine::AllReduce{word});
    scheduler.compute(engine::Download{word, sum});
    scheduler.synchronize_all();
  });
  return sum.item();
}

std::unique_ptr<engine::Setup> make_setup(const ModelSpec& model, const ResolvedConfig& config,
                                          int64_t sample_length, std::optional<int64_t> evaluated_samples) {
  constexpr double kMostMicroBatchTokens = 1 << 24;
  constexpr double kMostRankTokens = 1 << 30;
  const Plan& plan = config.plan;
  const double tokens = static_cast<double>(plan.micro_batch_size) * static_cast<double>(sample_length);
  if (tokens > kMostMicroBatchTokens || tokens * static_cast<double>(plan.micro_batches) > kMostRankTokens) {
    throw InputError(fmt::format(
        "train_micro_batch_size_per_gpu {} and gradient_accumulation_steps {} at length {} pass the limit of "
        "{:.0f} tokens in a "
        "micro-batch, or of {:.0f} in a rank's share of an update; lower one of them, or --seq-len",
        plan.micro_batch_size, plan.micro_batches, sample_length, kMostMicroBatchTokens, kMostRankTokens));
  }
  if (plan.fpdt_chunk_size > 0 && engine::parts_for(sample_length, plan.fpdt_chunk_size) > kMostStretches) {
    throw InputError(fmt::format(
        "lockstep.fpdt_chunk_size {} cuts length {} into more than {} chunks; raise it to at least {}",
        plan.fpdt_chunk_size, sample_length, kMostStretches,
        engine::parts_for(sample_length, kMostStretches)));
  }
  return std::make_unique<engine::Setup>(model, config.recipe, plan, sample_length, evaluated_samples);
}

Run::Run(Case spec, const Bug* bug) : spec_(std::move(spec)), bug_(bug) {
  const ModelSpec model = parse_model_config(spec_.model.config, spec_.model.config_file.string());
  if (!spec_.checkpoint.empty()) checkpoint_ = std::make_unique<Checkpoint>(spec_.checkpoint);
  require_possible(spec_, checkpoint_ ? checkpoint_->manifest().counters.step : 0);
  config_ = checkpoint_ ? resolve_resumed_config(spec_, model, *checkpoint_)
                        : resolve_config(spec_.config, model, spec_.shape);
  const int64_t batch_size =
      checkpoint_ ? checkpoint_->manifest().batch_size : config_.plan.global_batch_size();
  int64_t used_samples = 0;
  if (__builtin_mul_overflow(spec_.shape.steps, batch_size, &used_samples)) {
    throw InputError(
        fmt::format("{}: train_batch_size times --steps is more samples than can be counted; lower one",
                    spec_.config.origin));
  }
  std::optional<int64_t> evaluated;
  if (spec_.forward_only) {
    evaluated = used_samples = spec_.samples.value_or(used_samples);
    // Without samples, one empty batch still goes through every layer and collective.
    spec_.shape.steps = std::max<int64_t>(1, engine::parts_for(used_samples, batch_size));
    if (spec_.shape.steps > kMaxSteps) {
      throw InputError(
          fmt::format("{} samples are more than {} batches; lower --samples, or raise train_batch_size",
                      used_samples, kMaxSteps));
    }
    config_.recipe.groups.clear();
    std::erase_if(config_.notes, [](const std::string& note) {
      return note.starts_with("optimizer") || note.starts_with("gradient_clipping");
    });
    config_.recipe.zenflow.reset();
    config_.recipe.types.master = config_.recipe.types.compute;
  }
  samples_ = open_samples({spec_.data, spec_.sample_length, spec_.seed, config_.masked_label_fraction},
                          model.vocab_size, used_samples);
  if (const auto available = samples_->sample_count(); available && *available < used_samples) {
    config_.notes.push_back(fmt::format("{} has {} samples and the run takes {}, so it starts over",
                                        spec_.data.string(), *available, used_samples));
  }
  if (std::optional<ZenFlow>& zenflow = config_.recipe.zenflow; zenflow && zenflow->select_epochs > 0) {
    const std::optional<int64_t> available = samples_->sample_count();
    // Generated samples never run out, and no run is longer than kMaxSteps.
    const int64_t epoch = available ? engine::parts_for(*available, batch_size) : 0;
    zenflow->select_interval = zenflow->select_epochs * std::min<int64_t>(epoch, kMaxSteps);
  }
  if (bug != nullptr && !spec_.forward_only && bug->plant->applies(config_.recipe, config_.plan))
    plant_ = bug->plant;
  if (plant_ != nullptr && plant_->misread != nullptr) {
    ResolvedConfig misread = config_;
    plant_->misread(misread.recipe);
    setup_ = make_setup(model, misread, samples_->length());
  } else {
    setup_ = make_setup(model, config_, samples_->length(), evaluated);
  }
  setup_->batch_size = batch_size;
  if (checkpoint_) {
    for (std::string& note : require_resumable(*this, *checkpoint_)) config_.notes.push_back(std::move(note));
    if (plant_ != nullptr && plant_->open_to_resume != nullptr)
      checkpoint_ = plant_->open_to_resume(spec_.checkpoint);
  }
  if (config_.plan.device_memory_limit > 0)
    require_fit(*setup_, config_.plan.device_memory_limit, spec_.config.origin,
                "lockstep.device_memory_limit");
  // A resumed run does not need its first weights to be there still.
  weights_ = spec_.model.weights_dir.empty() || checkpoint_
                 ? seeded_weights(model, spec_.seed)
                 : stored_weights(spec_.model.weights_dir, model, spec_.seed);
}

RunHeader Run::header() const {
  const Types& types = config_.recipe.types;
  RunHeader header;
  header.producer =
      fmt::format("lockstep {}, {}", version(), kBackendNames.at(static_cast<size_t>(spec_.backend)));
  header.world_size = config_.plan.ranks;
  header.steps = spec_.shape.steps - job().first_step();
  header.start_step = checkpoint_ ? checkpoint_->manifest().counters.applied_updates : 0;
  header.micro_batches = config_.plan.micro_batches;
  header.precision = std::min({types.compute, types.accumulate, types.reduce},
                              [](DType a, DType b) { return format_of(a).digits < format_of(b).digits; });
  header.forward_only = spec_.forward_only;
  header.types_stated = true;
  header.loss_scaling_stated = true;
  header.recipe = config_.recipe;
  header.deepspeed = config_.json;
  header.model_config = spec_.model.config;
  header.model = setup_->model;
  return header;
}

engine::JobResult Run::execute(const engine::Job& job, const Runner& runner) const {
  std::optional<engine::JobResult> result;
  const engine::RankMain rank_main = [&](engine::Device& device, engine::Communicator& communicator) {
    engine::JobResult own = engine::run_rank(job, device, communicator);
    if (!result || communicator.rank() == 0) result = std::move(own);
  };
  runner([&](engine::Device& device, engine::Communicator& communicator) {
    if (plant_ == nullptr || plant_->run == nullptr) return rank_main(device, communicator);
    plant_->run({*setup_, config_.recipe, device, communicator, &job}, rank_main);
  });
  return std::move(result.value());
}

std::unique_ptr<Checkpoint> Run::open_for_export(const std::filesystem::path& folder) const {
  return plant_ != nullptr && plant_->open_to_export != nullptr ? plant_->open_to_export(folder)
                                                                : std::make_unique<Checkpoint>(folder);
}

Runner Run::simulator(int threads) const {
  return [ranks = spec_.shape.ranks, seed = spec_.seed, threads](const engine::RankMain& rank_main) {
    engine::run_on_sim(ranks, seed, threads, rank_main);
  };
}

}  // namespace lockstep::properties
