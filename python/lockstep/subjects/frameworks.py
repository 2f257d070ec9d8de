"""What each built-in subject can express, in the terms of a greeting."""

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lockstep.subjects.case import Case
from lockstep.subjects.loop import DEVICE

Features = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Framework:
    title: str
    loop: Any  # The module that has its Trainer.
    features: Features
    adapt: Callable[[Case], str | None]  # Completes a case's config, or says why it cannot be expressed.
    prepare: Callable[[], None] = lambda: None


def _drawn(names: str) -> Features:
    return {name: {} for name in names.split()}


def _own(key: str, values: str, needs: str = "") -> dict[str, str]:
    return {"key": key, "values": values, "needs": needs}


def _switch(key: str, needs: str = "", odds: int = 5, to: str = "true") -> dict[str, str]:
    return _own(key, f"~default:{odds} {to}:1", needs)


_HAS_LAYERS = "layers=1|2|3"
_ACCUMULATES = "accumulation=2|3|4-5"
_FOR_ALL: Features = {
    "ranks": {"only": "|".join("1234"[: torch.cuda.device_count() or None])},
    "family": {"only": "llama|mistral|qwen2|qwen3"},
    "precision": {"only": "fp32|bf16|fp16"},
    **_drawn(
        "tied attention_bias mlp_bias accumulation wire_type loss_scale scale_window optimizer clipping"
    ),
    **_drawn("decay betas epsilon momentum adam_rate frozen frozen_in_layers unused masks"),
    "checkpointing": _own("trainer.recompute", "~off:10 plain:1 reentrant:1", _HAS_LAYERS),
}


def _spare_use(more: str = "") -> dict[str, str]:
    values = f"~never:1 first_step:1 even_passes:1 odd_passes:1 {more}".strip()
    return _own("trainer.spare_use", values, "unused=vector|empty|matrix")


_FOR_TORCH: Features = {
    **_FOR_ALL,
    **_drawn("ns_steps shape_factor"),
    "nesterov": {"needs": "momentum=0.5-0.95"},
    "kernel": _own("trainer.kernel", "~default:6 foreach:1 fused:1"),
    "spare_use": _spare_use("first_rank:1"),
    "keep_gradients": _switch("trainer.keep_gradients", "unused=none"),
    "between": _own("trainer.between", "~nothing:6 evaluate:1"),
}

_DDP: Features = {
    **_FOR_TORCH,
    "checkpointing": _own("trainer.recompute", "~off:10 plain:1", _HAS_LAYERS),
    # DDP documents that it cannot search for unused parameters then.
    "reentrant": _switch("trainer.recompute", "checkpointing=off,unused=none", odds=10, to="reentrant"),
    "style": _own("trainer.style", "~always_sync:1 no_sync:2", _ACCUMULATES),
    "bucket": _own("ddp.bucket_cap_mb", "~one:2 small=0.0001,0.0005,0.00001:3"),
    "bucket_views": _switch("ddp.gradient_as_bucket_view", odds=1),
    "static_graph": _switch("ddp.static_graph", "unused=none"),
    "skip_unused": _switch("ddp.skip_all_reduce_unused_params", "spare_use=never", odds=1),
    "zero": _own("trainer.zero", "~off:4 on:1 bucket_views:1"),
}

_FSDP2: Features = {
    **_FOR_TORCH,
    **_drawn("reduction"),
    "unused": {"only": "none|vector|matrix"},
    # DTensor takes milliseconds for each operation on a shape that is new to it, so there are few.
    "hidden": {"values": "4:1 5:1"},
    "vocabulary": {"values": "5:3 8:1"},
    "feed_forward": {"values": "4:2 7:2 1:1"},
    "head_size": {"only": "2"},
    "kv_heads": {"only": "1|2"},
    "query_group": {"only": "1|2"},
    # Rare, since each crash costs the ranks their warm caches.
    "empty": _own("lockstep.unused_parameters", '~none:8 empty={"spare":[0,4]}:1', "unused=vector"),
    "units": _own("fsdp2.units", "~root:1 layers:3 blocks:1 layers_and_head:1"),
    "replicas": _own("fsdp2.replicas", "~none:2 2:1 1:0.3", "ranks=2|4"),
    "style": _own("trainer.style", "~always_sync:1 no_gradient_sync:2 no_all_reduce:1", _ACCUMULATES),
    "after_forward": _own("fsdp2.reshard_after_forward", "~default:2 true:1 false:1"),
    "partial_reshard": _switch("fsdp2.reshard_after_forward", "ranks=4,replicas=none", odds=1, to="2"),
    "keep_gathered": _switch("fsdp2.keep_gathered", _ACCUMULATES, odds=3),
    "shard_columns": _switch("fsdp2.shard_columns"),
    "host_offload": _switch("fsdp2.offload", odds=8),
    "division": _own("fsdp2.reduction", "~default:4 forced_sum:1 stated_factor:1", "reduction=mean"),
}

