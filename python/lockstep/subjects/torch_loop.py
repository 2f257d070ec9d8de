"""A case, trained under DDP or FSDP2. It is copied into scripts, so it uses nothing of lockstep."""

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard

from lockstep.subjects.case import Case
from lockstep.subjects.loop import DEVICE, DTYPES, build_model, micro_batches

IS_DEEPSPEED = False


def replicate(case: Case, model: Any) -> Any:
    unused = bool(case.setting("lockstep.unused_parameters"))
    model = torch.nn.parallel.DistributedDataParallel(
        model, find_unused_parameters=unused, **case.setting("ddp", {})
    )
    if case.setting("communication_data_type") == "bf16":
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    if case.setting("communication_data_type") == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return model


@functools.cache
def device_mesh(*shape: int) -> Any:
    return init_device_mesh(DEVICE, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def shard(case: Case, model: Any) -> Any:
    options = {"mesh": device_mesh(case.asked("world_size"))}
    if case.setting("fsdp2.replicas"):
        replicas = case.setting("fsdp2.replicas")
        options["mesh"] = device_mesh(replicas, case.asked("world_size") // replicas)
    if case.asked("precision") != "fp32":
        types = DTYPES[case.asked("types.compute")], DTYPES[case.asked("types.reduce")]
        options["mp_policy"] = MixedPrecisionPolicy(*types)
    if case.setting("fsdp2.reshard_after_forward") is not None:
        options["reshard_after_forward"] = case.setting("fsdp2.reshard_after_forward")
    if case.setting("fsdp2.offload"):
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    if case.setting("fsdp2.shard_columns"):
        count = options["mesh"].shape[-1]
        options["shard_placement_fn"] = lambda p: Shard(int(p.ndim == 2 and p.shape[1] % count == 0))
    units: list[Any] = []
    if case.setting("fsdp2.units") == "blocks":
        units += [block for layer in model.model.layers for block in (layer.self_attn, layer.mlp)]
    if case.setting("fsdp2.units"):
        units += model.model.layers
    if case.setting("fsdp2.units") == "layers_and_head" and not case.asked("model.tie_word_embeddings"):
        units += [model.model.embed_tokens, [model.model.norm, model.lm_head]]
    for unit in [*units, model]:
        fully_shard(unit, **options)
    if case.setting("trainer.spare_use") == "first_rank" and hasattr(
        model, "set_reduce_scatter_unused_params"
    ):
        model.set_reduce_scatter_unused_params(True)
    for unit in [module for module in model.modules() if hasattr(module, "unshard")]:
        if case.setting("fsdp2.reduction") == "forced_sum":
            unit.set_force_sum_reduction_for_comms(True)
        if case.setting("fsdp2.reduction") == "stated_factor":
            unit.set_gradient_divide_factor(case.asked("world_size"))
        if case.setting("gradient_allreduce_op") == "sum":
            unit.set_gradient_divide_factor(1)
            unit.set_force_sum_reduction_for_comms(DEVICE == "cpu")  # gloo has no scaled sum.
    return model


def make_optimizer(case: Case, model: Any, group: dict[str, Any]) -> Any:
    named = dict(model.named_parameters())
    parameters = [named[name] for name in group["parameters"]]
    keys = "weight_decay", "betas", "eps", "momentum", "nesterov", "ns_steps"
    options = {"lr": group["lr"][0], **{key: group[key] for key in keys if key in group}}
    if case.setting("optimizer.type") == "Muon" and group["optimizer"] == "muon":
        return torch.optim.Muon(parameters, adjust_lr_fn=group["shape_factor"], **options)
    if case.setting("trainer.kernel"):
        options[case.setting("trainer.kernel")] = True
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[group["optimizer"]]
    if case.setting("trainer.zero"):
        views = case.setting("trainer.zero") == "bucket_views"
        return ZeroRedundancyOptimizer(parameters, kind, parameters_as_bucket_view=views, **options)
    return kind(parameters, **options)


class Trainer:
    def __init__(self, case: Case) -> None:
        self.module = build_model(case, torch.float32)
        self.model = (
            shard(case, self.module) if case.setting("trainer.shards") else replicate(case, self.module)
        )
        self.optimizers = [make_optimizer(case, self.module, group) for group in case.groups]
        if case.asked("types.compute") == "fp16":
            window = case.asked("loss_scaling.window") if case.asked("loss_scaling.dynamic") else 1000
            self.scaler = torch.amp.GradScaler(
                DEVICE, case.asked("loss_scaling.initial"), growth_interval=window
            )

    def backward(self, case: Case, batch: dict[str, Any]) -> None:
        if case.asked("types.compute") == "fp32" or case.setting("trainer.shards"):
            loss = self.model(**batch).loss
        else:
            with torch.autocast(DEVICE, DTYPES[case.asked("types.compute")]):
                loss = self.model(**batch).loss
        loss = loss * case.asked("world_size")  # The mean over ranks is of what is already a share.
        (self.scaler.scale(loss) if case.asked("types.compute") == "fp16" else loss).backward()

    def step(self, case: Case, step: int) -> tuple[Any, bool]:
        """Returns the gradient's norm if there is one, and whether the update was skipped."""
        for batch, last in micro_batches(case, self.module, step, dist.get_rank()):
            if case.setting("trainer.between") == "evaluate":
                with torch.no_grad():
                    self.model(**batch)
            if case.setting("trainer.style") == "no_gradient_sync":
                self.model.set_requires_gradient_sync(last)
            if case.setting("trainer.style") == "no_all_reduce":
                self.model.set_requires_all_reduce(last)
            if case.setting("fsdp2.keep_gathered"):
                self.model.set_reshard_after_backward(last)
            if case.setting("trainer.style") == "no_sync":
                with contextlib.nullcontext() if last else self.model.no_sync():
                    self.backward(case, batch)
            else:
                self.backward(case, batch)
        norm, skipped = None, False
        if case.asked("types.compute") == "fp16":
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
        if case.asked("clip"):
            norm = torch.nn.utils.clip_grad_norm_(self.module.parameters(), case.asked("clip"))
        for optimizer in self.optimizers:
            if case.asked("types.compute") == "fp16":
                self.scaler.step(optimizer)
            else:
                optimizer.step()
        if case.asked("types.compute") == "fp16":
            scale = self.scaler.get_scale()
            self.scaler.update()
            skipped = self.scaler.get_scale() < scale
        self.module.zero_grad(set_to_none=not case.setting("trainer.keep_gradients"))
        return norm, skipped

    def weights(self) -> dict[str, torch.Tensor]:
        named = [(name, parameter.detach().to(DEVICE)) for name, parameter in self.module.named_parameters()]
        return {name: p.full_tensor().clone() if isinstance(p, DTensor) else p.clone() for name, p in named}
