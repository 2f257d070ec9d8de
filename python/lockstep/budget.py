"""Decides what a trace holds, so that it stays within a number of bytes."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from lockstep.errors import Refused
from lockstep.groups import Group
from lockstep.model import Parameter

Runs = list[tuple[int, int]]

_SAMPLE_SIZES = (16384, 4096, 1024, 256)
_RUN = 256
_AROUND_EDGE = 16
_MOST_EDGES = 64
_DEFAULT_BYTES = 4 * 2**30
_DEFAULT_LIMIT_BYTES_PER_RANK = 2**30


def format_bytes(size: float) -> str:
    unit, name = next((pair for pair in ((2**30, "GiB"), (2**20, "MiB")) if size >= pair[0]), (2**10, "KiB"))
    return f"{size / unit:.1f} {name}"


def sample(parameter: Parameter, count: int, edges: set[int]) -> Runs:
    """About `count` elements, and those at both ends and around the edges of shards.

    The draws depend only on name and size, so that two traces of one model have most of them in common.
    """
    size = parameter.size
    rng = random.Random(parameter.name)
    starts = [rng.randrange(size - _RUN + 1) for _ in range(count // _RUN)]
    inner = sorted(edges)
    marks = [0, size, *inner[:: len(inner) // _MOST_EDGES + 1]]
    wanted = [(start, start + _RUN) for start in starts]
    wanted += [(max(0, mark - _AROUND_EDGE), min(size, mark + _AROUND_EDGE)) for mark in marks]
    runs: Runs = []
    for begin, end in sorted(wanted):
        if runs and begin <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(end, runs[-1][1])
        else:
            runs.append((begin, end))
    return runs


@dataclass(frozen=True)
class Budget:
    """Bytes. A trace goes beyond `target` only as far as it must to be of use, and never beyond `limit`."""

    target: float
    limit: float

    @staticmethod
    def of(option: float | str | None, ranks: int) -> "Budget":
        if option == "auto":  # A whole Muon matrix comes from every rank, and each holds its own in memory.
            return Budget(_DEFAULT_BYTES, max(_DEFAULT_BYTES, ranks * _DEFAULT_LIMIT_BYTES_PER_RANK))
        size = math.inf if option is None else float(option)
        return Budget(size, size)


@dataclass(frozen=True)
class Plan:
    sampled: dict[Parameter, Runs] = field(default_factory=dict)
    left_out: frozenset[Parameter] = frozenset()  # Muon matrices, which are whole or absent.
    whole_weights: bool = True  # On rank 0, even of sampled parameters.
    frozen_steps: int = 0  # How many step folders hold the frozen weights.

    def count(self, parameter: Parameter) -> int:
        if parameter in self.left_out:
            return 0
        runs = self.sampled.get(parameter)
        return parameter.size if runs is None else sum(end - begin for begin, end in runs)

    def describe(self) -> str:
        if not self.sampled and not self.left_out:
            return "every trained element"
        parts = ["whole weights"] if self.whole_weights else []
        parts += [f"samples of {len(self.sampled)} tensors"] if self.sampled else []
        parts += [f"{len(self.left_out)} Muon matrices left out"] if self.left_out else []
        return ", ".join(parts)


@dataclass(frozen=True)
class Job:
    """What the size of a trace depends on."""

    groups: list[Group]
    frozen: list[Parameter]
    edges: Mapping[str, set[int]]  # Where a shard begins inside a parameter.
    steps: int
    ranks: int
    weight_copies: int
    micro_batches: int

    def _size_of(self, parameter: Parameter, group: Group, count: int, whole_weight: bool) -> int:
        """An upper bound: it takes 16-bit weights to have masters, and their gradients to be widened."""
        stored = int(parameter.tensor.element_size())
        wide = max(stored, 4)
        state = (len(group.state_kinds) + (stored < wide)) * wide * count
        weights = stored * ((parameter.size if whole_weight else count) + (self.weight_copies - 1) * count)
        gradients = self.ranks * self.micro_batches * wide * count
        return (self.steps + 1) * (weights + state) + self.steps * gradients

    def size(self, plan: Plan) -> int:
        frozen = sum(p.size * int(p.tensor.element_size()) for p in self.frozen)
        return plan.frozen_steps * frozen + sum(
            self._size_of(parameter, group, plan.count(parameter), plan.whole_weights)
            for group in self.groups
            for parameter in group.parameters
        )

    def _samples(self) -> Iterator[dict[Parameter, Runs]]:
        """From all elements to few."""
        yield {}
        elementwise = [p for group in self.groups if not group.is_muon for p in group.parameters]
        for count in _SAMPLE_SIZES:
            yield {p: sample(p, count, self.edges.get(p.name, set())) for p in elementwise if p.size > count}

    def _with_muon(self, plan: Plan, budget: float) -> Plan:
        """Takes back the matrices that fit: first those that straddle shards, and one of each shape."""
        matrices = [(p, group) for group in self.groups if group.is_muon for p in group.parameters]
        turn: dict[Parameter, tuple[int, bool, int]] = {}
        seen: dict[tuple[object, ...], int] = {}
        for parameter, _ in matrices:
            straddles = bool(self.edges.get(parameter.name))
            sort = parameter.shape, straddles
            seen[sort] = seen.get(sort, 0) + 1
            turn[parameter] = seen[sort], not straddles, parameter.size
        room = budget - self.size(plan)
        left_out = set(plan.left_out)
        for parameter, group in sorted(matrices, key=lambda pair: turn[pair[0]]):
            if (size := self._size_of(parameter, group, parameter.size, True)) <= room:
                room -= size
                left_out.remove(parameter)
        return replace(plan, left_out=frozenset(left_out))

    def plan(self, budget: Budget, for_model: bool) -> Plan:
        """The fullest plan that fits. Recomputing the model needs all weights whole, frozen ones too."""
        everything = Plan(frozen_steps=self.steps + 1)
        if self.size(everything) <= budget.target:
            return everything
        for sampled in self._samples() if for_model else ():
            if self.size(plan := Plan(sampled, frozen_steps=1)) <= budget.target:
                return plan
        matrices = frozenset(p for group in self.groups if group.is_muon for p in group.parameters)
        for sampled in self._samples():
            plan = Plan(sampled, matrices, whole_weights=False)
            if self.size(plan) <= budget.target:
                fuller = self._with_muon(plan, budget.target)
                if not matrices or fuller.left_out != matrices:
                    return fuller
        smallest = sorted(matrices, key=lambda p: p.size)[:1]
        plan = replace(plan, left_out=matrices.difference(smallest))
        if (least := self.size(plan)) <= budget.limit:
            return plan
        raise Refused(
            f"the smallest useful trace takes {format_bytes(least)}, but the budget is "
            f"{format_bytes(budget.limit)}; pass budget={least}, or fewer steps"
        )
