#include "common/config/settings.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "common/error.h"

namespace lockstep {
namespace {

using Unknown = Section::Unknown;

constexpr int64_t kMaxFactor = 1 << 20;  // Three of them multiply without overflow.

// Logging, profiling, tuning and I/O.
constexpr std::string_view kIdleTopKeys =
    "activation_checkpointing aio autotuning bfloat16 checkpoint comet comms_logger compile csv_monitor "
    "dataloader_drop_last "
    "datastates disable_allgather dump_state flops_profiler graph_harvesting hybrid_engine log_level "
    "memory_breakdown nebula seq_parallel_communication_data_type sparse_gradients steps_per_print "
    "tensorboard "
    "timers use_data_before_expert_parallelism vocabulary_size wall_clock_breakdown wandb "
    "zero_force_ds_cpu_optimizer";
constexpr std::string_view kIdleZeroKeys =
    "allgather_partitions allgather_sequential cpu_offload_use_pin_memory elastic_checkpoint "
    "compute_grad_norm enable_sanity_checks parameter_alignment retain_gpu_grad_partition_until_step "
    "ignore_unused_parameters leaf_module load_from_fp32_weights log_trace_cache_warnings "
    "memory_efficient_linear "
    "mics_hierarchical_params_gather mics_shard_size model_persistence_threshold "
    "module_granularity_threshold "
    "override_module_apply pipeline_loading_checkpoint save_muon_momentum_buffer_in_memory "
    "stage3_allgather_sequential stage3_gather_16bit_weights_on_model_save "
    "stage3_model_persistence_threshold "
    "stage3_module_granularity_threshold use_multi_rank_bucket_allreduce zeropp_loco_param";
constexpr std::string_view kIdleOffloadKeys =
    "buffer_count buffer_size cpuadam_cores_perc fast_init max_in_cpu nvme_path pin_memory pipeline_read "
    "pipeline_write super_offload";

// Whether any `enabled` in the section is on.
bool is_enabled(const Field& section) {
  if (!section.json().isObject()) return false;
  const std::vector<std::string> keys = section.keys();
  return std::any_of(keys.begin(), keys.end(), [&](const std::string& key) {
    return key == "enabled" ? section[key].json() != "auto" && section[key].flag_or(false)
                            : is_enabled(section[key]);
  });
}

bool above_one(const Field& size) {
  return size.json() != "auto" && size.json() != "best" && size.integer_or(1, -1) > 1;
}

void read_features(Section& top, const Surroundings& surroundings, Settings& settings) {
  const auto sort = [&](const char* key, bool on, std::vector<std::string>& list) {
    on ? void(list.emplace_back(key)) : top.idle(key);
  };
  const Field tensor = top.take("tensor_parallel");
  settings.pipeline = top.has("pipeline");
  const Field sequence = top.take("sequence_parallel_size");
  settings.sequence_parallel = above_one(sequence);
  const int sequence_ranks = settings.sequence_parallel ? narrow<int>(sequence.integer(1, kMaxRanks)) : 1;
  settings.plan.sequence_parallel_size = sequence_ranks;
  std::vector<std::string>& parallel = settings.model_parallelism;
  sort("pipeline", above_one(top.take("pipeline")["stages"]), parallel);
  sort("tensor_parallel",
       above_one(tensor["autotp_size"]) || above_one(tensor["tp_size"]) || above_one(tensor["tp"]["tp_size"]),
       parallel);
  sort("expert_parallel", is_enabled(top.take("expert_parallel")), parallel);
  const int64_t replicas = top.take("data_parallel_size").integer_or(0, 1, kMaxFactor);
  sort("data_parallel_size",
       replicas > 0 && surroundings.ranks && replicas * sequence_ranks != *surroundings.ranks, parallel);
  for (const char* key : {"amp", "torch_autocast"})
    sort(key, is_enabled(top.take(key)) && !surroundings.precision, settings.autocast);
  for (const char* key : {"compression_training", "curriculum_learning", "data_efficiency", "eigenvalue",
                          "elasticity", "progressive_layer_drop", "quantize_training"}) {
    sort(key, is_enabled(top.take(key)), settings.other_maths);
  }
  for (const char* key : {"sparse_attention", "weight_quantization"})
    sort(key, !top.take(key).json().empty(), settings.other_maths);
}

// total = micro × accumulation × ranks. An "auto" size follows from the others, like an absent one.
void read_batch(Section& top, const Surroundings& surroundings, Settings& settings) {
  constexpr std::array<const char*, 3> kKeys = {"train_batch_size", "train_micro_batch_size_per_gpu",
                                                "gradient_accumulation_steps"};
  const std::array<bool, 3> automatic = {top.is_auto(kKeys[0]), top.is_auto(kKeys[1]), top.is_auto(kKeys[2])};
  BatchSettings& batch = settings.batch;
  Plan& plan = settings.plan;
  batch.total = top.take(kKeys[0]).integer_or(0, 1, kMaxFactor * kMaxFactor * kMaxFactor);
  batch.micro = top.take(kKeys[1]).integer_or(0, 1, kMaxFactor);
  batch.accumulation = top.take(kKeys[2]).integer_or(0, 1, kMaxFactor);
  batch.managed = top.flag("managed_gradient_accumulation", true);
  plan.micro_batch_size = std::max<int64_t>(batch.micro, 1);
  plan.micro_batches = std::max<int64_t>(batch.accumulation, 1);

  // Under model parallelism the sizes count fewer replicas than there are ranks.
  const bool ranks_given = surroundings.ranks && settings.model_parallelism.empty();
  const bool all_given = batch.total > 0 && batch.micro > 0 && batch.accumulation > 0;
  const int64_t replicas = all_given ? batch.total / (batch.micro * batch.accumulation) : 1;
  const int64_t implied_ranks = std::clamp<int64_t>(replicas, 1, kMaxFactor) * plan.sequence_parallel_size;
  plan.ranks = ranks_given ? *surroundings.ranks : narrow<int>(std::min(implied_ranks, kMaxFactor));
  batch.unstated = batch.total == 0 && batch.micro == 0 && !automatic[0] && !automatic[1];
  batch.ranks_given = ranks_given;
  batch.ranks_known = ranks_given || all_given;
  batch.accumulation_open =
      batch.accumulation == 0 && (batch.total > 0 && batch.micro > 0 ? !ranks_given : automatic[2]);
  if (plan.ranks < 1 || plan.ranks > kMaxFactor || plan.ranks % plan.sequence_parallel_size != 0) return;

  if (batch.total > 0 && !all_given) {
    (batch.micro == 0 ? plan.micro_batch_size : plan.micro_batches) = batch.total / plan.global_batch_size();
  }
  batch.fits = batch.total == 0 || batch.total == plan.global_batch_size();
  const std::array<int64_t, 3> sizes = {plan.global_batch_size(), plan.micro_batch_size, plan.micro_batches};
  for (size_t i = 0; i < kKeys.size() && batch.fits; ++i) {
    top.set(kKeys[i], sizes[i]);
    if (automatic[i] || (i == 1 && batch.total == 0 && batch.micro == 0)) {
      settings.remarks.notes.push_back(
          fmt::format("{} is {}: taking {}", kKeys[i], automatic[i] ? "\"auto\"" : "not set", sizes[i]));
    }
  }
}

// Whether the section names a device. `old_key` is its deprecated switch.
bool read_offload(Section& zero, const char* key, const char* old_key, Settings& settings) {
  const bool old_on = zero.flag(old_key, false);
  if (zero.has(old_key) && zero.has(key))
    settings.zero.retired_keys.push_back(fmt::format("{} beside {}", old_key, key));
  zero.set(old_key, {});
  const bool stated = zero.has(key);
  Section offload = zero.child(key);
  if (old_on && !stated) offload.set("device", "cpu");
  constexpr std::array<std::string_view, 3> kDevices = {"none", "cpu", "nvme"};
  const size_t device = offload.choice("device", kDevices, 0);
  settings.zero.offload_ratio = std::min(settings.zero.offload_ratio, offload.number("ratio", 1, kFraction));
  offload.finish(Unknown::kExtra, kIdleOffloadKeys);
  if (kDevices.at(device) == "nvme") {
    settings.remarks.notes.push_back(
        fmt::format("zero_optimization.{}.device is nvme: taking the host's memory in its place", key));
  }
  return device > 0;
}

void read_offloads(Section& zero, Settings& settings) {
  Plan& plan = settings.plan;
  settings.zero.offload_optimizer = read_offload(zero, "offload_optimizer", "cpu_offload", settings);
  const bool parameters = read_offload(zero, "offload_param", "cpu_offload_param", settings);
  if (parameters && plan.stage < 3) zero.idle("offload_param");
  plan.offload_parameters = parameters && plan.stage == 3;
  plan.offload_optimizer = settings.zero.offload_optimizer || plan.offload_parameters;
  if (plan.offload_optimizer && !settings.zero.offload_optimizer)
    settings.remarks.notes.emplace_back(
        "zero_optimization.offload_param takes the optimizer to the host too");
  if (plan.offload_optimizer && settings.zero.offload_ratio < 1)
    settings.remarks.notes.emplace_back("the offload ratio is below 1: offloading everything all the same");
}

// Here "auto" is a value of its own, and the default.
void read_zenflow(Section& zero, Settings& settings) {
  constexpr int64_t kMaxInterval = int64_t{1} << 30;
  constexpr std::array<std::string_view, 3> kStrategies = {"auto", "step", "epoch"};
  settings.zero.zenflow = zero.take("zenflow").present();
  if (!settings.zero.zenflow) return;
  Section section = zero.child("zenflow");
  ZenFlow& zenflow = settings.recipe.zenflow.emplace();
  zenflow.topk_ratio = section.number("topk_ratio", zenflow.topk_ratio, kFraction);
  section.set("topk_ratio", zenflow.topk_ratio);  // An empty section would be dropped.
  zenflow.auto_ratio = section.number("auto_ratio", zenflow.auto_ratio, kFraction);
  zenflow.warm_up_steps = section.integer("full_warm_up_rounds", 0, 0, kMaxInterval);
  zenflow.update_interval = section.take("update_interval").integer_or(0, 1, kMaxInterval);
  zenflow.overlap = section.flag("overlap_step", false);

  const Field named = section.take("select_strategy");
  const std::string_view strategy = kStrategies.at(named.present() ? named.choice(kStrategies) : 0);
  const Field interval = section.take("select_interval");
  settings.zero.selection_misstated = (strategy == "auto") == interval.present();
  (strategy == "step" ? zenflow.select_interval : zenflow.select_epochs) =
      interval.integer_or(1, 0, kMaxInterval);

  settings.plan.offload_selected = section.flag("offload", false);
  const double reserved = section.number("pt_reserved_cores_perc", 0.5, kFraction);
  if (zenflow.overlap) settings.plan.worker_thread_share = 1 - reserved;
  section.finish(Unknown::kExtra, "steps_per_epoch");
}

void respell_zero(Section& zero, Settings& settings) {
  constexpr std::array<std::string_view, 6> kPrefixed = {"stage3_prefetch_bucket_size",
                                                         "stage3_param_persistence_threshold",
                                                         "stage3_max_live_parameters",
                                                         "stage3_max_reuse_distance",
                                                         "stage3_use_all_reduce_for_fetch_params",
                                                         "stage3_gather_16bit_weights_on_model_save"};
  for (const std::string_view key : kPrefixed) zero.rename(key.substr(key.find('_') + 1), key);
  if (zero.rename("stage3_gather_fp16_weights_on_model_save", kPrefixed.back())) {
    settings.zero.retired_keys.emplace_back("stage3_gather_fp16_weights_on_model_save beside its 16bit form");
  }
  if (zero.flag("legacy_stage1", false)) settings.zero.retired_keys.emplace_back("legacy_stage1");
  zero.set("legacy_stage1", {});
}

void read_zero(Section& top, const Surroundings& surroundings, Settings& settings) {
  Section zero = top.child("zero_optimization");
  respell_zero(zero, settings);
  Plan& plan = settings.plan;
  plan.stage = narrow<int>(zero.integer("stage", 0, 0, 3));
  zero.set("stage", plan.stage);
  plan.reduce_scatter = zero.flag("reduce_scatter", plan.reduce_scatter);
  plan.overlap_comm = zero.flag("overlap_comm", plan.stage == 3);
  plan.round_robin_gradients = zero.flag("round_robin_gradients", plan.round_robin_gradients);

  const int64_t hidden = surroundings.hidden_size;
  const auto with_model = [&](int64_t size) { return hidden > 0 ? std::optional(size) : std::nullopt; };
  settings.zero.bucket_auto = zero.is_auto("reduce_bucket_size");
  plan.reduce_bucket_size =
      zero.size("reduce_bucket_size", plan.reduce_bucket_size, with_model(hidden * hidden));
  plan.allgather_bucket_size = zero.size("allgather_bucket_size", plan.allgather_bucket_size);
  plan.prefetch_bucket_size = zero.size("stage3_prefetch_bucket_size", plan.prefetch_bucket_size,
                                        with_model(hidden * hidden * 9 / 10));
  plan.persistence_threshold =
      zero.size("stage3_param_persistence_threshold", plan.persistence_threshold, with_model(10 * hidden));
  for (const char* key : {"sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"})
    zero.size(key, 1'000'000'000);

  ZeroSettings& more = settings.zero;
  more.contiguous_gradients = zero.flag("contiguous_gradients", true);
  more.all_reduce_fetch = zero.flag("stage3_use_all_reduce_for_fetch_params", false);
  more.secondary_partition_size = zero.size("zero_hpz_partition_size", 1);
  for (const char* key :
       {"sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance", "contiguous_gradients",
        "stage3_use_all_reduce_for_fetch_params", "zero_hpz_partition_size"}) {
    zero.idle(key);
  }
  more.quantized_weights = zero.flag("zero_quantized_weights", false);
  more.quantized_weights |= zero.flag("zero_quantized_nontrainable_weights", false);
  more.quantized_gradients = zero.flag("zero_quantized_gradients", false);
  read_offloads(zero, settings);
  read_zenflow(zero, settings);
  zero.finish(Unknown::kExtra, kIdleZeroKeys);
}

// The limits of a dynamic scale matter only when it is in use, so a guard judges them.
LossScaling read_loss_scaling(Section& fp16) {
  constexpr int64_t kMaxCount = int64_t{1} << 40;
  constexpr int kMaxPower = 127;  // The scale must be an fp32 number.
  LossScaling scaling;
  const double fixed = fp16.number("loss_scale", 0, {.low = 0, .high = std::ldexp(1, kMaxPower)});
  const int power = narrow<int>(fp16.integer("initial_scale_power", 16, 1 - kMaxPower, kMaxPower));
  scaling.dynamic = fixed == 0;
  scaling.initial = scaling.dynamic ? std::ldexp(1, power) : fixed;
  const int64_t window = fp16.integer("loss_scale_window", scaling.window, -kMaxCount, kMaxCount);
  const double minimum = fp16.number("min_loss_scale", scaling.minimum, {});
  if (scaling.dynamic) std::tie(scaling.window, scaling.minimum) = std::pair(window, minimum);
  scaling.hysteresis = fp16.integer("hysteresis", scaling.hysteresis, 0, kMaxCount);
  scaling.consecutive_hysteresis = fp16.flag("consecutive_hysteresis", false);
  return scaling;
}

void read_precision(Section& top, std::optional<DType> forced, Settings& settings) {
  Section fp16 = top.child("fp16");
  Section bf16 = top.child("bf16");
  Section data_types = top.child("data_types");
  PrecisionSettings& asked = settings.precision;
  if (forced) {
    if (fp16.has("enabled") || forced == DType::kF16) fp16.set("enabled", forced == DType::kF16);
    if (bf16.has("enabled") || forced == DType::kBF16) bf16.set("enabled", forced == DType::kBF16);
    if (data_types.has("param_dtype")) data_types.set("param_dtype", {});
  }
  asked.fp16_auto = fp16.is_auto("enabled");
  asked.bf16_auto = bf16.is_auto("enabled");
  asked.fp16 = fp16.flag("enabled", false);
  asked.bf16 = bf16.flag("enabled", false);
  const auto narrows = [](Section& section, const char* key, bool enabled) {
    const bool on = section.flag(key, false);
    if (on && !enabled) section.idle(key);
    return on && enabled;
  };
  asked.narrow_masters = narrows(fp16, "fp16_master_weights_and_grads", asked.fp16);
  asked.narrow_masters |= narrows(bf16, "bf16_master_weights_and_grads", asked.bf16);
  asked.narrow_states = narrows(bf16, "bf16_optimizer_states", asked.bf16);
  asked.accumulate = data_types.float_type("grad_accum_dtype");
  asked.parameter = data_types.float_type("param_dtype");
  asked.loss_scaling = read_loss_scaling(fp16);
  if (asked.fp16) settings.recipe.loss_scaling = asked.loss_scaling;

  Types& types = settings.recipe.types;
  types.compute = asked.fp16 ? DType::kF16 : asked.bf16 ? DType::kBF16 : DType::kF32;
  types.accumulate = asked.accumulate.value_or(DType::kF32);
  types.reduce = top.float_type("communication_data_type").value_or(types.compute);
  if (asked.narrow_masters) types.master = types.compute;
  if (asked.narrow_states) types.state = types.compute;
  if (forced == DType::kF64) types = {DType::kF64, DType::kF64, DType::kF64, DType::kF64, DType::kF64};
  fp16.finish(Unknown::kExtra, "auto_cast");
  bf16.finish(Unknown::kExtra, "check_grad_overflow immediate_grad_update");
  data_types.finish(Unknown::kIgnored, "buffer_dtype");
}

void read_reduction(Section& top, Settings& settings) {
  constexpr std::array<std::string_view, 2> kOperations = {"mean", "sum"};
  settings.clip_stated = top.has("gradient_clipping");
  settings.recipe.clip = std::max(0.0, top.number("gradient_clipping", 1, {}));
  top.set("gradient_clipping", settings.recipe.clip);
  if (!settings.clip_stated) {
    settings.remarks.notes.emplace_back(
        "gradient_clipping is not set: taking 1.0, as DeepSpeed does from 0.19.3 (0 before)");
  }
  settings.sum_reduction = top.choice("gradient_allreduce_op", kOperations, 0) == 1;
  if (settings.sum_reduction) settings.recipe.gradient_factor = settings.plan.data_ranks();
  settings.prescale = top.flag("prescale_gradients", false);
  settings.predivide = top.number("gradient_predivide_factor", 1, kPositive);
  top.idle("prescale_gradients");
  top.idle("gradient_predivide_factor");
}

void read_own_section(Section& lockstep, Settings& settings) {
  Plan& plan = settings.plan;
  settings.masked_label_fraction = lockstep.number("masked_label_fraction", 0, kFraction);
  settings.recipe.expert_capacity_factor = lockstep.number("expert_capacity_factor", 0, kNonNegative);
  plan.expert_parallel_size = narrow<int>(lockstep.integer("expert_parallel_size", 1, 1, kMaxRanks));
  plan.weight_parallel_size = narrow<int>(lockstep.integer("weight_parallel_size", 1, 1, kMaxRanks));
  plan.fuse_expert_weights = lockstep.flag("fuse_expert_weights", plan.fuse_expert_weights);
  plan.fpdt_chunk_size = lockstep.size("fpdt_chunk_size", plan.fpdt_chunk_size);
  plan.fpdt_offload = lockstep.flag("fpdt_offload", plan.fpdt_offload);
  plan.recompute_offload = lockstep.flag("recompute_offload", plan.recompute_offload);
  plan.recompute = lockstep.flag("recompute", plan.recompute_offload);
  plan.token_chunk_size = lockstep.size("token_chunk_size", plan.token_chunk_size);
  plan.device_memory_limit = lockstep.size("device_memory_limit", plan.device_memory_limit);
  plan.timeout_seconds =
      lockstep.number("timeout_seconds", plan.timeout_seconds, {.low = 0, .high = 1e7, .open_low = true});
}

// Adds where they belong to the ignored keys that mean something elsewhere.
void hint_misplaced(std::vector<std::string>& keys) {
  constexpr std::string_view kZeroKeys =
      "stage reduce_scatter overlap_comm contiguous_gradients reduce_bucket_size allgather_bucket_size "
      "allgather_partitions offload_optimizer offload_param cpu_offload zenflow";
  for (std::string& key : keys) {
    if (has_word(kZeroKeys, key)) key += " (it belongs in zero_optimization)";
    if (has_word("lr learning_rate betas eps weight_decay momentum", key.substr(key.rfind('.') + 1)))
      key += " (see optimizer.params)";
    if (has_word("max_grad_norm clip_grad grad_clip", key)) key += " (the limit is gradient_clipping)";
  }
}

}  // namespace

void respell_sections(Json::Value& config) {
  if (!config.isObject()) return;
  if (!config.isMember("bf16") && config.isMember("bfloat16")) {
    config["bf16"] = config["bfloat16"];
    config.removeMember("bfloat16");
  }
  if (const Json::Value old = config.get("zero_optimization", {}); old.isBool()) {
    Json::Value& zero = config["zero_optimization"] = Json::objectValue;
    zero["stage"] = old.asBool() ? 1 : 0;
    config.removeMember("allgather_size", &zero["allgather_bucket_size"]);
  }
}

Settings read_settings(const ConfigFile& config, const Surroundings& surroundings) {
  Settings settings = {.json = config.json};
  respell_sections(settings.json);
  const Field root = Field(settings.json, config.origin, kBadValueGuard).object();
  if (root["model_type"].present() && root["hidden_size"].present()) {
    root.refuse("is a model's config, not a DeepSpeed config; it belongs after --model");
  }
  Section top(settings.json, root, settings.remarks);
  read_features(top, surroundings, settings);
  read_batch(top, surroundings, settings);
  read_zero(top, surroundings, settings);
  read_precision(top, surroundings.precision, settings);
  read_reduction(top, settings);

  Section lockstep = top.child("lockstep");
  read_optimizer(top, lockstep, surroundings, settings);
  read_own_section(lockstep, settings);
  lockstep.finish(Unknown::kInvalid);
  top.finish(Unknown::kIgnored, kIdleTopKeys);
  hint_misplaced(settings.remarks.ignored_keys);
  return settings;
}

}  // namespace lockstep
