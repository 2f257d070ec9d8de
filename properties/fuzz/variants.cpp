#include "properties/fuzz/variants.h"

#include <fmt/format.h>

#include "common/random.h"

namespace lockstep::properties::fuzz {
namespace {

Variant changed(Case spec, const std::vector<std::string>& assignments) {
  for (const std::string& assignment : assignments) apply_override(spec.config, assignment);
  return {std::move(spec), fmt::format("{}", fmt::join(assignments, " "))};
}

std::string zenflow(std::string_view members) {
  return fmt::format("zero_optimization={{stage: 2, offload_optimizer: {{device: 'cpu'}}, zenflow: {{{}}}}}",
                     members);
}

}  // namespace

Variant with_other_plan(const Run& run, bool keep_ranks) {
  constexpr int64_t kMostRanks = 16;
  const RandomStream random(run.spec().seed, "other plan");
  uint64_t draws = 0;
  const auto below = [&](int64_t bound) { return random.below(draws++, bound); };
  const auto divisor = [&](int64_t of, int64_t most) {
    std::vector<int64_t> divisors;
    for (int64_t d = 1; d <= std::min(of, most); ++d) {
      if (of % d == 0) divisors.push_back(d);
    }
    return divisors[below(std::ssize(divisors))];
  };
  const Plan& plan = run.setup().plan;
  const int64_t batch = plan.global_batch_size();
  // Under a "sum" reduction the rank count is part of the maths.
  const bool summed = run.header().deepspeed["gradient_allreduce_op"] == "sum";
  // So is the whole split for experts, whose capacity and balance are those of a micro-batch.
  const bool experts = run.setup().model.has_experts();
  const int64_t data_ranks = keep_ranks || summed || experts ? plan.data_ranks() : divisor(batch, kMostRanks);
  const int64_t sequence_ranks = keep_ranks || experts ? plan.sequence_parallel_size : 1 + below(3);
  const int64_t ranks = data_ranks * sequence_ranks;
  const int64_t micro_batches = experts ? plan.micro_batches : divisor(batch / data_ranks, batch);
  const int64_t positions = divisor(ranks, ranks);
  std::vector<std::string> assignments = {
      fmt::format("gradient_accumulation_steps={}", micro_batches),
      fmt::format("train_micro_batch_size_per_gpu={}", batch / data_ranks / micro_batches),
      fmt::format("sequence_parallel_size={}", sequence_ranks),
      fmt::format("zero_optimization.stage={}", run.setup().recipe.zenflow ? 1 + (plan.stage + below(2)) % 3
                                                                           : (plan.stage + 1 + below(3)) % 4),
      fmt::format("lockstep.expert_parallel_size={}", positions),
      fmt::format("lockstep.weight_parallel_size={}", divisor(ranks / positions, ranks)),
      fmt::format("lockstep.fuse_expert_weights={}", below(2) == 1),
      fmt::format("lockstep.fpdt_chunk_size={}", below(3) * 2),
      fmt::format("lockstep.token_chunk_size={}", below(4) * 3)};
  for (const char* flag : {"overlap_comm", "reduce_scatter", "round_robin_gradients"})
    assignments.push_back(fmt::format("zero_optimization.{}={}", flag, below(2) == 1));
  for (const char* size : {"reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size",
                           "stage3_param_persistence_threshold"}) {
    assignments.push_back(fmt::format("zero_optimization.{}={}", size, int64_t{1} << below(11)));
  }
  Variant variant = changed(run.spec(), assignments);
  variant.spec.config.json.removeMember("train_batch_size");
  variant.spec.shape.ranks = static_cast<int>(ranks);
  variant.changes = fmt::format("{} ranks and {}", ranks, variant.changes);
  return variant;
}

Variant with_overlap_flipped(const Run& run) {
  return changed(run.spec(),
                 {fmt::format("zero_optimization.overlap_comm={}", !run.setup().plan.overlap_comm)});
}

Variant with_other_residency(const Run& run) {
  const Plan& plan = run.setup().plan;
  const int64_t flips = 1 + RandomStream(run.spec().seed, "residency").below(0, 31);
  const auto flipped = [&](bool now, int bit) { return now != ((flips >> bit & 1) != 0); };
  const auto device = [](bool host) { return host ? "cpu" : "none"; };
  return changed(
      run.spec(),
      {fmt::format("lockstep.fpdt_offload={}", flipped(plan.fpdt_offload, 0)),
       fmt::format("lockstep.recompute={}", flipped(plan.recompute, 1)),
       fmt::format("lockstep.recompute_offload={}", flipped(plan.recompute_offload, 2)),
       fmt::format("zero_optimization.offload_param.device={}", device(flipped(plan.offload_parameters, 3))),
       run.setup().recipe.zenflow
           ? fmt::format("zero_optimization.zenflow.offload={}", flipped(plan.offload_selected, 4))
           : fmt::format("zero_optimization.offload_optimizer.device={}",
                         device(flipped(plan.offload_optimizer, 4)))});
}

Variant without_restart(const Run& run) {
  Variant variant{run.spec(), "no restart"};
  variant.spec.restart.reset();
  return variant;
}

std::span<const Breach> breaches() {
  // A new optimizer may have other groups, which a schedule's list of rates would no longer fit.
  static const std::string no_schedule = "scheduler=null";
  static const std::vector<Breach> table = {
      {"bad-value", {"zero_optimization.stage=4"}},
      {"bad-value", {"gradient_accumulation_steps=0"}},
      {"bad-value", {"optimizer.params.lr=-1"}},
      {"unknown-key", {"lockstep.chunks=2"}},
      {"batch-sizes", {"train_micro_batch_size_per_gpu=2", "train_batch_size=1"}},
      {"expert-layout", {"lockstep.expert_parallel_size=1021"}},
      {"sequence-layout", {"sequence_parallel_size=1021"}},
      {"fp16-with-bf16", {"fp16.enabled=true", "bf16.enabled=true"}},
      {"loss-scale-limits", {"bf16=null", "fp16={enabled: true, loss_scale_window: 0}"}},
      {"parameter-type", {"fp16=null", "bf16.enabled=true", "data_types.param_dtype=fp16"}},
      {"unknown-optimizer", {"optimizer.type=Moun"}},
      {"rate-list-length", {"scheduler={type: 'WarmupLR', params: {warmup_max_lr: [1, 1, 1]}}"}},
      {"frozen-matches-nothing", {"lockstep.frozen_parameters=['mlp']"}},
      {"unused-name-taken", {"lockstep.unused_parameters={'model.norm.weight': [4]}"}},
      {"nothing-to-train", {no_schedule, "lockstep.frozen_parameters=['*']"}},
      {"misspelt-key", {"gradient_clipping=null", "gradient_cliping=1"}},
      {"batch-too-large", {"train_batch_size=null", "gradient_accumulation_steps=65537"}},
      {"muon-quantized-gradients",
       {no_schedule, "optimizer={type: 'Muon'}", "zero_optimization.zero_quantized_gradients=true"}},
      {"quantized-gradients",
       {no_schedule, "optimizer={type: 'SGD'}", "zero_optimization.zero_quantized_gradients=true"}},
      {"quantized-weights", {"zero_optimization.zero_quantized_weights=true"}},
      {"zenflow-selection", {zenflow("select_interval: 4")}},
      {"zenflow-intervals", {zenflow("select_strategy: 'step', select_interval: 2, update_interval: 3")}},
      {"zenflow-without-offload", {zenflow(""), "zero_optimization.offload_optimizer=null"}},
      {"zenflow-stage", {zenflow(""), "zero_optimization.stage=0"}},
      {"zenflow-optimizer", {zenflow(""), no_schedule, "optimizer={type: 'SGD'}"}},
      {"zenflow-vote", {zenflow("topk_ratio: 1"), no_schedule, "optimizer={type: 'AdamW'}"}},
      {"unsupported-optimizer", {no_schedule, "optimizer.type=Lamb"}},
      {"unsupported-scheduler", {"scheduler.type=OneCycle"}},
      {"unsupported-parameter", {"optimizer.params.amsgrad=true"}},
      {"unknown-parameter", {"optimizer.params.cautious=true"}},
      {"max-grad-norm", {"optimizer.params.max_grad_norm=1"}},
      {"total-steps-missing", {"scheduler={type: 'WarmupDecayLR'}"}},
      {"model-parallelism", {"pipeline.stages=2"}},
      {"autocast", {"torch_autocast.enabled=true"}},
      {"unmanaged-accumulation",
       {"train_batch_size=null", "gradient_accumulation_steps=2", "managed_gradient_accumulation=false"}},
      {"unsupported-feature", {"progressive_layer_drop.enabled=true"}},
  };
  return table;
}

Variant with_breach(const Case& valid, const Breach& breach) {
  Variant variant = changed(valid, breach.assignments);
  variant.spec.shape.precision.reset();  // It would overrule the config's types, right or wrong.
  return variant;
}

}  // namespace lockstep::properties::fuzz
