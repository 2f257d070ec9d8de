"""The job's ranks. The recorder talks between them only before its first step and after its last."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def _distributed() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def rank() -> int:
    return int(dist.get_rank()) if _distributed() else 0


def count() -> int:
    return int(dist.get_world_size()) if _distributed() else 1


def exchange(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values: list[Any] = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
