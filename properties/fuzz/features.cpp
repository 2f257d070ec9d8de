#include "properties/fuzz/features.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "common/json.h"

namespace lockstep::properties::fuzz {
namespace {

using Json::Value;

const Value& peek(const Value& root, const char* key) { return Json::Path(key).resolve(root); }

void add_steps(Value& spec, int steps) { spec["steps"] = spec["steps"].asInt() + steps; }

int global_batch_size(const Value& spec) {
  const Value& config = spec["config"];
  return spec["ranks"].asInt() / config.get("sequence_parallel_size", 1).asInt() *
         config.get("gradient_accumulation_steps", 1).asInt() *
         config["train_micro_batch_size_per_gpu"].asInt();
}

// The power of two at which a loss scale starts to overflow fp16. It is an estimate, from the fact that the
// largest gradient of a small random model falls with the square root of the label count.
int overflow_power(const Value& spec) {
  constexpr double kPowerAtOneLabel = 15;
  const double labels = global_batch_size(spec) * (spec["seq_len"].asDouble() - 1);
  const double factor = spec["config"]["gradient_allreduce_op"] == "sum" ? spec["ranks"].asDouble() : 1;
  return static_cast<int>(
      std::lround(kPowerAtOneLabel + std::log2(std::sqrt(std::max(labels, 1.0)) / factor)));
}

void write_total_batch(Value& spec, const Value& /*total*/) {
  spec["config"]["train_batch_size"] = global_batch_size(spec);
  spec["config"]["train_micro_batch_size_per_gpu"] = "auto";
}

// One whole batch and a few samples, so that in the last step some ranks have none.
void write_forward_only(Value& spec, const Value& extra_samples) {
  spec["samples"] = global_batch_size(spec) + extra_samples.asInt();
  spec["forward_only"] = true;
}

void write_query_heads(Value& spec, const Value& group) {
  Value& model = spec["model"];
  model["num_attention_heads"] = model["num_key_value_heads"].asInt() * group.asInt();
}

void write_window(Value& spec, const Value& window) {
  Value& model = spec["model"];
  model["sliding_window"] = window;
  if (model["model_type"] == "mistral" || model["model_type"] == "mixtral") return;
  model["use_sliding_window"] = true;
  model["max_window_layers"] = model["num_hidden_layers"].asInt() / 2;
}

int smallest_factor(int number) {
  int factor = 2;
  while (factor < number && number % factor != 0) ++factor;
  return std::min(factor, number);
}

void write_choices(Value& spec, const Value& choices) {
  Value& model = spec["model"];
  model["num_experts_per_tok"] = std::min(choices.asInt(), model["num_local_experts"].asInt());
}

void write_balancing(Value& spec, const Value& weight) {
  spec["model"]["output_router_logits"] = true;
  spec["model"]["router_aux_loss_coef"] = weight;
}

// With a prime rank count, `some` is all of them, and `both` leaves the weights whole.
void place_experts(Value& lockstep, int ranks, const Value& kind) {
  const int positions = kind == "weights" ? 1 : kind == "all" ? ranks : smallest_factor(ranks);
  lockstep["expert_parallel_size"] = positions;
  if (kind == "weights" || kind == "both")
    lockstep["weight_parallel_size"] = smallest_factor(ranks / positions);
}

void write_placement(Value& spec, const Value& kind) {
  place_experts(spec["config"]["lockstep"], spec["ranks"].asInt(), kind);
}

void write_sequence_ranks(Value& spec, const Value& kind) {
  const int ranks = spec["ranks"].asInt();
  spec["config"]["sequence_parallel_size"] = kind == "all" ? ranks : smallest_factor(ranks);
}

// The lengths are so short that the few frequencies of a small head fall on both sides of each ramp.
void write_rope(Value& spec, const Value& type) {
  Value& rope = spec["model"]["rope_scaling"];
  rope["rope_type"] = type;
  rope["factor"] = 4;
  if (type == "linear") return;
  rope["original_max_position_embeddings"] = 64;
  if (type == "yarn") return;
  rope["low_freq_factor"] = 1;
  rope["high_freq_factor"] = 4;
}

void write_precision(Value& spec, const Value& type) {
  if (type == "fp64") {
    spec["precision"] = type;  // DeepSpeed has no key for it.
  } else {
    spec["config"][type.asString()]["enabled"] = true;
  }
}

void write_optimizer(Value& spec, const Value& type) {
  Value& optimizer = spec["config"]["optimizer"];
  optimizer["type"] = type;
  if (type == "Adam") optimizer["params"]["adam_w_mode"] = false;
}

void write_masters(Value& spec, const Value& /*narrow*/) {
  const std::string type = spec["config"].isMember("fp16") ? "fp16" : "bf16";
  spec["config"][type][type + "_master_weights_and_grads"] = true;
}

// An update can be judged only if it is several times the spacing of the weights that take it. So 16-bit
// masters get a large rate, and so does SGD, whose update shrinks with the clipping limit.
void write_rate(Value& spec, const Value& factor) {
  const bool narrow = peek(spec, "config.bf16.bf16_master_weights_and_grads").asBool() ||
                      peek(spec, "config.fp16.fp16_master_weights_and_grads").asBool();
  Value& optimizer = spec["config"]["optimizer"];
  const double usual = optimizer["type"] == "SGD" ? 0.25 : optimizer["type"] == "Muon" ? 0.03125 : 0.015625;
  optimizer["params"]["lr"] = usual * (narrow ? std::max(factor.asDouble(), 4.0) : factor.asDouble());
}

void write_adam_rate(Value& spec, const Value& share) {
  Value& params = spec["config"]["optimizer"]["params"];
  params["adam_lr"] = params["lr"].asDouble() * share.asDouble();
}

// A schedule starts at or near zero, so it needs more steps before one can be judged.
void write_scheduler(Value& spec, const Value& type) {
  Value& scheduler = spec["config"]["scheduler"];
  scheduler["type"] = type;
  if (type == "WarmupDecayLR") scheduler["params"]["warmup_max_lr"] = "auto";
  add_steps(spec, 1);
}

void write_floor(Value& spec, const Value& share) {
  if (share == 0) return add_steps(spec, 1);
  Value& scheduler = spec["config"]["scheduler"];
  if (scheduler["type"] == "WarmupCosineLR") {
    scheduler["params"]["warmup_min_ratio"] = share;
  } else {
    scheduler["params"]["warmup_min_lr"] =
        share.asDouble() * peek(spec, "config.optimizer.params.lr").asDouble();
  }
}

void write_loss_scale(Value& spec, const Value& kind) {
  constexpr int kSafeMargin = 9;
  const int power = overflow_power(spec);
  const int safe_power = std::max(0, power - kSafeMargin);
  Value& fp16 = spec["config"]["fp16"];
  if (kind == "fixed") {
    fp16["loss_scale"] = 1 << safe_power;
  } else if (kind == "dynamic") {
    fp16["initial_scale_power"] = safe_power;
  } else {  // Some steps overflow, often in a few elements only. There must be enough left to judge.
    fp16["initial_scale_power"] = power;
    add_steps(spec, 1 + fp16.get("hysteresis", 2).asInt());
  }
}

Value& zenflow_of(Value& spec) { return at_key(spec, "config.zero_optimization.zenflow"); }

// It takes two boundaries before an overlapped update shows.
void write_zenflow(Value& spec, const Value& /*on*/) {
  zenflow_of(spec) = Json::objectValue;
  add_steps(spec, 3);
}

// A vote needs columns of both kinds.
void write_selected_share(Value& spec, const Value& share) {
  Value& zenflow = zenflow_of(spec);
  const bool votes = zenflow["update_interval"] == "auto";
  zenflow["topk_ratio"] = votes ? Value(std::clamp(share.asDouble(), 0.01, 0.99)) : share;
}

void write_selection(Value& spec, const Value& interval) {
  zenflow_of(spec)["select_strategy"] = "step";
  zenflow_of(spec)["select_interval"] = interval;
}

void write_zenflow_warmup(Value& spec, const Value& steps) {
  zenflow_of(spec)["full_warm_up_rounds"] = steps;
  add_steps(spec, steps.asInt());
}

void write_restart(Value& spec, const Value& /*on*/) { spec["restart"]["step"] = 1; }

void write_save_point(Value& spec, const Value& steps_left) {
  spec["restart"]["step"] = std::max(1, spec["steps"].asInt() - steps_left.asInt());
}

int resumed_ranks(const Value& spec) { return spec["restart"].get("ranks", spec["ranks"]).asInt(); }

void set_on_resume(Value& spec, const std::string& key, const Value& value) {
  spec["restart"]["set"].append(key + "=" + value.asString());
}

// The rows that follow may spread the work again, over the new ranks.
void write_reshard(Value& spec, const Value& /*on*/) {
  for (const char* key :
       {"sequence_parallel_size", "lockstep.expert_parallel_size", "lockstep.weight_parallel_size"})
    set_on_resume(spec, key, 1);
}

void write_resumed_ranks(Value& spec, const Value& ranks) { spec["restart"]["ranks"] = ranks; }

void write_resumed_stage(Value& spec, const Value& stage) {
  const bool zenflow = !peek(spec, "config.zero_optimization.zenflow").isNull();
  set_on_resume(spec, "zero_optimization.stage", std::max(stage.asInt(), zenflow ? 1 : 0));
}

void write_resumed_sequence(Value& spec, const Value& /*split*/) {
  set_on_resume(spec, "sequence_parallel_size", smallest_factor(resumed_ranks(spec)));
}

void write_resumed_placement(Value& spec, const Value& kind) {
  Value lockstep;
  place_experts(lockstep, resumed_ranks(spec), kind);
  for (const std::string& key : lockstep.getMemberNames())
    set_on_resume(spec, "lockstep." + key, lockstep[key]);
}

void write_resumed_fusion(Value& spec, const Value& /*other*/) {
  set_on_resume(spec, "lockstep.fuse_expert_weights",
                peek(spec, "config.lockstep.fuse_expert_weights").isBool());
}

// ZenFlow needs the optimizer on the host.
void write_resumed_offload(Value& spec, const Value& /*other*/) {
  const Value& zero = peek(spec, "config.zero_optimization");
  const std::string key = zero.isMember("zenflow") ? "offload_param" : "offload_optimizer";
  set_on_resume(spec, "zero_optimization." + key + ".device", zero.isMember(key) ? "none" : "cpu");
}

using enum Part;

constexpr std::string_view kHasLayers = "layers=1|2|3";
constexpr std::string_view kHasExperts = "family=mixtral|qwen3_moe,layers=1|2|3";
constexpr std::string_view kReshardsExperts = "reshard=yes,family=mixtral|qwen3_moe,layers=1|2|3";
constexpr std::string_view kHasAdam = "optimizer=AdamW|Adam|Muon";
constexpr std::string_view kHasSchedule = "scheduler=WarmupLR|WarmupDecayLR|WarmupCosineLR";

// A word should come up in 2 of 100 cases or more, so that it soon meets the rarest one, the largest rank
// count.
// clang-format off
constexpr FeatureRow kRows[] = {
    {"property", kRun, "~reference:39 ~plans:1 ~overlap:1 ~memory:1 ~replay:1 ~guards:1 ~faults:1 ~names:1", ""},
    {"ranks", kRun, "1:8 2:80 3:52 4:32 5,6:22 7,8,12,16:5 17,24,33,64,101,128:1", "ranks"},
    {"steps", kRun, "2:16 3:3 4,5:1", "steps"},
    {"length", kRun, "2,3:6 4,5,6:18 7,8,9,17,33:2", "seq_len"},

    {"layers", kModel, "0:1 1:14 2:4 3:1", "num_hidden_layers"},
    {"family", kModel, "llama:4 mistral:1 qwen2:1 qwen3:1 mixtral:1 qwen3_moe:2", "model_type"},
    {"vocabulary", kModel, "2,3,4:1 5,7,8,11,13,16:8 17,33,67:1", "vocab_size"},
    {"hidden", kModel, "tiny=2,3,1:1 even=4,6,8:12 odd=5,7:5 wide=12,16,19,36:1", "hidden_size"},
    {"feed_forward", kModel, "0:1 narrow=1,2,3:1 wider=4,5,8,11,12,20:6", "intermediate_size"},
    {"kv_heads", kModel, "1:6 2:3 3:1", "num_key_value_heads"},
    {"query_group", kModel, "1:6 2:3 3:1", "", "", write_query_heads},
    {"head_size", kModel, "2:4 4:5 6,8,16:1", "head_dim"},
    {"weight_scale", kModel, "0.25:6 0.5:1 0.0625:1", "initializer_range"},
    {"tied", kModel, "~false:3 true:2", "tie_word_embeddings"},
    {"pad_token", kModel, "~none:5 set=0,-1:1", "pad_token_id"},
    {"attention_bias", kModel, "~false:4 true:1", "attention_bias", "family=llama|qwen3|qwen3_moe,layers=1|2|3"},
    {"mlp_bias", kModel, "~false:4 true:1", "mlp_bias", "family=llama,layers=1|2|3"},
    {"window", kModel, "~none:1 1,2,3:1", "", "family=mistral|qwen2|qwen3|mixtral|qwen3_moe,layers=1|2|3",
     write_window},
    {"rope", kModel, "~default:12 linear:1 llama3:1 yarn:1", "", kHasLayers, write_rope},
    {"experts", kModel, "1:1 2:6 3:3 4,5,8:2", "num_local_experts", kHasExperts},
    {"choices", kModel, "1:2 2,3:1", "", kHasExperts, write_choices},
    {"expert_width", kModel, "0:1 narrow=1,2:2 wider=3,4,7:6", "moe_intermediate_size", "family=qwen3_moe,layers=1|2|3"},
    {"renormalise", kModel, "~false:1 true:1", "norm_topk_prob", "family=qwen3_moe,layers=1|2|3"},
    {"dense_layer", kModel, "~none:2 first=[0]:1", "mlp_only_layers", "family=qwen3_moe,layers=2|3"},
    {"balancing", kModel, "~off:1 on=0.125:1", "", kHasExperts, write_balancing},

    {"sequence", kConfig, "~whole:10 split=some,all:3", "", "ranks=2|3|4|5-6|7-16", write_sequence_ranks},
    {"stretch", kConfig, "~whole:4 short=2,3,4,1:1", "lockstep.fpdt_chunk_size"},
    {"stretch_offload", kConfig, "~false:1 true:1", "lockstep.fpdt_offload", "stretch=short"},
    {"recompute", kConfig, "~false:3 true:1", "lockstep.recompute"},
    {"input_offload", kConfig, "~false:2 true:1", "lockstep.recompute_offload", "recompute=true"},
    {"placement", kConfig, "~local:2 experts=some,all:2 weights:1 both:3", "",
     "family=mixtral|qwen3_moe,layers=1|2|3,ranks=2|3|4|5-6|7-16", write_placement},
    {"fused", kConfig, "~true:2 false:1", "lockstep.fuse_expert_weights", kHasExperts},
    {"capacity", kConfig, "~dropless:2 limited=1,0.5,1.25:1", "lockstep.expert_capacity_factor", kHasExperts},

    {"accumulation", kConfig, "~1:10 2:6 3:3 4,5:1", "gradient_accumulation_steps"},
    {"micro_batch", kConfig, "1:6 2:3 3:1", "train_micro_batch_size_per_gpu"},
    {"reduction", kConfig, "~mean:12 sum:1", "gradient_allreduce_op"},
    {"stage", kConfig, "~0:2 1:3 2:3 3:3", "zero_optimization.stage"},
    {"overlap", kConfig, "false:1 true:1", "zero_optimization.overlap_comm"},
    {"reduce_scatter", kConfig, "~true:3 false:1", "zero_optimization.reduce_scatter"},
    {"reduce_bucket", kConfig, "~one:4 alone=1,0:1 many=33,70,120,auto:4 few=200,300,500:3",
     "zero_optimization.reduce_bucket_size"},
    {"gather_bucket", kConfig, "~one:4 several=1,37,100,300:3", "zero_optimization.allgather_bucket_size",
     "stage=1|2|3"},
    {"round_robin", kConfig, "~false:4 true:1", "zero_optimization.round_robin_gradients", "stage=1|2"},
    {"persistence", kConfig, "~all:1 none=0:5 some=8,30,auto:3",
     "zero_optimization.stage3_param_persistence_threshold", "stage=3"},
    {"prefetch", kConfig, "~all:2 none=0:1 some=auto,100,400:2", "zero_optimization.stage3_prefetch_bucket_size",
     "stage=3"},

    {"precision", kConfig, "~fp32:1 fp64:1 bf16:1 fp16:1", "", "", write_precision},
    {"sum_type", kConfig, "~fp32:6 bf16:1 fp16:1", "data_types.grad_accum_dtype", "precision=bf16|fp16"},
    {"wire_type", kConfig, "~compute:12 fp32:2 bf16:1 fp16:1", "communication_data_type",
     "precision=fp32|bf16|fp16"},
    {"masters", kConfig, "~fp32:10 narrow:1", "", "precision=bf16|fp16", write_masters},
    {"state_type", kConfig, "~fp32:6 bf16=true:1", "bf16.bf16_optimizer_states", "precision=bf16"},
    {"hysteresis", kConfig, "1:4 ~2:2 3:1", "fp16.hysteresis", "precision=fp16"},
    {"consecutive", kConfig, "~false:3 true:1", "fp16.consecutive_hysteresis", "precision=fp16"},
    {"scale_window", kConfig, "~1000:1 1,2:1", "fp16.loss_scale_window", "precision=fp16"},
    {"loss_scale", kConfig, "fixed:1 dynamic:2 overflowing:2", "", "precision=fp16", write_loss_scale},

    {"optimizer", kConfig, "SGD:2 AdamW:3 Adam:1 Muon:4", "", "", write_optimizer},
    {"rate", kConfig, "usual=1:3 small=0.125:1", "", "", write_rate},
    {"clipping", kConfig, "off=0:3 loose=1000:1 near=1,2:3 tight=0.25:3", "gradient_clipping"},
    {"decay", kConfig, "~0:1 0.125:1", "optimizer.params.weight_decay"},
    {"betas", kConfig, "~usual:4 short=[0.5,0.75]:1 none=[0,0]:1", "optimizer.params.betas", kHasAdam},
    {"epsilon", kConfig, "~usual:3 large=0.001:1", "optimizer.params.eps", kHasAdam},
    {"bias_correction", kConfig, "~true:6 false:1", "optimizer.params.bias_correction", kHasAdam},
    {"momentum", kConfig, "0:1 0.5,0.9,0.95:4", "optimizer.params.momentum", "optimizer=SGD|Muon"},
    {"nesterov", kConfig, "false:1 true:1", "optimizer.params.nesterov", "optimizer=SGD|Muon"},
    {"ns_method", kConfig, "~gram:1 standard:1", "optimizer.params.ns_method", "optimizer=Muon"},
    {"ns_steps", kConfig, "~5:5 other=1,2,3,6:1", "optimizer.params.ns_steps", "optimizer=Muon"},
    {"shape_factor", kConfig, "~original:3 match_rms_adamw:1", "optimizer.params.shape_factor", "optimizer=Muon"},
    {"adam_rate", kConfig, "~same:1 lower=0.5:1", "", "optimizer=Muon", write_adam_rate},

    {"scheduler", kConfig, "~none:17 WarmupLR:1 WarmupDecayLR:1 WarmupCosineLR:1", "", "", write_scheduler},
    {"warmup", kConfig, "2:3 3,5:1", "scheduler.params.warmup_num_steps", kHasSchedule},
    {"ramp", kConfig, "~log:1 linear:1", "scheduler.params.warmup_type", kHasSchedule},
    {"floor", kConfig, "half=0.5:1 zero=0:1", "", kHasSchedule, write_floor},
    {"total_steps", kConfig, "auto:1 given=10,4,3:1", "scheduler.params.total_num_steps",
     "scheduler=WarmupDecayLR|WarmupCosineLR"},

    {"frozen", kConfig, R"(~none:12 embedding=["*embed*"]:1 norms=["*norm*"]:1)", "lockstep.frozen_parameters"},
    {"frozen_in_layers", kConfig,
     R"(~none:12 fused_part=["*k_proj*","*.[uw][p3][._]*"]:1 feed_forward=["*.0.[mb]*"]:1 layer=["*.0.*"]:1)",
     "lockstep.frozen_parameters", "frozen=none,layers=1|2|3"},
    {"unused", kConfig, R"(~none:14 vector={"spare":[5]}:1 empty={"spare":[0,4]}:2 )"
     R"(matrix={"spare":[3,4]},{"spare":[2,3,2]},{"empty":[4,0],"spare":[7,2]}:2)", "lockstep.unused_parameters"},
    {"direction", kRun, "~train:24 forward=1,2,5:1", "", "property=reference", write_forward_only},
    {"batch_keys", kConfig, "~per_rank:8 total:1", "", "", write_total_batch},
    {"offload", kConfig, "~none:3 host=cpu,nvme:1", "zero_optimization.offload_optimizer.device"},
    {"weight_offload", kConfig, "~none:1 host=cpu:1", "zero_optimization.offload_param.device", "offload=host,stage=3"},
    {"zenflow", kConfig, "~off:2 on:3", "", "offload=host,stage=1|2|3,optimizer=AdamW|Adam|Muon", write_zenflow},
    {"zenflow_window", kConfig, "fixed=2,3,1:3 auto:2", "zero_optimization.zenflow.update_interval", "zenflow=on"},
    {"zenflow_votes", kConfig, "~most:1 fewer=0.5,1,0:1", "zero_optimization.zenflow.auto_ratio", "zenflow_window=auto"},
    {"zenflow_share", kConfig, "usual=0.1:1 more=0.5,0.3:2 extreme=0,1:1", "", "zenflow=on", write_selected_share},
    {"zenflow_selection", kConfig, "~once:1 again=3,4:1", "", "zenflow=on", write_selection},
    {"zenflow_warmup", kConfig, "~none:2 some=1,2:1", "", "zenflow=on", write_zenflow_warmup},
    {"zenflow_overlap", kConfig, "~false:1 true:1", "zero_optimization.zenflow.overlap_step", "zenflow=on"},
    {"zenflow_offload", kConfig, "~false:2 true:1", "zero_optimization.zenflow.offload", "zenflow=on"},
    {"chunk", kConfig, "~whole:4 short=3,5,2,1:1", "lockstep.token_chunk_size"},
    {"masks", kRun, "~none:2 some=0.25:2 half=0.5:1", "config.lockstep.masked_label_fraction"},

    {"checkpoint", kRun, "~none:9 restart:1", "", "direction=train", write_restart},
    {"save_point", kRun, "~first:1 later=1,2,3:3", "", "checkpoint=restart", write_save_point},
    {"reshard", kConfig, "~no:1 yes:2", "", "checkpoint=restart", write_reshard},
    {"resumed_ranks", kConfig, "~same:1 other=1,2,3,4,6:3", "", "reshard=yes", write_resumed_ranks},
    {"resumed_stage", kConfig, "~same:1 other=0,1,2,3:3", "", "reshard=yes", write_resumed_stage},
    {"resumed_sequence", kConfig, "~whole:2 split:1", "", "reshard=yes", write_resumed_sequence},
    {"resumed_offload", kConfig, "~same:2 other:1", "", "reshard=yes", write_resumed_offload},
    {"resumed_placement", kConfig, "~local:1 spread=some,all,weights,both:2", "", kReshardsExperts, write_resumed_placement},
    {"resumed_fusion", kConfig, "~same:1 other:1", "", kReshardsExperts, write_resumed_fusion},
};

constexpr Theme kThemes[] = {
    {"zero", "stage=1|2|3"},
    {"muon", "direction=train,optimizer=Muon,layers=1|2|3,frozen_in_layers=none|fused_part|feed_forward"},
    {"moe", "family=mixtral|qwen3_moe,layers=1|2|3"},
    {"sequence", "sequence=split"},
    {"fpdt", "stretch=short"},
    {"recompute", "recompute=true"},
    {"offload", "direction=train,offload=host"},
    {"zenflow", "direction=train,zenflow=on"},
    {"checkpoint", "checkpoint=restart"},
    {"accumulation", "accumulation=2|3|4-5"},
    {"overlap", "overlap=true"},
    {"schedule", kHasSchedule},
    {"fp64", "precision=fp64"},
    {"fp32", "precision=fp32"},
    {"bf16", "precision=bf16"},
    {"fp16", "precision=fp16"},
};
// clang-format on

}  // namespace

std::span<const FeatureRow> feature_rows() { return kRows; }

std::span<const Theme> themes() { return kThemes; }

Value& at_key(Value& root, std::string_view key) { return Json::Path(std::string(key)).make(root); }

}  // namespace lockstep::properties::fuzz
