#include "common/config/bug_table.h"

namespace lockstep {
namespace {

using R = const DeepSpeedRun&;
using enum Exposure;

constexpr Release kMuon = {0, 17, 6};
constexpr Release kMuonStage3 = {0, 18, 9};
// Runs show how this release differs from 0.19.5, but not which one in between brought each change.
constexpr Release kByRuns = {0, 20, 4};

// `first` is the release that added the faulty code, or the feature. A bug with two ranges has two rows.
// clang-format off
constexpr KnownBug kBugs[] = {
    {"muon-reduce-scatter-partial-matrix", kMuon, {0, 19, 3},
     [](R r) { return r.muon_in_stage_1_or_2() && r.plan.reduce_scatter && r.zero.contiguous_gradients &&
         r.several_ranks(); },
     "Muon with reduce_scatter is silently wrong: a matrix that straddles two partitions is "
     "orthogonalised from "
     "a partly unreduced gradient. Set zero_optimization.reduce_scatter to false"},
    {"muon-off-under-sharded-init", kMuonStage3, kByRuns, [](R r) { return r.muon_in_stage_3(); },
     "no weight qualifies for Muon, so AdamW silently trains them all",
     kConditional, "the model is built under zero.Init, as transformers does in stage 3"},
    {"muon-is-sgd-without-zero", kMuon, kByRuns,
     [](R r) { return r.muon() && (r.stage() == 0 || r.bf16_wrapper()); },
     "Muon silently runs as plain SGD in stage 0, and in stage 1 with bf16 and fp32 accumulation. Use "
     "stage 2"},
    {"muon-is-sgd-with-offload", kMuon, {0, 19, 3},
     [](R r) { return r.muon() && r.stage_1_or_2() && r.offloads() && r.plan.reduce_scatter; },
     "with optimizer offload, Muon silently runs as plain SGD; later releases refuse this config. Turn "
     "offload off"},
    {"muon-is-sgd-with-offload", kMuon, kByRuns,
     [](R r) { return r.muon() && r.stage_1_or_2() && r.offloads() && !r.plan.reduce_scatter; },
     "with optimizer offload, Muon silently runs as plain SGD. Turn offload off"},
    {"muon-is-sgd-without-contiguous-gradients", kMuonStage3, kByRuns,
     [](R r) { return r.muon_in_stage_3() && !r.zero.contiguous_gradients; },
     "in stage 3 without contiguous_gradients, Muon silently runs as plain SGD. Turn them on"},
    {"muon-is-sgd-above-bucket-size", kMuonStage3, kByRuns,
     [](R r) { return r.stage() == 3 && r.orthogonalises() && (r.largest_muon_matrix
                   ? *r.largest_muon_matrix > r.plan.reduce_bucket_size
                   : r.zero.bucket_auto || r.plan.reduce_bucket_size < Plan().reduce_bucket_size); },
     "in stage 3, a matrix larger than reduce_bucket_size silently gets plain SGD. Raise the size",
     kConditional, "a matrix is that large, as feed-forward ones are under \"auto\"; --model settles it",
     ModelTrait::kLargeMatrix},
    {"muon-orthogonalises-each-micro-batch", kMuonStage3, kByRuns,
     [](R r) { return r.stage() == 3 && r.orthogonalises() && r.plan.micro_batches > 1; },
     "stage 3 orthogonalises each micro-batch and sums the results, so the step is silently too large. "
     "Use stage 2"},
    {"muon-clips-the-update", kMuon, kOpen, [](R r) { return r.orthogonalises() && r.recipe.clip > 0; },
     "clipping measures the orthogonalised update and not the gradient, so every step silently shrinks. Set "
     "gradient_clipping to 0"},
    {"muon-clips-the-update", kByRuns, kOpen,
     [](R r) { return r.muon() && r.stage_1_or_2() && r.offloads() && r.recipe.clip > 0; },
     "clipping measures the orthogonalised update and not the gradient, so every step silently shrinks. Set "
     "gradient_clipping to 0"},
    {"muon-momentum-keeps-old-loss-scale", kMuon, kOpen,
     [](R r) { return r.orthogonalises() && r.precision.fp16 && r.recipe.loss_scaling.dynamic; },
     "the momentum is kept loss-scaled and never rescaled, so old gradients silently get the wrong weight. "
     "Use bf16", kConditional, "the loss scale changes"},
    {"muon-fp32-accum-loses-gradients", kByRuns, kOpen,
     [](R r) { return r.muon() && r.sums_wider() && r.plan.reduce_scatter &&
         (r.zero.contiguous_gradients || r.offloads()) &&
         (r.stage() == 2 || (r.stage() == 1 && r.plan.overlap_comm && !r.bf16_wrapper())); },
     "a norm weight, bias or head that precedes a Muon matrix in a bucket silently gets a gradient of zero. "
     "Set reduce_scatter to false"},
    {"muon-update-overflows-under-loss-scale", kByRuns, kOpen,
     [](R r) { return r.muon() && r.stage() == 3 && r.offloads() && r.precision.fp16; },
     "the update is multiplied by the loss scale in 16 bits, so steps are skipped without need. Use bf16",
     kConditional, "the loss scale reaches 65536"},
    {"muon-unused-matrix-dtype", kByRuns, kOpen,
     [](R r) { return r.muon_in_stage_1_or_2() && r.sums_wider(); },
     "Muon fails on a momentum and a gradient of different types", kPossible, "a matrix gets no gradient"},
    {"muon-empty-matrix", kMuon, kOpen, [](R r) { return r.muon(); }, "Muon divides by zero",
     kPossible, "a matrix has no columns", ModelTrait::kEmptyParameter},
    {"muon-update-divided-by-loss-scale", kMuon, kByRuns,
     [](R r) { return r.orthogonalises() && r.precision.fp16 &&
         (r.recipe.loss_scaling.dynamic || r.recipe.loss_scaling.initial != 1); },
     "the orthogonalised update is divided by the loss scale, so the matrices barely move. Use bf16"},
    {"muon-keys-ignored", kMuon, kOpen, [](R r) { return r.muon() && (!r.recipe.groups[0].nesterov ||
         r.recipe.groups[0].ns_steps != 5 || r.recipe.groups[0].shape_factor != ShapeFactor::kOriginal); },
     "nesterov, ns_steps and shape_factor are silently ignored: it runs Nesterov, five steps and the "
     "original factor"},
    {"muon-overflow-poisons-momentum", kMuon, kByRuns,
     [](R r) { return r.orthogonalises() && (r.precision.fp16 || r.precision.bf16); },
     "the momentum takes in a non-finite gradient before the overflow test, and never recovers",
     kPossible, "a gradient overflows once"},
    {"muon-gram-casts-before-normalising", {0, 19, 0}, kOpen,
     [](R r) { return r.orthogonalises() && r.recipe.groups[0].ns_method == NsMethod::kGram; },
     "ns_method gram casts to fp16 before it normalises, which loses entries. Use standard",
     kPossible, "gradient entries lie below 3e-8 or above 65504"},
    {"muon-conv-shape-factor", kMuon, kOpen, [](R r) { return r.orthogonalises() && !r.largest_muon_matrix; },
     "a 4-D weight takes its shape factor from the kernel's height and width",
     kPossible, "the model has convolutions"},

    {"zero2-accum-keeps-last-microbatch", {0, 17, 6}, {0, 18, 3},
     [](R r) { return r.stage() == 2 && !r.offloads() && r.plan.micro_batches > 1; },
     "each micro-batch replaces the running sum, so the update silently uses only the last. Use stage 1 "
     "or 3"},
    {"offload-accum-drops-middle-microbatches", {0, 15, 2}, {0, 19, 0},
     [](R r) { return r.stage() == 2 && r.offloads() && r.plan.micro_batches > 2; },
     "with optimizer offload, the update silently uses only the first and last micro-batch. Turn "
     "offload off"},
    {"pipeline-accum-scaled-per-stage", {0, 18, 3}, {0, 19, 3},
     [](R r) { return r.pipeline && r.plan.micro_batches > 1; },
     "each earlier pipeline stage divides the gradient by gradient_accumulation_steps once more",
     kConditional, "the model has two or more pipeline stages"},
    {"accum-divides-each-output", {0, 18, 3}, {0, 19, 3}, [](R r) { return r.plan.micro_batches > 1; },
     "gradients are silently divided by gradient_accumulation_steps twice",
     kPossible, "the model returns both a loss and its logits, and backward's scale_wrt_gas is left on"},
    {"zero1-fp32-accum-unreduced", {0, 10, 2}, kByRuns,
     [](R r) { return r.stage() == 1 && r.accumulates_in_fp32() &&
         (r.precision.fp16 || (r.precision.bf16 && r.offloads())) && r.several_ranks(); },
     "stage 1 with fp32 accumulation silently updates from each rank's own unreduced gradient. Use "
     "stage 3, or "
     "remove grad_accum_dtype"},
    {"zero2-ignores-accum-dtype", {0, 10, 2}, kOpen,
     [](R r) { return r.stage() == 2 && r.sums_wider() && r.plan.micro_batches > 1; },
     "stage 2 silently sums micro-batches in 16 bits despite grad_accum_dtype. Use stage 3"},
    {"zero3-predivide-not-undone", {0, 9, 4}, kByRuns,
     [](R r) { return r.stage() == 3 && !r.plan.reduce_scatter &&
         r.zero.contiguous_gradients && !r.prescale && r.several_ranks() && r.predivide == r.plan.ranks; },
     "a gradient_predivide_factor equal to the rank count is never multiplied back, so gradients are "
     "silently "
     "too small. Remove it"},
    {"zero2-noncontiguous-unreduced", kEver, kByRuns,
     [](R r) { return r.stage() == 2 && !r.zero.contiguous_gradients && r.several_ranks(); },
     "stage 2 without contiguous_gradients silently reduces nothing", kConditional, "it runs on CPUs"},
    {"cpu-adam-ignores-coupled-decay", kEver, kByRuns, [](R r) { return r.fused_adam() && !r.offloads() &&
         r.recipe.groups[0].optimizer == Optimizer::kAdam && r.recipe.groups[0].weight_decay > 0; },
     "fused Adam silently ignores adam_w_mode false. Set torch_adam", kConditional, "it runs on CPUs"},
    {"accum-mean-of-means", kEver, kOpen, [](R r) { return r.plan.micro_batches > 1 || r.several_ranks(); },
     "micro-batches and ranks weigh equally, whatever their token counts",
     kPossible, "label counts differ and the caller does not rescale the loss"},

    {"clip-coefficient-inverted", {0, 13, 2}, {0, 13, 3},
     [](R r) { return r.stage() == 0 && !r.precision.fp16 && !r.precision.bf16 && r.recipe.clip > 0; },
     "clipping is silently inverted: large gradients pass and small ones are inflated. Use stage 1"},
    {"moe-clips-by-mean-norm", kEver, kOpen,
     [](R r) { return r.stage() == 0 && !r.precision.fp16 && !r.precision.bf16 && r.recipe.clip > 0 &&
         r.several_ranks(); },
     "clipping uses the mean of the ranks' norms, not the norm over all experts",
     kPossible, "the model has expert-parallel layers", ModelTrait::kExperts},
    {"zero1-overflow-flag-not-shared", {0, 17, 1}, {0, 18, 0},
     [](R r) { return r.stage() == 1 && r.precision.fp16 && r.several_ranks(); },
     "after an overflow in one partition, only its owner skips the update, and the ranks part ways. Use "
     "stage 2"},
    {"bf16-stage0-phantom-loss-scale", {0, 17, 6}, {0, 18, 6},
     [](R r) { return r.stage() == 0 && r.precision.bf16 && !r.fused_adam(); },
     "gradients are silently divided by a loss scale that backward never applied, and are never "
     "cleared. Use stage 1"},
    {"bf16-stage0-adam-one-step-ahead", {0, 17, 6}, kOpen,
     [](R r) { return r.stage() == 0 && r.precision.bf16 && has_word("adam adamw", r.optimizer.type); },
     "a step on zero gradients at start-up silently puts Adam's bias correction one update ahead. Use "
     "stage 1"},
    {"stage0-decays-at-start", {0, 17, 6}, kOpen,
     [](R r) { return r.stage() == 0 && (r.precision.bf16 || r.precision.fp16) &&
         r.recipe.groups[0].weight_decay > 0; },
     "a step on zero gradients at start-up silently decays the masters once. Use stage 1",
     kPossible, "the rate times weight_decay is large enough to matter"},
    {"fp16-stage0-loss-not-scaled", {0, 18, 3}, kOpen,
     [](R r) { return r.stage() == 0 && r.precision.fp16 &&
         (r.recipe.loss_scaling.dynamic || r.recipe.loss_scaling.initial != 1); },
     "gradients are silently divided by a loss scale that backward never applied. Use stage 1"},
    {"loss-scale-growth-halves-gradient", kEver, kOpen,
     [](R r) { return r.stage() > 0 && r.precision.fp16 && r.recipe.loss_scaling.dynamic; },
     "the update that doubles the loss scale divides by the new scale, so its gradient is halved",
     kPossible, "loss_scale_window updates pass without an overflow"},
    {"zero3-bf16-overflow-unchecked", kEver, kOpen, [](R r) { return r.stage() == 3 && r.precision.bf16; },
     "stage 3 never tests bf16 gradients for overflow, so NaN reaches the weights",
     kPossible, "a gradient is not finite"},
    {"non-finite-norm-looks-finite", kEver, kOpen, [](R r) { return r.stage() > 0 && !r.precision.fp16; },
     "a non-finite gradient norm is reported as a finite number", kPossible, "a gradient is not finite"},

    {"trailing-empty-parameter", kEver, {0, 19, 6}, [](R r) { return r.stage_1_or_2(); },
     "backward fails to find the owner of an empty tensor",
     kPossible, "a zero-sized parameter is trained", ModelTrait::kEmptyParameter},
    {"zero-group-of-empty-parameters", kEver, kOpen, [](R r) { return r.stage_1_or_2(); },
     "start-up fails with an index error",
     kPossible, "all parameters of a group are zero-sized", ModelTrait::kEmptyParameter},
    {"zero3-empty-parameter", kEver, kOpen, [](R r) { return r.stage() == 3; },
     "forward fails to gather an empty tensor", kPossible, "a parameter is zero-sized",
     ModelTrait::kEmptyParameter},
    {"zero3-leaf-reduced-too-early", {0, 16, 0}, kOpen, [](R r) { return r.stage() == 3 && r.makes_leaves; },
     "a leaf module's gradients are reduced before they exist. Lower stage3_module_granularity_threshold",
     kConditional, "a module whose inputs need no gradient, such as the whole model, becomes a leaf"},
    {"stale-gradient-of-unused-parameter", kEver, kByRuns,
     [](R r) { return r.stage() == 3 || (r.stage_1_or_2() && r.offloads()); },
     "a parameter without a gradient is silently updated from its previous one",
     kPossible, "a parameter is used in only some micro-batches"},
    {"zero1-overlap-skips-absent-parameter", kEver, kOpen,
     [](R r) { return r.stage() == 1 && r.plan.overlap_comm && r.plan.micro_batches > 1; },
     "a gradient is silently left unreduced, or with offload lost. Turn overlap_comm off",
     kPossible, "a parameter is used in an update, but not in its last micro-batch"},
    {"fused-adam-counts-in-last-parameter", kEver, kOpen,
     [](R r) { return r.stage() == 0 && r.fused_adam() && !r.precision.fp16 && !r.precision.bf16; },
     "a group silently takes Adam's step count from its last parameter that has a gradient. Set torch_adam",
     kPossible, "a zero-sized parameter comes last, and only some updates use it",
     ModelTrait::kEmptyParameter},
    {"offload-states-frozen-parameter", {0, 15, 2}, kOpen, [](R r) { return r.stage() == 3; },
     "offload_states runs past the end of a buffer",
     kPossible, "it is called on a model with frozen parameters"},
    {"zero3-idle-expert-hang", kEver, kOpen, [](R r) { return r.stage() == 3 && r.several_ranks(); },
     "the job hangs when an expert gets tokens on only some ranks. Make the expert block a leaf module",
     kPossible, "the model's experts are separate modules", ModelTrait::kExperts},
    {"expert-gradient-scaled-by-ep", kEver, {0, 15, 4},
     [](R r) { return r.stage_1_or_2() && r.several_ranks(); },
     "expert gradients are silently too large by the expert-parallel size",
     kPossible, "the model has expert-parallel layers", ModelTrait::kExperts},
    {"moe-noncontiguous-mixes-experts", kEver, kOpen,
     [](R r) { return r.stage() == 1 && !r.zero.contiguous_gradients && r.several_ranks(); },
     "different experts' gradients are averaged together. Turn contiguous_gradients on",
     kPossible, "the model has expert-parallel layers", ModelTrait::kExperts},
    {"frozen-weight-released-in-recompute", kEver, {0, 19, 3}, [](R r) { return r.stage() == 3; },
     "backward fails on a tensor of size 0",
     kPossible, "a block under non-reentrant checkpointing has a frozen weight"},
    {"export-ties-to-wrong-tensor", {0, 9, 0}, {0, 9, 2}, [](R r) { return r.stage() == 3; },
     "a tied weight is exported as an unrelated parameter",
     kPossible, "a checkpoint with tied weights is consolidated to fp32", ModelTrait::kTiedHead},
    {"shards-merged-in-text-order", kEver, {0, 14, 2},
     [](R r) { return r.stage() > 0 && (r.plan.ranks > 100 || !r.batch.ranks_known); },
     "shards are merged in text order, which silently permutes tensors",
     kPossible, "a checkpoint of more than 100 ranks is made universal"},

    {"padding-summed-into-next-parameter", {0, 14, 3}, {0, 19, 4},
     [](R r) { return r.stage() == 3 && r.zero.all_reduce_fetch && r.several_ranks(); },
     "the padding of a parameter whose size the ranks do not divide is silently added onto the next "
     "one. Turn "
     "stage3_use_all_reduce_for_fetch_params off"},
    {"shard-entirely-in-padding", {0, 10, 0}, {0, 19, 5},
     [](R r) { return r.stage() == 3 && r.zero.secondary_partition_size > 1; },
     "a secondary shard that holds only padding raises an index error",
     kConditional, "a parameter is small enough to leave one"},
    {"stale-secondary-shard-after-load", {0, 10, 0}, {0, 18, 3},
     [](R r) { return r.stage() == 3 && r.zero.secondary_partition_size > 1; },
     "forward silently reads the old weights until the first update",
     kConditional, "weights or a checkpoint are loaded"},

    {"bucket-refilled-during-reduce", kEver, {0, 14, 3},
     [](R r) { return r.overlaps() && r.zero.contiguous_gradients; },
     "a race lets backward refill a bucket that is being reduced, which silently corrupts gradients. "
     "Turn overlap_comm off"},
    {"reduce-buffer-freed-in-flight", kEver, {0, 19, 0}, [](R r) { return r.overlaps(); },
     "a race lets memory be reused while its reduction is queued, which gives NaN. Turn overlap_comm off"},
    {"reduce-waits-on-wrong-stream", {0, 6, 0}, {0, 18, 8},
     [](R r) { return r.stage() == 3 && r.plan.overlap_comm; },
     "the reduction can read a gradient before it is written, which gives NaN",
     kConditional, "backward runs on a stream other than the default, as seen with PyTorch 2.10"},
    {"reduce-waits-on-wrong-stream", kEver, {0, 19, 3},
     [](R r) { return r.overlaps() && r.zero.contiguous_gradients; },
     "the reduction can read a gradient before it is written, which gives NaN",
     kConditional, "backward uses several streams, as under torch.compile"},

    {"zenflow-bookkeeping-bypassed", {0, 18, 3}, {0, 19, 2},
     [](R r) { return r.zero.zenflow && r.stage_1_or_2(); },
     "ZenFlow never resyncs its weights, and the loss turns NaN after the first update_interval"},

    {"sp-gradient-divided-by-sp-size", kEver, {0, 14, 3},
     [](R r) { return r.sequence_parallel && r.stage() == 0; },
     "gradients are silently too small by sequence_parallel_size. Use stage 1"},
    {"zero3-sp-gradient-divided-by-sp-size", kEver, kOpen,
     [](R r) { return r.sequence_parallel && r.stage() == 3 && r.plan.reduce_scatter; },
     "with reduce_scatter, gradients are silently too small by sequence_parallel_size. Turn it off"},
    {"sp-positions-restart-per-shard", {0, 17, 0}, {0, 19, 0}, [](R r) { return r.sequence_parallel; },
     "each shard numbers its positions from 0, so attention is silently wrong",
     kConditional, "batches have no position ids"},
    {"even-heads-taken-for-uneven", {0, 15, 4}, {0, 16, 2}, [](R r) { return r.sequence_parallel; },
     "an assertion about the head count fails",
     kConditional, "sequence_parallel_size divides the heads, but not each rank's share"},
    {"uneven-sequence-not-rejected", kEver, kOpen, [](R r) { return r.sequence_parallel; },
     "the attention output is silently corrupted",
     kConditional, "sequence_parallel_size does not divide the length"},
    {"fpdt-ffn-overwrites-saved-input", {0, 16, 1}, kOpen, [](R r) { return r.sequence_parallel; },
     "backward overwrites an input that the norm still needs",
     kPossible, "the model uses FPDT's chunked feed-forward"},
};
// clang-format on

}  // namespace

std::span<const KnownBug> all_known_bugs() { return kBugs; }

}  // namespace lockstep
