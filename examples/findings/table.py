"""For each finding: a run that is right, and the change that makes it wrong."""

from typing import Any

import torch
from harness import Run
from torch.distributed.fsdp import fully_shard

SGD = {"optimizer.params.lr": 0.05}
ADAM = {"optimizer.type": "AdamW", "optimizer.params.lr": 0.05}
MUON = {"optimizer.type": "Muon", "optimizer.params.lr": 0.05}
BF16 = {"bf16.enabled": True}
FP16 = {"fp16.enabled": True, "fp16.initial_scale_power": 8}
WIDE_SUMS = {"data_types.grad_accum_dtype": "fp32"}
OFFLOAD = {"zero_optimization.offload_optimizer.device": "cpu"}
NOT_FOR_MUON = "bias|lm_head"
TWO_PASSES = {"gradient_accumulation_steps": 2}


def zero(stage: int, **keys: Any) -> dict[str, Any]:
    return {f"zero_optimization.{key}": value for key, value in ({"stage": stage} | keys).items()}


def keys(config: dict[str, Any]) -> dict[str, Any]:
    return {"config": config}


def ddp(**options: Any) -> Any:
    return lambda model, _: torch.nn.parallel.DistributedDataParallel(model, **options)


def fsdp2(model: Any, _: Any) -> Any:
    return fully_shard(
        model, mesh=torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    )


def ask_for_input_gradients(model: Any, _: Any) -> None:
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0].requires_grad_(), *inputs[1:]))


def always(number: int, rank: int) -> bool:
    return True


def in_even_passes(number: int, rank: int) -> bool:
    return number % 2 == 0


def offload_states(engine: Any, _: str) -> None:
    engine.offload_states(pin_memory=False)
    engine.reload_states()


def sync_last(model: Any, is_last: bool) -> Any:
    return None if is_last else model.no_sync()


FINDINGS: dict[str, tuple[Run, dict[str, Any]]] = {
    "fp16-stage0-loss-not-scaled": (Run(SGD | FP16 | zero(1)), keys(zero(0))),
    "bf16-stage0-adam-one-step-ahead": (Run(ADAM | BF16 | zero(1)), keys(zero(0))),
    "stage0-decays-at-start": (
        Run(SGD | BF16 | zero(1) | {"optimizer.params.weight_decay": 1}, steps=1),
        keys(zero(0)),
    ),
    "loss-scale-growth-halves-gradient": (Run(SGD | FP16 | zero(1)), keys({"fp16.loss_scale_window": 1})),
    "muon-clips-the-update": (
        Run(MUON | zero(1) | {"gradient_clipping": 100}),
        keys({"gradient_clipping": 0.01}),
    ),
    "muon-momentum-keeps-old-loss-scale": (
        Run(MUON | FP16 | zero(1), steps=6, frozen=NOT_FOR_MUON),
        keys({"fp16.loss_scale_window": 1}),
    ),
    "muon-fp32-accum-loses-gradients": (
        Run(MUON | BF16 | WIDE_SUMS | zero(2, reduce_bucket_size=1)),
        keys(zero(2, reduce_bucket_size=10**6)),
    ),
    "muon-update-overflows-under-loss-scale": (
        Run(MUON | FP16 | OFFLOAD | zero(3, reduce_scatter=False), frozen=NOT_FOR_MUON, is_faint=True),
        keys({"fp16.loss_scale": 2**17}),
    ),
    "muon-unused-matrix-dtype": (Run(MUON | BF16 | zero(2), spare=((3, 4),)), keys(WIDE_SUMS)),
    "muon-empty-matrix": (Run(MUON, spare=((4, 2),)), {"spare": ((4, 0),)}),
    "zero-group-of-empty-parameters": (
        Run(MUON | zero(1), spare=((2, 4),), frozen="weight"),
        {"spare": ((0, 4),)},
    ),
    "bf16-group-of-empty-parameters": (
        Run(MUON | BF16 | WIDE_SUMS | zero(1), spare=((2, 4),), frozen="weight"),
        {"spare": ((0, 4),)},
    ),
    "zero3-empty-parameter": (Run(SGD | zero(3), ranks=2, spare=((2, 4),)), {"spare": ((0, 4),)}),
    "zero3-empty-parameter-among-others": (
        Run(SGD | zero(3), ranks=2, spare=((2, 4),)),
        {
            "spare": (
                (3, 2),
                (0, 4),
            )
        },
    ),
    "zero3-leaf-reduced-too-early": (
        Run(SGD | zero(3, stage3_module_granularity_threshold=1000), before=ask_for_input_gradients),
        {"before": Run().before},
    ),
    "zero1-overlap-skips-absent-parameter": (
        Run(SGD | TWO_PASSES | zero(1), ranks=2, spare=((3,),), uses_spare=in_even_passes),
        keys(zero(1, overlap_comm=True)),
    ),
    "zero1-overlap-loses-absent-parameter": (
        Run(SGD | TWO_PASSES | OFFLOAD | zero(1), spare=((3,),), uses_spare=in_even_passes),
        keys(zero(1, overlap_comm=True)),
    ),
    "offload-states-frozen-parameter": (Run(ADAM | zero(3), between=offload_states), {"frozen": "first"}),
    "fused-adam-counts-in-last-parameter": (
        Run(ADAM | {"optimizer.params.torch_adam": True}, spare=((0, 4),), uses_spare=in_even_passes),
        keys({"optimizer.params.torch_adam": False}),
    ),
    "ddp-static-graph-no-sync": (
        Run(SGD | TWO_PASSES, before=ddp(), around=sync_last, is_deepspeed=False),
        {"before": ddp(static_graph=True)},
    ),
    "torch-muon-empty-matrix": (
        Run(MUON, spare=((4, 2),), uses_spare=always, before=ddp(), is_deepspeed=False),
        {"spare": ((4, 0),)},
    ),
    "fsdp2-empty-parameter": (
        Run(SGD, ranks=2, spare=((2, 4),), uses_spare=always, before=fsdp2, is_deepspeed=False),
        {"spare": ((0, 4),)},
    ),
    "fsdp2-muon-fewer-rows-than-ranks": (
        Run(MUON, ranks=2, spare=((2, 4),), uses_spare=always, before=fsdp2, is_deepspeed=False),
        {"spare": ((1, 4),)},
    ),
}

# These need an older release.
FIXED: dict[str, tuple[Run, dict[str, Any]]] = {
    "accum-divides-each-output": (Run(SGD | TWO_PASSES), {"returns_logits": True}),
    "muon-reduce-scatter-partial-matrix": (
        Run(MUON | zero(2, reduce_scatter=False), ranks=2),
        keys(zero(2, reduce_scatter=True)),
    ),
    "zero2-accum-keeps-last-microbatch": (Run(SGD | TWO_PASSES | zero(1)), keys(zero(2))),
    "bf16-stage0-phantom-loss-scale": (Run(SGD | BF16 | zero(1)), keys(zero(0))),
}
