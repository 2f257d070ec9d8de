"""A case, trained by DeepSpeed. It is copied into scripts, so it uses nothing of lockstep."""

import copy
import tempfile
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from lockstep.subjects.case import Case
from lockstep.subjects.loop import DEVICE, DTYPES, build_model, micro_batches

IS_DEEPSPEED = True


def start_engine(case: Case) -> Any:
    if case.setting("optimizer.type") == "Muon":
        torch.compiler.set_stance("force_eager")  # Compiling its update would take a minute for each shape.
    if DEVICE == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Training never calls it.
        # DeepSpeed asks for fp16 instructions, but PyTorch computes fp16 without them.
        get_accelerator().is_fp16_supported = lambda: True
    model = build_model(case, DTYPES[case.asked("types.compute")])
    if case.setting("trainer.sharded_init"):
        deepspeed.init_distributed()
        deepspeed.zero.Init(module=model, config_dict_or_path=copy.deepcopy(case.config))
    named = dict(model.named_parameters())
    trained: list[Any] = [named[name] for group in case.groups for name in group["parameters"]]
    if case.setting("trainer.two_groups"):
        trained = [{"params": part} for part in (trained[::2], trained[1::2]) if part]
    config = copy.deepcopy(case.config)
    return deepspeed.initialize(model=model, model_parameters=trained, config=config)[0]


class Trainer:
    def __init__(self, case: Case) -> None:
        self.model = start_engine(case)

    def step(self, case: Case, step: int) -> tuple[Any, bool]:
        """Returns the gradient's norm if there is one, and whether the update was skipped."""
        engine = self.model
        skips = engine.skipped_steps
        for batch, last in micro_batches(case, engine.module, step, dist.get_rank()):
            if case.setting("trainer.between") == "evaluate":
                engine.eval()
                with torch.no_grad():
                    engine(**batch)
                engine.train()
            if case.setting("trainer.style") == "own_boundary":
                engine.set_gradient_accumulation_boundary(last)
            # The engine takes the mean over ranks and micro-batches, of what is already a share.
            factor = case.asked("world_size") * case.asked("micro_batches")
            engine.backward(engine(**batch).loss * factor)
            if not case.setting("trainer.style") or last:  # Only a managed engine counts the passes.
                engine.step()
        result = engine.get_global_grad_norm() if case.asked("clip") else None, engine.skipped_steps > skips
        if case.setting("trainer.between") == "checkpoint":
            folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
            dist.broadcast_object_list(folder)
            engine.save_checkpoint(folder[0])
            dist.barrier()
            engine.load_checkpoint(folder[0])
        if case.setting("trainer.between") == "offload_states":
            engine.offload_states(pin_memory=DEVICE == "cuda")
            engine.reload_states()
        if case.setting("trainer.between") == "empty_cache":
            engine.empty_partition_cache()
        return result

    def loss_scale(self) -> float:
        optimizer = self.model.optimizer
        return float(getattr(optimizer, "loss_scale_config", optimizer).cur_scale)

    def weights(self) -> dict[str, torch.Tensor]:
        """Whole tensors: the masters where DeepSpeed hands them out."""
        weights = {}
        for name, parameter in self.model.module.named_parameters():
            master = deepspeed.utils.safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
            with deepspeed.zero.GatheredParameters(parameter):
                weights[name] = (parameter if master is None else master).detach().to(DEVICE, copy=True)
        return weights
