"""What the user may say about a recording."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lockstep.errors import Refused
from lockstep.judge import StrPath

TYPE_ROLES = ("compute", "accumulate", "reduce", "master", "state")
COARSEST_FIRST = ("bf16", "fp16", "fp32", "fp64")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `record` and `record_trainer`. None means what the trainer was set up with."""

    steps: int = 3
    skip: int = 0  # Updates to let pass first.
    # Bytes, for all ranks and steps together. None records everything.
    budget: float | Literal["auto"] | None = "auto"
    recompute: bool = True  # Losses and gradients, if lockstep knows the model.

    accumulation: int | None = None
    clip: float | None = None
    weighting: Literal["labels", "equal"] = "labels"
    gradient_factor: float | None = None
    start_step: int | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[Mapping[str, Any]] = ()  # For each parameter group, keys that replace the trace's.

    check: bool = True
    allow: Sequence[str] = ()
    require: Sequence[str] = ()
    html: StrPath | None = None
    quiet: bool = False

    def __post_init__(self) -> None:
        for name, least in ("steps", 1), ("skip", 0), ("accumulation", 1), ("start_step", 0):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < least):
                raise Refused(f"{name} is {value!r}, but must be an integer of at least {least}")
        for name in "budget", "clip", "gradient_factor":
            value = getattr(self, name)
            if (name, value) == ("budget", "auto"):
                continue
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise Refused(f"{name} is {value!r}, but must be a number of at least 0")
        if self.weighting not in ("labels", "equal"):
            raise Refused(f"weighting is {self.weighting!r}, but must be 'labels' or 'equal'")
        for role, name in self.types.items():
            if role not in TYPE_ROLES or name not in COARSEST_FIRST:
                raise Refused(f"types has {role!r}: {name!r}, but maps {TYPE_ROLES} to {COARSEST_FIRST}")
