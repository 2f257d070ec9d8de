"""What one rank has copied from the recorded steps. It stays in host memory until the last is over."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lockstep import ranks
from lockstep.budget import Budget, Job, format_bytes
from lockstep.errors import Refused
from lockstep.folder import Folder
from lockstep.groups import changed_setting
from lockstep.host import Host
from lockstep.model import Parameter
from lockstep.passes import Backward
from lockstep.sampler import Part, Sampler
from lockstep.trainer import Piece, Trainer


@dataclass
class Update:
    passes: list[Backward] = field(default_factory=list)
    rates: list[Any] = field(default_factory=list)
    limits: set[float] = field(default_factory=set)  # What the loop asked PyTorch to clip to.
    norms: list[Any] = field(default_factory=list)
    skipped: Any = None
    zeroed: set[Parameter] = field(default_factory=set)
    cleared: tuple[int, int] = 0, 0  # How many passes and norms came before the last zero_grad.

    def has_cleared_overflow(self) -> bool:
        passes = self.passes[: self.cleared[0]]
        return not all(part.values.isfinite().all() for backward in passes for part in backward.gradients)

    def drop_cleared(self) -> None:
        del self.passes[: self.cleared[0]], self.norms[: self.cleared[1]]
        self.cleared = 0, 0


class Capture:
    def __init__(self, trainer: Trainer, host: Host, folder: Folder) -> None:
        """Plans the trace, and takes the state before the first update. All ranks do this together."""
        self.trainer = trainer
        self.groups = trainer.groups()
        options = trainer.options
        applied = trainer.applied_updates()
        self.start_step = applied if options.start_step is None else options.start_step + options.skip
        self._trained = [parameter for group in self.groups for parameter in group.parameters]
        frozen = set(trainer.model.parameters()).difference(self._trained)
        self._frozen = [p for p in trainer.model.parameters() if p in frozen and not p.is_quantised]

        pieces = self._pieces() + list(trainer.starting_state(self.groups) if applied else ())
        edges: dict[str, set[int]] = {}
        for begins in ranks.exchange({(p.parameter.name, p.begin) for p in pieces if p.values.numel()}):
            for name, begin in begins:
                edges.setdefault(name, set()).update({begin} - {0})
        if not all(ranks.exchange(folder.is_visible())):
            raise Refused(f"not every rank sees {folder.path}; name one folder on a shared file system")

        self._accumulation = options.accumulation or trainer.accumulation
        self._job = Job(
            self.groups,
            self._frozen,
            edges,
            options.steps,
            ranks.count(),
            trainer.weight_copies,
            self._accumulation or 1,
        )
        self.model_gap = trainer.model.gap() if options.recompute else "the recorder got recompute=False"
        self._budget = Budget.of(options.budget, ranks.count())
        self.plan = self._job.plan(self._budget, for_model=self.model_gap is None)
        if not (self.model_gap or self.plan.frozen_steps):
            self.model_gap = "the whole weights exceed the recorder's budget"
        self.size = self._job.size(self.plan)
        self._sampler = Sampler(self.plan, host)
        if any(piece.values.is_cuda for piece in pieces):
            host.reserve(self.size if ranks.rank() == 0 else self.size // ranks.count())
        self.states: list[list[Part]] = []
        self.updates = [Update()]  # The last is the one under way.
        self._take_state(pieces)

    def _pieces(self) -> list[Piece]:
        weights = [piece for parameter in self._trained for piece in self.trainer.weight(parameter)]
        return weights + list(self.trainer.state(self.groups))

    def _take_state(self, pieces: list[Piece]) -> None:
        if len(self.states) < self.plan.frozen_steps:
            pieces += [piece for p in self._frozen for piece in self.trainer.weight(p) if piece.owner == 0]
        self.states.append([self._sampler.take(p) for p in pieces if p.parameter not in self.plan.left_out])

    def take_gradient(self, backward: Backward, parameter: Parameter, gradient: torch.Tensor) -> None:
        if gradient.is_sparse:  # SGD rounds the weight once for each repeated index, which no bound covers.
            raise Refused(f"{parameter.name} has a sparse gradient; use sparse=False for the recording")
        if parameter not in self.plan.left_out:
            backward.gradients.append(self._sampler.take(Piece("grad", parameter, gradient)))

    def add(self, backward: Backward) -> None:
        passes = self.updates[-1].passes
        passes.append(backward)
        if len(passes) <= self._job.micro_batches:
            return
        self._job = replace(self._job, micro_batches=len(passes))
        if self._job.size(self.plan) > self._budget.limit:
            raise Refused(
                f"with {len(passes)} backward passes for an update, the trace outgrows its budget of "
                f"{format_bytes(self._budget.limit)}; pass their number as accumulation=, to plan for them"
            )

    def read_groups(self) -> str | None:
        """Takes the settings of the coming update, or says how they differ from those of the earlier ones."""
        groups = self.trainer.groups()
        if [group.parameters for group in groups] != [group.parameters for group in self.groups]:
            raise Refused(
                "the trained parameters changed during the recording; use skip= to start after that"
            )
        if len(self.states) > 1 and (change := changed_setting(self.groups, groups)):
            return change
        self.groups = groups
        return None

    def end_update(self) -> None:
        if not self.updates[-1].passes:
            raise Refused(
                "the optimizer stepped, but no backward pass had reached its parameters; start recording "
                "before the forward pass, and compute gradients with backward, not torch.autograd.grad"
            )
        self._take_state(self._pieces())
        self.updates.append(Update())
