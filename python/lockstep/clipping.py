"""Watches PyTorch's own functions for clipping."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from lockstep import fsdp
from lockstep.errors import Refused
from lockstep.hooks import intercept
from lockstep.trainer import Listener


def _listed(parameters: Any) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


class Clipping:
    """A loop may also clip another model, or measure one layer's norm. Neither is part of the recipe."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers
        self._order = 2.0
        self._norm: Any = None
        self._covered: set[int] = set()  # The parameters that have been clipped by that norm.
        self._is_piecemeal = False

    def watch(self, listener: Listener, hooks: ExitStack) -> None:
        """clip_grad_norm_ may have been imported by name, so this watches the two functions that it calls."""

        def measure(
            original: Callable[..., Any], tensors: Any, norm_type: float = 2.0, *a: Any, **k: Any
        ) -> Any:
            self._order = float(norm_type)
            return original(tensors, norm_type, *a, **k)

        def clip(
            original: Callable[..., Any], parameters: Any, max_norm: float, total_norm: Any, *a: Any, **k: Any
        ) -> Any:
            parameters = _listed(parameters)
            if listener.is_recording():
                self._clipped(listener, parameters, float(max_norm), total_norm)
            return original(parameters, max_norm, total_norm, *a, **k)

        def clip_values(original: Callable[..., Any], parameters: Any, *a: Any, **k: Any) -> Any:
            parameters = _listed(parameters)
            if listener.is_recording() and not self._due().isdisjoint(map(id, parameters)):
                raise Refused("the loop clips by value, but lockstep can judge only clipping by the L2 norm")
            return original(parameters, *a, **k)

        utils = torch.nn.utils
        for owner, prefix in (utils.clip_grad, "_"), (utils, ""):
            intercept(hooks, owner, f"{prefix}get_total_norm", measure)
            intercept(hooks, owner, f"{prefix}clip_grads_with_norm_", clip)
        intercept(hooks, utils, "clip_grad_value_", clip_values)

    def _due(self) -> set[int]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return {id(p) for group in groups for p in group["params"] if p.grad is not None}

    def _clipped(self, listener: Listener, parameters: list[torch.Tensor], limit: float, norm: Any) -> None:
        due = self._due()
        if due.isdisjoint(map(id, parameters)):
            return
        clips = math.isfinite(limit)
        if self._order != 2:
            if clips:
                raise Refused(
                    f"the loop clips with norm_type={self._order}, but lockstep can judge only the L2 norm"
                )
            return
        if norm is not self._norm:
            self._norm, self._covered = norm, set()
        self._covered.update(map(id, parameters))
        if is_whole := due <= self._covered:
            listener.clipped(limit if clips else None, fsdp.whole(norm))
        if clips:
            self._is_piecemeal = not is_whole

    def require_one_norm(self) -> None:
        if self._is_piecemeal:
            raise Refused(
                "the loop clips some of the trained parameters by a norm of their own, but a trace has one "
                "norm; record each optimizer on its own, or pass clip= if one norm is meant"
            )