_ZERO = "zero_optimization."
_DEEPSPEED: Features = {
    **_FOR_ALL,
    **_drawn("stage overlap reduce_scatter round_robin persistence prefetch masters"),
    **_drawn("hysteresis consecutive ns_method scheduler warmup ramp floor total_steps batch_keys"),
    **_drawn("offload weight_offload"),
    "nesterov": {"needs": "optimizer=SGD,momentum=0.5-0.95"},
    "bias_correction": {"needs": "optimizer=AdamW|Adam"},
    "state_type": {"needs": "masters=narrow"},
    # The next three keep clear of what the newest release refuses.
    "bucket": _own(_ZERO + "reduce_bucket_size", "~one:4 alone=1:1 many=33,70,120,auto:4 few=200,300:2"),
    "summed": _switch("gradient_allreduce_op", "stage=0|1|2", odds=12, to="sum"),
    "muon_scatter": _own(_ZERO + "reduce_scatter", "false:1", "stage=3,optimizer=Muon"),
    "wide_sums": _switch("data_types.grad_accum_dtype", "precision=bf16|fp16,stage=1|2|3", odds=2, to="fp32"),
    "gather_size": _own(_ZERO + "allgather_bucket_size", "~one:4 several=2,38,100:2", "stage=1|2"),
    "contiguous": _switch(_ZERO + "contiguous_gradients", "stage=1|2|3", to="false"),
    "owner_reduce": _switch(_ZERO + "use_multi_rank_bucket_allreduce", "stage=1|2", to="false"),
    "alignment": _switch(_ZERO + "parameter_alignment", "stage=1|2"),
    "retained_sums": _switch(
        _ZERO + "retain_gpu_grad_partition_until_step", "offload=host,wide_sums=fp32", 1
    ),
    "prescale": _switch("prescale_gradients", "reduce_scatter=false", odds=3),
    "predivide": _own("gradient_predivide_factor", "~1:3 2:1 3,4:1", "reduce_scatter=false"),
    "sub_groups": _own(_ZERO + "sub_group_size", "~one:2 several=1,20,60:1", "stage=3"),
    "live_limit": _own(_ZERO + "stage3_max_live_parameters", "~none:3 low=0,50:1", "stage=3"),
    "reuse_distance": _own(_ZERO + "stage3_max_reuse_distance", "~far:2 near=0,50:1", "stage=3"),
    "all_reduce_fetch": _switch(_ZERO + "stage3_use_all_reduce_for_fetch_params", "stage=3"),
    "sequential_gather": _switch(_ZERO + "stage3_allgather_sequential", "stage=3"),
    "granularity": _own(_ZERO + "stage3_module_granularity_threshold", "~off:5 on=20,1000:1", "stage=3"),
    "secondary_shards": _switch(_ZERO + "zero_hpz_partition_size", "stage=3,ranks=2|4", odds=3, to="2"),
    "leaves": _own(
        _ZERO + "leaf_module.name_suffixes", '~none:6 mlp=["mlp"]:1 layer=["layers.0"]:1', "stage=3"
    ),
    "persistence_limit": _switch(_ZERO + "stage3_model_persistence_threshold", "stage=3", to="20"),
    "no_norm": _switch(_ZERO + "compute_grad_norm", "stage=1|2,clipping=off", odds=3, to="false"),
    "no_overflow_test": _switch("bf16.check_grad_overflow", "precision=bf16", to="false"),
    "plain_linear": _switch(_ZERO + "memory_efficient_linear", "stage=3", to="false"),
    "sharded_init": _switch("trainer.sharded_init", "stage=3", odds=2),
    "partial_offload": _own(
        _ZERO + "offload_optimizer.ratio",
        "~all:2 part=0.5,0.3:1",
        "stage=3,offload=host,optimizer=AdamW|Adam",
    ),
    "momentum_in_memory": _switch(_ZERO + "save_muon_momentum_buffer_in_memory", "stage=3,optimizer=Muon", 3),
    "immediate_sums": _switch("bf16.immediate_grad_update", "precision=bf16", odds=3),
    "torch_adam": _switch("optimizer.params.torch_adam", "optimizer=AdamW|Adam,bias_correction=true", odds=3),
    "autocast": _own("trainer.autocast", "~off:6 bfloat16:1", "precision=fp32|bf16"),
    "two_groups": _switch("trainer.two_groups", odds=3),
    "style": _own("trainer.style", "~managed:5 own_boundary:2 unmanaged:2", _ACCUMULATES),
    "spare_use": _spare_use(),
    "between": _own("trainer.between", "~nothing:12 evaluate:2 checkpoint:2"),
    "between_in_3": _own(
        "trainer.between", "~nothing:10 offload_states:1 empty_cache:1", "stage=3,between=nothing"
    ),
}


