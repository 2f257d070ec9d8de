// Every reported bug that lockstep knows.
#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "common/json.h"
#include "properties/bugs/plants.h"

namespace lockstep::properties {
namespace {

constexpr std::string_view kBaseCase = R"({
  "model": {"model_type": "llama", "vocab_size": 20, "hidden_size": 16, "intermediate_size": 20,
            "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2,
            "tie_word_embeddings": false},
  "config": {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}},
  "ranks": 2, "steps": 2, "seq_len": 8, "precision": "fp32"})";

const std::vector<Bug> kPlanted = {
    {"muon-reduce-scatter-partial-matrix", "https://github.com/deepspeedai/DeepSpeed/issues/7807",
     "Each owner of a matrix that straddles partitions orthogonalises its averaged slice with a local "
     "remainder.",
     "", &plants::kPartlyReducedMatrix,
     R"({"config": {"optimizer": {"type": "Muon"}, "zero_optimization": {"stage": 2}}})"},
    {"muon-off-under-sharded-init", "https://github.com/deepspeedai/DeepSpeed/issues/8438",
     "Sharded parameters are stored flat, so none qualifies for Muon and AdamW trains them all.", "",
     &plants::kMuonOffWhenSharded, R"({"config": {"optimizer": {"type": "Muon"},
        "zero_optimization": {"stage": 3, "reduce_scatter": false}}})"},
    {"muon-is-sgd-without-zero", "https://github.com/deepspeedai/DeepSpeed/issues/8442",
     "Only the ZeRO wrappers orthogonalise, so in stage 0 Muon descends along the raw gradient.", "",
     &plants::kMuonIsSgd, R"({"config": {"optimizer": {"type": "Muon"}}})"},
    {"zero2-accum-keeps-last-microbatch", "https://github.com/deepspeedai/DeepSpeed/issues/7718",
     "Each micro-batch replaces the running sum.", "", &plants::kLastMicroBatchOnly,
     R"({"config": {"gradient_accumulation_steps": 2, "zero_optimization": {"stage": 2}}})"},
    {"accum-mean-of-means", "https://github.com/huggingface/transformers/issues/34191",
     "Micro-batches are averaged equally, whatever their label counts.", "", &plants::kMeanOfMeans,
     R"({"config": {"gradient_accumulation_steps": 2, "lockstep": {"masked_label_fraction": 0.5}}})"},
    {"pipeline-accum-scaled-per-stage", "https://github.com/deepspeedai/DeepSpeed/issues/8152",
     "The gradient is divided by the number of micro-batches again at each stage boundary.",
     "There is no pipeline; the embedding plays the first of two stages.", &plants::kScaledPerStage,
     R"({"config": {"gradient_accumulation_steps": 2, "gradient_clipping": 0}})"},
    {"clip-coefficient-inverted", "https://github.com/deepspeedai/DeepSpeed/issues/5150",
     "The clipping factor is bounded by 1 from below instead of from above.", "", &plants::kClipInverted,
     R"({"config": {"gradient_clipping": 10}})"},
    {"muon-clips-the-update", "https://github.com/deepspeedai/DeepSpeed/issues/8439",
     "The norm is taken after orthogonalisation, and the update is clipped by it.", "",
     &plants::kClipsTheUpdate,
     R"({"config": {"optimizer": {"type": "Muon"}, "zero_optimization": {"stage": 2}}})"},
    {"zero1-overflow-flag-not-shared", "https://github.com/deepspeedai/DeepSpeed/issues/7568",
     "Each rank looks for overflow in its own partition alone, so some skip the step and others take it.", "",
     &plants::kOverflowNotShared,
     R"({"precision": "fp16", "steps": 6, "config": {"fp16": {"initial_scale_power": 19, "hysteresis": 1},
        "zero_optimization": {"stage": 1}}})"},
    {"bf16-stage0-phantom-loss-scale", "https://github.com/deepspeedai/DeepSpeed/issues/7837",
     "The step divides by a loss scale that backward never applied, and gradients are not cleared.", "",
     &plants::kPhantomLossScale, R"({"precision": "bf16"})"},
    {"trailing-empty-parameter", "https://github.com/deepspeedai/DeepSpeed/issues/8279",
     "The reduction looks up the owner of a zero-sized parameter, which has none.", "",
     &plants::kEmptyParameterLookup, R"({"config": {"zero_optimization": {"stage": 2},
        "lockstep": {"unused_parameters": {"empty": [0, 4]}}}})"},
    {"rank-divergent-unused-parameter", "https://github.com/pytorch/pytorch/issues/158719",
     "Each rank packs only the gradients that it has, so the ranks' reduce-scatters differ in size.",
     "Dense models have no optional branch; one token's embedding plays the parameter that some inputs skip.",
     &plants::kDivergentUnused, R"({"steps": 6, "config": {"zero_optimization": {"stage": 3}}})"},
    {"tied-grads-summed-after-scatter", "https://github.com/NVIDIA/Megatron-LM/issues/844",
     "The two copies of a tied weight are reduced to different owners, and summed afterwards.",
     "There is no pipeline; the head and the lookup play the two stages' copies.",
     &plants::kTiedGradientUnreduced,
     R"({"model": {"tie_word_embeddings": true}, "config": {"zero_optimization": {"stage": 2}}})"},
    {"padding-summed-into-next-parameter", "https://github.com/deepspeedai/DeepSpeed/issues/8158",
     "A gather adds each parameter's uninitialised padding to the start of the next.", "",
     &plants::kPaddingSummed, R"({"ranks": 3, "config": {"zero_optimization": {"stage": 3,
        "stage3_param_persistence_threshold": 0}}})"},
    {"shard-entirely-in-padding", "https://github.com/deepspeedai/DeepSpeed/issues/6659",
     "A rank whose shard starts past a parameter's end still slices it.",
     "There are no secondary shards; the bug cuts its own, along the primary partitions.",
     &plants::kShardInPadding, R"({"ranks": 7, "config": {"zero_optimization": {"stage": 3,
        "stage3_param_persistence_threshold": 0}}})"},
    {"bucket-refilled-during-reduce", "https://github.com/deepspeedai/DeepSpeed/issues/5606",
     "Compute refills a gradient bucket without waiting for its last reduction.", "",
     &plants::kBucketRefilled,
     R"({"config": {"zero_optimization": {"stage": 2, "overlap_comm": true, "reduce_bucket_size": 300}}})"},
    {"reduce-buffer-freed-in-flight", "https://github.com/deepspeedai/DeepSpeed/issues/7965",
     "A buffer goes back to the allocator, and is used again, while its reduction is still queued.",
     "Memory is planned and never freed; the bug hands a queued bucket to the next temporary.",
     &plants::kBufferRecycled,
     R"({"config": {"zero_optimization": {"stage": 2, "overlap_comm": true, "reduce_bucket_size": 1000}}})"},
    {"reduce-waits-on-wrong-stream", "https://github.com/deepspeedai/DeepSpeed/issues/7898",
     "The reduction does not wait for the stream that wrote the gradients.", "", &plants::kWaitsOnWrongStream,
     R"({"precision": "bf16", "config": {"zero_optimization": {"stage": 3}}})"},
    {"expert-grads-missing-from-norm", "https://github.com/NVIDIA/Megatron-LM/issues/5916",
     "Distinct experts are taken for replicas, and left out of the norm.",
     "There is no tensor parallelism; the filter takes the expert-parallel ranks for replicas.",
     &plants::kExpertsMissingFromNorm, R"({"model": {"model_type": "mixtral"},
        "config": {"zero_optimization": {"stage": 1},
                   "lockstep": {"expert_parallel_size": 2}}})"},
    {"grouped-gemm-empty-input-gradient", "https://github.com/InternLM/InternEvo/pull/371",
     "A rank without tokens gives a weight gradient of the wrong shape.", "", &plants::kEmptyInputGradient,
     R"({"ranks": 4, "seq_len": 2, "model": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 1},
        "config": {"lockstep": {"expert_parallel_size": 4}}})"},
    {"grouped-gemm-empty-path-sync-hook", "https://github.com/InternLM/InternEvo/pull/371",
     "A rank without tokens reduces at once, and later waits for a handle that it never stored.", "",
     &plants::kEmptyPathBlocks,
     R"({"ranks": 4, "seq_len": 2, "model": {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 1},
        "config": {"zero_optimization": {"stage": 2, "overlap_comm": true},
                   "lockstep": {"expert_parallel_size": 2, "weight_parallel_size": 2}}})"},
    {"zero3-idle-expert-hang", "https://github.com/deepspeedai/DeepSpeed/issues/5066",
     "A rank skips the collectives of an expert that got no tokens.",
     "Experts are grouped, with one schedule; the bug gives each a hook with a collective of its own.",
     &plants::kIdleExpertSkipsHook,
     R"({"model": {"model_type": "mixtral"}, "config": {"zero_optimization": {"stage": 3}}})"},
    {"expert-gradient-scaled-by-ep", "https://github.com/deepspeedai/DeepSpeed/issues/5618",
     "Expert gradients are divided by their replica count, not by the data-parallel size.", "",
     &plants::kScaledByExpertRanks, R"({"model": {"model_type": "mixtral"},
        "config": {"zero_optimization": {"stage": 2},
                   "lockstep": {"expert_parallel_size": 2}}})"},
    {"fused-expert-weight-unmapped", "https://github.com/InternLM/InternEvo/pull/422",
     "The fused gate and up weight has no sharding rule.", "", &plants::kFusedWeightUnmapped,
     R"({"model": {"model_type": "mixtral"}, "config": {"lockstep": {"weight_parallel_size": 2}}})"},
    {"grouped-linear-over-strict-assert", "https://github.com/InternLM/InternEvo/pull/438",
     "An assertion stops a grouped product that can be computed.", "", &plants::kOverStrictAssertion,
     R"({"ranks": 4, "seq_len": 2, "model": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 1},
        "config": {"lockstep": {"expert_parallel_size": 4}}})"},
    {"aux-loss-counted-on-recompute", "https://github.com/NVIDIA/Megatron-LM/issues/1330",
     "The replayed forward pass adds to the router's statistics again.", "", &plants::kBalanceCountedTwice,
     R"({"model": {"model_type": "mixtral", "output_router_logits": true},
        "config": {"lockstep": {"recompute": true}}})"},
    {"frozen-weight-released-in-recompute", "https://github.com/deepspeedai/DeepSpeed/issues/8130",
     "The replayed forward pass releases a weight that backward still needs.", "",
     &plants::kFrozenWeightReleased,
     R"({"config": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
                   "lockstep": {"recompute": true, "frozen_parameters": ["*.mlp.*"]}}})"},
    {"sp-gradient-divided-by-sp-size", "https://github.com/deepspeedai/DeepSpeed/issues/5555",
     "Gradients are averaged over sequence ranks, whose shards are parts of one sum.", "",
     &plants::kAveragedOverSequenceRanks, R"({"config": {"sequence_parallel_size": 2}})"},
    {"sp-loss-uses-local-token-count", "https://github.com/NVIDIA/Megatron-LM/issues/7452",
     "Each shard of a sequence divides by its own label count.", "", &plants::kLocalLabelCount,
     R"({"config": {"sequence_parallel_size": 2, "lockstep": {"masked_label_fraction": 0.4}}})"},
    {"sp-positions-restart-per-shard", "https://github.com/deepspeedai/DeepSpeed/issues/7887",
     "Each shard of a sequence numbers its positions from zero.", "", &plants::kPositionsRestart,
     R"({"config": {"sequence_parallel_size": 2}})"},
    {"even-heads-taken-for-uneven", "https://github.com/deepspeedai/DeepSpeed/issues/6774",
     "The return exchange tests a head count that is already divided.", "", &plants::kEvenHeadsTakenForUneven,
     R"({"config": {"sequence_parallel_size": 2}})"},
    {"fpdt-ffn-overwrites-saved-input", "https://github.com/deepspeedai/DeepSpeed/issues/7706",
     "The chunked feed-forward writes its gradient over an input that the norm still needs.", "",
     &plants::kSavedInputOverwritten, R"({"config": {"lockstep": {"fpdt_chunk_size": 4}}})"},
    {"uneven-sequence-not-rejected", "https://github.com/deepspeedai/DeepSpeed/issues/7384",
     "The exchange assumes equal shards of the sequence, and nothing checks that.", "",
     &plants::kEqualShardsAssumed, R"({"seq_len": 7, "config": {"sequence_parallel_size": 2}})"},
    {"offload-accum-drops-middle-microbatches", "https://github.com/deepspeedai/DeepSpeed/issues/7967",
     "The host's sum gets only the first and the last micro-batch.",
     "Micro-batches are summed on the device, so the middle ones are dropped there.",
     &plants::kMiddleMicroBatchesDropped,
     R"({"config": {"gradient_accumulation_steps": 3,
                   "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}})"},
    {"zenflow-bookkeeping-bypassed", "https://github.com/deepspeedai/DeepSpeed/issues/7759",
     "ZenFlow's counters and resets sit in a method that is no longer called.",
     "The clock still runs; what is bypassed is the resync of the host's masters and moments.",
     &plants::kResyncBypassed,
     R"({"steps": 5, "config": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"},
                                                     "zenflow": {"update_interval": 4}}}})"},
    {"export-ties-to-wrong-tensor", "https://github.com/deepspeedai/DeepSpeed/issues/3033",
     "Ties are recognised by address, which all empty placeholders share.",
     "A tied pair is exported once, so it is that tensor which gets another's values.",
     &plants::kTiedByAddress,
     R"({"model": {"tie_word_embeddings": true}, "config": {"zero_optimization": {"stage": 3}},
         "restart": {"step": 1}})"},
    {"shards-merged-in-text-order", "https://github.com/deepspeedai/DeepSpeed/issues/5283",
     "Shard files are merged in text order, so rank 100 precedes rank 99.",
     "Ranks are not padded in our files' names, so rank 10 already precedes rank 2.",
     &plants::kMergedInTextOrder,
     R"({"model": {"num_hidden_layers": 1}, "ranks": 128, "config": {"zero_optimization": {"stage": 2}},
         "seq_len": 3, "restart": {"step": 1, "ranks": 32}})"},
    {"stale-secondary-shard-after-load", "https://github.com/deepspeedai/DeepSpeed/issues/7606",
     "A load leaves the secondary copy of the weights as it was.",
     "The secondary copy is that of the small tensors, which stage 3 keeps whole on each rank.",
     &plants::kStaleCopy, R"({"config": {"zero_optimization": {"stage": 3}}, "restart": {"step": 1}})"},
    {"catch-all-hides-the-error", "https://github.com/NVIDIA/NeMo-Run/pull/132",
     "A catch-all handler reports any defect as bad input, and drops its origin.", "", &plants::kCatchAll,
     "{}"},
    {"metric-at-end-of-name-ignored", "https://github.com/NVIDIA/NeMo/issues/11057",
     "A metric's value is taken to end at the next letter, so one that ends a checkpoint's name is not read.",
     "", &plants::kLastFieldIgnored, "{}"},
};

void overlay(Json::Value& base, const Json::Value& changes) {
  if (!base.isObject()) {
    base = changes;
    return;
  }
  for (const std::string& key : changes.getMemberNames()) overlay(base[key], changes[key]);
}

}  // namespace

std::span<const Bug> bugs() { return kPlanted; }

const Bug& find_bug(std::string_view name) {
  const auto named = [&](const Bug& bug) { return bug.name == name; };
  if (const auto bug = std::find_if(kPlanted.begin(), kPlanted.end(), named); bug != kPlanted.end())
    return *bug;
  throw InputError(fmt::format("no bug is named \"{}\"; `lockstep repro --list` gives the names", name));
}

Case example_case(const Bug& bug) {
  const std::string origin(bug.name);
  Json::Value json = parse_json(kBaseCase, origin);
  overlay(json, parse_json(bug.example, origin));
  return parse_case(json, origin);
}

}  // namespace lockstep::properties
