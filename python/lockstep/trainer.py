"""What the recorder needs from a training framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from lockstep.errors import Refused
from lockstep.groups import Group
from lockstep.model import Model, Parameter
from lockstep.options import COARSEST_FIRST, Options

Take = Callable[[Parameter, torch.Tensor], None]

_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}


def type_name(dtype: torch.dtype) -> str:
    if dtype not in _TYPE_NAMES:
        raise Refused(f"the trainer uses {dtype}, but lockstep judges only {', '.join(COARSEST_FIRST)}")
    return _TYPE_NAMES[dtype]


def coarsest(names: Iterable[str]) -> str:
    return min(names, key=COARSEST_FIRST.index)


@dataclass(frozen=True)
class Piece:
    """This rank's part of a parameter's tensor: the flat elements from `begin` on."""

    kind: str  # weight, master or state/<key>.
    parameter: Parameter
    values: torch.Tensor
    begin: int = 0
    owner: int = 0  # The rank whose file holds the whole.


@dataclass(frozen=True)
class Scaling:
    """What the framework was asked to do to the loss of the coming backward pass."""

    loss_scale: Any = None  # A number or a tensor, if there is a loss scaler.
    handed: torch.Tensor | None = None  # The loss, if the framework took it before scaling it.
    divisor: int | None = None  # The framework divides by this, in the loss or further down.


class Listener(Protocol):
    @property
    def done(self) -> bool: ...

    def is_recording(self) -> bool: ...

    def cleared(self) -> None: ...

    def before_update(self) -> None: ...

    def clipped(self, limit: float | None, norm: Any) -> None: ...

    def after_update(self, skipped: Any) -> None: ...


class Trainer(ABC):
    producer: str
    accumulation: int | None = None
    clip: float | None = None  # None if only the loop can tell.
    weight_copies: int  # How many ranks record each weight.

    def __init__(self, model: Model, options: Options) -> None:
        self.model = model
        self.options = options

    @abstractmethod
    def watch(self, listener: Listener, hooks: ExitStack) -> None:
        """Reports each attempted update until `hooks` closes."""

    def watch_gradients(self, parameters: list[Parameter], take: Take, hooks: ExitStack) -> None:
        """Hands over each whole gradient as autograd computes it, before it is accumulated or reduced."""
        for parameter in parameters:
            hooks.enter_context(parameter.tensor.register_hook(partial(take, parameter)))

    @abstractmethod
    def groups(self) -> list[Group]: ...

    @abstractmethod
    def weight(self, parameter: Parameter) -> Iterator[Piece]: ...

    @abstractmethod
    def state(self, groups: list[Group]) -> Iterator[Piece]:
        """Masters and optimizer state. Each element comes from one rank only."""

    def starting_state(self, groups: list[Group]) -> Iterator[Piece]:
        """State that is recorded only if the trace starts in mid-run. The reference then carries it."""
        return iter(())

    @abstractmethod
    def scaling(self) -> Scaling: ...

    @abstractmethod
    def applied_updates(self) -> int: ...

    @abstractmethod
    def is_accumulating(self) -> bool:
        """Whether gradients of earlier backward passes are waiting for an update."""

    def zeroed(self, groups: list[Group]) -> set[Parameter]:
        """Those that start an update with a gradient of zeros, and so are updated even if they go unused."""
        return set()

    @abstractmethod
    def types(self, autocast: str | None) -> dict[str, str]: ...

    @abstractmethod
    def header(self) -> dict[str, Any]:
        """The keys of trace.json that are the framework's own."""
