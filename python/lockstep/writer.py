"""Turns what the ranks captured into a trace. All ranks do this together, after the last recorded step."""

import math
import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from lockstep import losses, ranks, tokens
from lockstep.capture import Capture, Update
from lockstep.errors import Refused
from lockstep.folder import Folder, Tensors
from lockstep.losses import MicroBatch
from lockstep.model import Parameter
from lockstep.trainer import coarsest


def _scalar(value: Any) -> torch.Tensor:
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def _gradients(batch: MicroBatch, index: int) -> Tensors:
    """Takes them out of the capture. Division widens a 16-bit gradient, unless it is exact."""
    factor = batch.factor if batch.factor and math.isfinite(batch.factor) else 1.0
    tensors: Tensors = {}
    while batch.backward.gradients:
        part = batch.backward.gradients.pop()
        key = part.key.replace("/", f"/{index}/", 1)
        values = part.values.view(part.shape)
        is_exact = factor == 1 or (values.dtype == torch.bfloat16 and math.frexp(factor)[0] == 0.5)
        if not is_exact or key in tensors:
            values = values.to(torch.promote_types(values.dtype, torch.float32))
        if factor != 1:
            values /= factor
        # Under reentrant checkpointing, a shared weight gets its gradient in several terms.
        tensors[key] = values + tensors[key] if key in tensors else values
    return tensors


@dataclass
class _Summary:
    """What the other ranks must know of this one."""

    micro_batches: int = 0
    gap: str | None = None
    has_tokens: bool = True
    has_weights: bool = True
    is_measured: bool = True
    is_weight_due: bool = True
    weights: set[float] = field(default_factory=set)
    factors: list[set[float]] = field(default_factory=list)  # By step.
    stray_factor: float = 1.0
    receivers: list[set[int]] = field(default_factory=list)  # By step.
    refusal: str | None = None


@dataclass
class Outcome:
    is_recomputed: bool
    notes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)  # Worth saying only if the trace fails.