def _inexpressible(case: Case) -> str | None:
    if case.asked("types.compute") == "fp64":
        return "the built-in subjects do not train in fp64"
    if case.asked("zenflow") or case.setting("sequence_parallel_size", 1) > 1:
        return "the built-in subjects have no ZenFlow or sequence parallelism"
    if any(".experts." in name for name in case.weights):
        return "the built-in subjects take no model with experts"
    return None


def _adapt_for_torch(shards: bool, case: Case) -> str | None:
    case.config.setdefault("trainer", {})["shards"] = shards
    if case.setting("scheduler") or not all(group.get("bias_correction", True) for group in case.groups):
        return "this subject has no schedules, and always corrects Adam's bias"
    if case.asked("gradient_factor") and not shards:
        return "DDP takes the mean over ranks"
    if case.asked("types.compute") == "fp16" and len(case.groups) > 1:
        return "a GradScaler skips each optimizer apart, and Muon takes two"
    return _inexpressible(case)


def _adapt_for_deepspeed(case: Case) -> str | None:
    """Every release gets the same cases, so that they can share a baseline. Older ones lack some keys."""
    from deepspeed.runtime import constants, precision_config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    config = case.config
    fields = DeepSpeedZeroConfig.model_fields
    known = {*fields, *(field.alias for field in fields.values())}
    zero = config["zero_optimization"] = {k: v for k, v in case.setting(_ZERO[:-1], {}).items() if k in known}
    for part in "offload_optimizer", "offload_param":
        if zero.get(part, {}).get("device") == "nvme":
            zero[part]["device"] = "cpu"
    if case.setting("optimizer.type") in ("SGD", "Muon") and zero.get("stage"):
        config["zero_allow_untested_optimizer"] = True
    if case.setting("trainer.autocast"):
        config["torch_autocast"] = {"enabled": True, "dtype": case.setting("trainer.autocast")}
    if case.setting("trainer.style") == "unmanaged":
        config["managed_gradient_accumulation"] = False
        if not hasattr(constants, "MANAGED_GRADIENT_ACCUMULATION"):
            return "this release has no managed_gradient_accumulation"
    if case.asked("gradient_factor") and not hasattr(constants, "GRADIENT_ALLREDUCE_OP"):
        return "this release has no gradient_allreduce_op"
    if set(case.setting("bf16", {})) - set(precision_config.DeepSpeedBF16Config.model_fields):
        return "this release lacks a key of the bf16 section"
    return _inexpressible(case)


def _prepare_deepspeed() -> None:
    """Builds its kernels, which takes minutes the first time, and must not count as a hang."""
    import deepspeed

    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Or Muon's module would import the whole compiler.
    with contextlib.suppress(ImportError):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.op_builder.FusedAdamBuilder().load(verbose=False)
    deepspeed.ops.op_builder.CPUAdamBuilder().load(verbose=False)


@functools.cache
def load(name: str) -> Framework:
    below = f"torch {torch.__version__}, on {DEVICE}"
    if name == "deepspeed":
        import cpuinfo

        # Each CPU Adam asks for this, which takes a second and a new process.
        cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
        cpuinfo.get_cpu_info()
        loop = importlib.import_module("lockstep.subjects.deepspeed_loop")
        title = f"deepspeed {loop.deepspeed.__version__}, {below}"
        return Framework(title, loop, _DEEPSPEED, _adapt_for_deepspeed, _prepare_deepspeed)
    loop = importlib.import_module("lockstep.subjects.torch_loop")
    shards = name == "fsdp2"
    adapt = functools.partial(_adapt_for_torch, shards)
    return Framework(f"{name.upper()}, {below}", loop, _FSDP2 if shards else _DDP, adapt)
