"""The end of every script: it holds a trainer to plain PyTorch in one process, without lockstep."""

import os
import sys
import tempfile
from typing import Any

import torch

from lockstep.subjects.case import Case
from lockstep.subjects.loop import DEVICE, DTYPES, build_model, join_ranks, micro_batches
from lockstep.subjects.torch_loop import IS_DEEPSPEED, Trainer


def orthogonalise(matrix: torch.Tensor, steps: int, dtype: torch.dtype) -> torch.Tensor:
    rows, columns = matrix.shape[-2:]
    x = (matrix / (matrix.norm(dim=(-2, -1), keepdim=True) + 1e-7)).to(dtype)
    x = x.mT if rows > columns else x
    for _ in range(steps):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.mT if rows > columns else x).double()


class Plain:
    """Takes every rank's micro-batches in turn, and applies the textbook update in fp64."""

    def __init__(self, case: Case, dtype: torch.dtype) -> None:
        self.model, self.dtype, self.applied = build_model(case, dtype), dtype, 0
        self.state: dict[str, Any] = {name: (0, 0, 0) for name in case.weights}

    def direction(self, case: Case, group: Any, name: str, w: torch.Tensor, g: torch.Tensor) -> Any:
        t, m, v = self.state[name]
        decay = group["weight_decay"] * w
        if case.setting("optimizer.type") == "SGD":
            m = group["momentum"] * m + g + decay
            self.state[name] = t + 1, m, v
            return g + decay + group["momentum"] * m if group["nesterov"] else m
        if case.setting("optimizer.type") == "Muon" and group["optimizer"] == "muon":
            m = group["momentum"] * m + (1 - group["momentum"]) * g
            self.state[name] = t + 1, m, v
            u = g.lerp(m, group["momentum"]) if group["nesterov"] else m
            factor = max(1, w.shape[-2] / max(1, w.shape[-1])) ** 0.5
            if case.setting("optimizer.params.shape_factor") == "match_rms_adamw":
                factor = 0.2 * max(w.shape[-2:]) ** 0.5
            dtype = torch.float64 if self.dtype == torch.float64 else torch.bfloat16
            return factor * orthogonalise(u, group["ns_steps"], dtype) + decay
        if case.setting("optimizer.params.adam_w_mode") is False:
            g, decay = g + decay, 0
        b1, b2 = group["betas"]
        t, m, v = self.state[name] = t + 1, b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        if case.setting("optimizer.params.bias_correction", True):
            m, v = m / (1 - b1**t), v / (1 - b2**t)
        return m / (v.sqrt() + group["eps"]) + decay

    def step(self, case: Case, step: int, weights: Any) -> tuple[dict[str, torch.Tensor], float]:
        """The change of each weight, and the gradient's norm."""
        self.model.load_state_dict(weights, strict=False)
        self.model.zero_grad()
        for rank in range(case.asked("world_size")):
            for batch, _ in micro_batches(case, self.model, step, rank):
                (self.model(**batch).loss * case.asked("gradient_factor", 1)).backward()
        gradients = {name: p.grad.double() for name, p in self.model.named_parameters() if p.grad is not None}
        norm = float(torch.cat([g.flatten() for g in gradients.values()]).norm())
        scale = min(1, case.asked("clip") / (norm + 1e-6)) if case.asked("clip") else 1
        changes = {}
        for group in case.groups:
            for name in group["parameters"]:
                if IS_DEEPSPEED or name in gradients:  # PyTorch skips an unused parameter.
                    w = weights[name].double()
                    g = scale * gradients.get(name, 0 * w)
                    changes[name] = -group["lr"][self.applied] * self.direction(case, group, name, w, g)
        self.applied += 1
        return changes, norm


def due_loss_scale(case: Case, skips: list[bool]) -> float:
    """The scale after these updates, by the rule that DeepSpeed documents."""
    scale, patience, clean = case.asked("loss_scaling.initial"), case.asked("loss_scaling.hysteresis"), 0
    for skipped in skips:
        if skipped:
            scale, patience = (scale / 2, 1) if patience == 1 else (scale, patience - 1)
        elif clean > 0 and clean % case.asked("loss_scaling.window") == 0:
            scale, patience = scale * 2, case.asked("loss_scaling.hysteresis")
        elif case.asked("loss_scaling.consecutive_hysteresis"):
            patience = case.asked("loss_scaling.hysteresis")
        clean = 0 if skipped else clean + 1
    return float(scale)


def compare(rank: int, case: Case, file: str) -> None:
    join_ranks(rank, case.asked("world_size"), file, 15)
    # Two plain runs, one exact and one in the case's precision, show what rounding can do.
    exact, rounded = Plain(case, torch.float64), Plain(case, DTYPES[case.asked("precision")])
    trainer: Any = Trainer(case)
    faults, skips, after = [], [], trainer.weights()

    def expect(what: str, actual: Any, due: Any, noise: Any) -> None:
        if not (error := (actual - due).norm()) <= 8 * noise + 1e-3 * due.norm():
            faults.append(
                f"{what} has norm {actual.norm():.4g}, not {due.norm():.4g}, and is off by {error:.3g}"
            )

    for step in range(case.asked("steps")):
        norm, skipped = trainer.step(case, step)
        before, after = after, trainer.weights()
        skips.append(skipped)
        due, due_norm = ({}, 0.0) if skipped else exact.step(case, step, before)
        near, near_norm = ({}, 0.0) if skipped else rounded.step(case, step, before)
        for name, weight in after.items():
            change = weight.double() - before[name].double()
            wanted = due.get(name, 0 * change)
            noise = (wanted - near.get(name, 0)).norm() + torch.finfo(weight.dtype).eps / 8 * weight.norm()
            expect(f"step {step}: the change of {name}", change, wanted, noise)
        if case.asked("clip") and norm is not None and not skipped:
            noise = abs(near_norm - due_norm) + torch.finfo(rounded.dtype).eps * due_norm / 2
            expect(f"step {step}: the gradient", torch.tensor(float(norm)), torch.tensor(due_norm), noise)
        if IS_DEEPSPEED and case.asked("loss_scaling.dynamic"):
            scale, due_scale = torch.tensor([trainer.loss_scale(), due_loss_scale(case, skips)])
            expect(f"step {step}: the loss scale", scale, due_scale, 0)
    print("\n".join(f"rank {rank}, {fault}" for fault in faults[:5]) or f"rank {rank} agrees", flush=True)
    torch.distributed.barrier()
    os._exit(int(bool(faults)))


def main(case: Case) -> None:
    with tempfile.TemporaryDirectory() as folder:
        method = "fork" if DEVICE == "cpu" else "spawn"
        try:
            torch.multiprocessing.start_processes(
                compare, (case, f"{folder}/ranks"), case.asked("world_size"), start_method=method
            )
        except torch.multiprocessing.ProcessExitedException as error:
            sys.exit(str(error))