class Writer:
    def __init__(self, capture: Capture, folder: Folder, autocast: str | None) -> None:
        self._capture = capture
        self._folder = folder
        self._autocast = autocast
        self._trainer = capture.trainer
        self._options = capture.trainer.options
        self._updates = capture.updates[:-1]
        self._batches: list[list[MicroBatch]] = []
        self._inputs: list[list[Tensors]] = []

    def write(self) -> Outcome:
        self._drop_overflows()
        summaries = ranks.exchange(self._prepare())
        if refusal := next((s.refusal for s in summaries if s.refusal), None):
            raise Refused(refusal)
        job = self._combined(summaries)
        header = self._header(job)
        try:
            for step, parts in enumerate(self._capture.states):
                senders = [rank for rank, s in enumerate(summaries) if ranks.rank() in s.receivers[step]]
                tensors = self._folder.receive(step, parts, senders)
                if step == 0 and ranks.rank() == 0:
                    tensors |= self._lost_state(tensors)
                if step < len(self._updates):
                    tensors |= self._step_tensors(step, job)
                self._folder.write_step(step, tensors)
                parts.clear()
        except Refused as error:
            refusal = str(error)
        if refusal := next(filter(None, ranks.exchange(refusal)), None):
            raise Refused(refusal)
        if ranks.rank() == 0:
            self._folder.complete(header)
        ranks.exchange(None)  # Any rank may now read the trace.
        return self._outcome(job)

    def _combined(self, summaries: list[_Summary]) -> _Summary:
        by_step = zip(*(s.factors for s in summaries), strict=True)
        is_uneven = any(len(set().union(*on_ranks)) > 1 for on_ranks in by_step)
        is_weighted = is_uneven or any(s.is_weight_due for s in summaries)
        return _Summary(
            micro_batches=max(s.micro_batches for s in summaries),
            gap=next((s.gap for s in summaries if s.gap), None),
            has_tokens=all(s.has_tokens for s in summaries),
            has_weights=is_weighted
            and all(s.has_weights for s in summaries)
            and self._options.weighting == "labels",
            is_measured=all(s.is_measured for s in summaries),
            weights=set().union(*(s.weights for s in summaries)),
            stray_factor=summaries[0].stray_factor,
        )

    def _drop_overflows(self) -> None:
        """A loop may throw away gradients that are not finite, and try the next batch."""
        flags = ranks.exchange([update.has_cleared_overflow() for update in self._updates])
        for update, *on_ranks in zip(self._updates, *flags, strict=True):
            if any(on_ranks) and update.cleared[0] < len(update.passes):
                update.drop_cleared()

    def _prepare(self) -> _Summary:
        model = self._trainer.model
        steps = [update.passes for update in self._updates]
        try:
            self._batches, stray = losses.resolve(steps, model.is_causal, ranks.count())
        except Refused as error:
            return _Summary(refusal=str(error))
        every = [batch for batches in self._batches for batch in batches]
        summary = _Summary(
            micro_batches=max(map(len, steps)),
            gap=self._capture.model_gap or next(filter(None, (b.gap or b.forward.gap for b in every)), None),
            has_weights=all(batch.weight is not None for batch in every),
            is_measured=all(batch.is_measured for batch in every),
            is_weight_due=any(batch.is_weight_due for batch in every),
            weights={batch.weight for batch in every if batch.weight is not None},
            factors=[losses.factors(batches) for batches in self._batches],
            stray_factor=stray,
        )
        self._inputs = [[self._inputs_of(batch, summary) for batch in batches] for batches in self._batches]
        for step, parts in enumerate(self._capture.states):
            self._folder.send(step, parts)
            summary.receivers.append({part.owner for part in parts} - {ranks.rank()})
        return summary

    @staticmethod
    def _inputs_of(batch: MicroBatch, summary: _Summary) -> Tensors:
        tensors: Tensors = {}
        try:
            tensors |= tokens.samples(batch.forward.inputs)
            tensors |= tokens.layout(batch.forward.inputs)
        except tokens.Gap as gap:
            summary.gap = summary.gap or str(gap)
        summary.has_tokens &= bool(tensors)
        return tensors

    def _zeros(self, parameter: Parameter) -> torch.Tensor:
        plan = self._capture.plan
        shape = (plan.count(parameter),) if parameter in plan.sampled else parameter.shape
        return torch.zeros(
            shape, dtype=torch.promote_types(parameter.tensor.dtype, torch.float32), device="cpu"
        )

    def _lost_state(self, tensors: Tensors) -> Tensors:
        """An optimizer that should have state, and has none, goes on from zeros."""
        if self._capture.start_step == 0 or any(key.startswith("state/") for key in tensors):
            return {}
        return {
            f"{kind}/{p.name}": self._zeros(p)
            for group in self._capture.groups
            for p in group.parameters
            for kind in group.state_kinds.values()
            if p not in self._capture.plan.left_out
        }

    def _step_tensors(self, step: int, job: _Summary) -> Tensors:
        batches = self._batches[step]
        tensors = self._update_tensors(self._updates[step])
        for index, batch in enumerate(batches):
            tensors |= _gradients(batch, index)
            if batch.loss is not None:
                tensors[f"loss/{index}"] = _scalar(batch.loss)
            if job.has_weights:
                tensors[f"loss_weight/{index}"] = _scalar(batch.weight)
            if job.has_tokens:
                tensors |= {f"{key}/{index}": t.clone() for key, t in self._inputs[step][index].items()}
                for layer, choices in batch.forward.expert_choices.items():
                    tensors[f"expert_choices/{index}/{layer}"] = choices.long().clone()
        for parameter in self._updates[step].zeroed - self._capture.plan.left_out:
            if not any(f"grad/{index}/{parameter.name}" in tensors for index in range(len(batches))):
                tensors[f"grad/0/{parameter.name}"] = self._zeros(parameter)
        for index in range(len(batches), job.micro_batches):  # A short update, as at the end of an epoch.
            tensors[f"loss_weight/{index}"] = _scalar(0)
            for key in ("input_ids", "labels") if job.has_tokens else ():
                tensors[f"{key}/{index}"] = self._inputs[step][0][key][:0].clone()
        return tensors

    @staticmethod
    def _update_tensors(update: Update) -> Tensors:
        scalars = {
            "grad_norm": update.norms[0] if len(update.norms) == 1 else None,
            "skipped": update.skipped,
            "loss_scale": update.passes[0].loss_scale,
        }
        return {key: _scalar(value) for key, value in scalars.items() if value is not None}

    def _clip(self) -> float:
        for stated in self._options.clip, self._trainer.clip:
            if stated is not None:
                return stated
        limits = set().union(*(update.limits for update in self._updates))
        if len(limits) > 1:
            raise Refused(f"the loop clips to {sorted(limits)}, but a trace has one limit; pass it as clip=")
        return max(limits, default=0.0)

    def _groups(self) -> list[dict[str, Any]]:
        groups = []
        for index, group in enumerate(self._capture.groups):
            rates = group.settings.get("lr", [update.rates[index] for update in self._updates])
            rates = [rates] * len(self._updates) if isinstance(rates, int | float) else rates
            shapes = {p.name: p.shape for p in group.parameters if p not in self._capture.plan.left_out}
            lr = [float(rate) for rate in rates[: len(self._updates)]]
            groups.append(group.settings | {"lr": lr, "parameters": shapes})
        return groups

    def _types(self) -> dict[str, str]:
        types = self._trainer.types(self._autocast)
        on_gpu = self._trainer.model.device.type == "cuda"
        if types["compute"] == "fp32" and on_gpu and torch.backends.cuda.matmul.allow_tf32:
            types["compute"] = "bf16"  # The finest type that TF32 is within, in both range and precision.
        return types | dict(self._options.types)

    def _header(self, job: _Summary) -> dict[str, Any]:
        model, plan = self._trainer.model, self._capture.plan
        types = self._types()
        libraries = [name for name in ("transformers", "peft") if _uses(model.module, name)]
        header = {
            "format": 1,
            "producer": ", ".join(
                [self._trainer.producer, *(f"{name} {sys.modules[name].__version__}" for name in libraries)]
            ),
            "world_size": ranks.count(),
            "steps": len(self._updates),
            "micro_batches": job.micro_batches,
            "start_step": self._capture.start_step,
            "precision": coarsest(types[role] for role in ("compute", "accumulate", "reduce")),
            "clip": self._clip(),
            "groups": self._groups(),
            **self._trainer.header(),
        }
        optional = {
            # transformers computes parts of an fp64 model in fp32, which check allows if no types are stated.
            "types": None if set(types.values()) == {"fp64"} else types,
            "gradient_factor": self._options.gradient_factor,
            "partial": bool(plan.left_out),
            "sampled": {parameter.name: runs for parameter, runs in plan.sampled.items()},
            "model": model.config(),
            "model_gap": job.gap,
            "lora": None if model.gap() else model.lora(),
        }
        return header | {key: value for key, value in optional.items() if value}

    def _outcome(self, job: _Summary) -> Outcome:
        outcome = Outcome(is_recomputed=job.gap is None)
        outcome.hints += {batch.hint for batches in self._batches for batch in batches if batch.hint}
        if any(update.cleared[0] for update in self._updates):
            outcome.hints.append(
                "zero_grad threw away gradients before their update; if that is meant, call Recording.discard"
            )
        if job.stray_factor != 1 and self._options.gradient_factor is None:
            outcome.hints.append(
                f"the loop scales its mean loss by {job.stray_factor:g} times what a mean over ranks and "
                f"micro-batches needs; if that is meant, pass gradient_factor={job.stray_factor:g}"
            )
        if not self._clip() and self._options.clip is None and self._trainer.clip is None:
            outcome.hints.append("no clipping was seen; if the loop clips by code of its own, pass clip=")
        is_split = ranks.count() * job.micro_batches > 1
        if is_split and len(job.weights) > 1 and not job.has_weights and self._options.weighting == "labels":
            outcome.notes.append(
                "micro-batches are taken to weigh equally, though their counts of labels differ; if each "
                "label is meant to weigh the same, pass the count to Recording.loss as weight="
            )
        if is_split and not job.is_measured:
            outcome.notes.append(
                "backward is taken to start from a micro-batch's mean loss, divided by the accumulation; to "
                "check that, or if it is not so, name the loss with Recording.loss"
            )
        return outcome


def _uses(module: torch.nn.Module, package: str) -> bool:
    return any(type(inner).__module__.startswith(f"{package}.") for inner in module.modules())
