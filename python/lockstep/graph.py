"""Reads the top of a loss's autograd graph: the means that it is made of, and how they are added up."""

from collections.abc import Iterator
from typing import Any

import torch

_MEAN_REDUCTION = 1  # at::Reduction::Mean
_SCALING_NODES = ("MulBackward", "DivBackward", "NegBackward", "ToCopyBackward")
_ADDING_NODES = ("AddBackward", "SubBackward")


def is_scalar(value: Any) -> bool:
    """Whether this is one number that backward can go through."""
    return isinstance(value, torch.Tensor) and value.numel() == 1 and value.grad_fn is not None


def _inputs(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


def is_mean(node: Any) -> bool:
    return node.name().startswith("MeanBackward") or getattr(node, "_saved_reduction", 0) == _MEAN_REDUCTION


def is_mean_square(node: Any) -> bool:
    return node.name().startswith("MseLoss") or any(n.name().startswith("Pow") for n in _inputs(node))


def _only_scales(node: Any) -> bool:
    """Many loops take .mean() of a loss that is one number already, and may be a sum."""
    name: str = node.name()
    return name.startswith(_SCALING_NODES) or (
        name.startswith("MeanBackward") and node._saved_self_sym_numel == 1
    )


def unscaled(node: Any) -> Any:
    """The node of which this one is a constant multiple."""
    while _only_scales(node) and len(inputs := _inputs(node)) == 1:
        (node,) = inputs
    return node


def means(top: Any) -> Iterator[Any]:
    """The means among the terms of a weighted sum."""
    waiting, seen = [top], set()
    while waiting:
        if (node := unscaled(waiting.pop())) in seen:
            continue
        seen.add(node)
        if is_mean(node):
            yield node
        elif node.name().startswith(_ADDING_NODES):
            waiting += _inputs(node)


def label_count(node: Any) -> torch.Tensor | None:
    """What a cross-entropy, or a multiple of one, counted: its labels, without those that it ignores."""
    node = unscaled(node)
    # Unpacking what a hook has packed could run a checkpointed forward pass again.
    if getattr(getattr(node, "_raw_saved_total_weight", None), "unpack_hook", True) is not None:
        return None
    return node._saved_total_weight if node._saved_reduction else None
