"""What all built-in subjects do alike. It is copied into scripts, so it uses nothing of lockstep."""

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import transformers

from lockstep.subjects.case import Case

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def join_ranks(rank: int, ranks: int, file: str, seconds: float) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{file}", timedelta(seconds=seconds), ranks, rank)


def build_model(case: Case, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.for_model(**{**case.model, "hidden_size": 0}, use_cache=False)
    config.hidden_size = case.asked("model.hidden_size")  # Set late, as it need not divide by the heads.
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    if case.setting("lockstep.unused_parameters"):
        for name, shape in case.setting("lockstep.unused_parameters").items():
            model.register_parameter(name, torch.nn.Parameter(torch.empty(shape, dtype=dtype)))
    for name, parameter in model.named_parameters():
        parameter.data.copy_(case.weights[name])
        if case.setting("lockstep.frozen_parameters"):
            parameter.requires_grad_(any(name in group["parameters"] for group in case.groups))
    if case.setting("trainer.spare_use"):
        model.model.norm.register_forward_hook(
            lambda _, __, out: out * (1 + model.spare.sum() / 4).to(out.dtype) if model.uses_spare else out
        )
    if case.setting("trainer.recompute"):
        model.gradient_checkpointing_enable(
            {"use_reentrant": case.setting("trainer.recompute") == "reentrant"}
        )
        model.enable_input_require_grads()
    return model.to(DEVICE).train()


def micro_batches(case: Case, model: Any, step: int, rank: int) -> Iterator[tuple[dict[str, Any], bool]]:
    """The model's arguments, and whether they are the update's last. Its loss is a share of the update's."""
    labels = max(1, int((case.labels[step, ..., 1:] != -100).sum()))
    for index in range(case.asked("micro_batches")):
        if case.setting("trainer.spare_use") == "first_step":
            model.uses_spare = step == 0
        if case.setting("trainer.spare_use") == "even_passes":
            model.uses_spare = (step * case.asked("micro_batches") + index) % 2 == 0
        if case.setting("trainer.spare_use") == "odd_passes":
            model.uses_spare = (step * case.asked("micro_batches") + index) % 2 == 1
        if case.setting("trainer.spare_use") == "first_rank":
            model.uses_spare = rank == 0
        ids, targets = case.input_ids[step, index, rank].to(DEVICE), case.labels[step, index, rank].to(DEVICE)
        batch = {"input_ids": ids, "labels": targets, "num_items_in_batch": labels}
        yield batch, index == case.asked("micro_batches") - 1
