"""Where each of DeepSpeed's optimizer wrappers keeps a parameter's master and state."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
import torch.distributed as dist

from lockstep import ranks
from lockstep.errors import Refused
from lockstep.model import has_class

# Wrappers that flatten each group: the attributes with its parameters, their buffer, and this rank's master.
_FLAT = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
    "FP16_Optimizer": ("fp16_groups", "fp16_groups_flat", "fp32_groups_flat"),
}


@dataclass(frozen=True)
class Place:
    """`count` flat elements of `tensor`, from `begin` on, lie in `master` from `offset` on.

    The inner optimizer's state for `master` is laid out likewise.
    """

    group: int
    tensor: torch.Tensor
    master: torch.Tensor
    begin: int
    offset: int
    count: int


def stage3_range(tensor: Any) -> tuple[int, int]:
    """The first element of this rank's shard, and its length without padding."""
    length = tensor.ds_tensor.ds_numel
    begin = min(dist.get_rank(tensor.ds_process_group) * length, tensor.ds_numel)
    return begin, min(length, tensor.ds_numel - begin)


def places(wrapper: Any) -> Iterator[Place]:
    """One for each trained parameter, in the optimizer's order. Of replicas, only rank 0's has elements."""
    first = ranks.rank() == 0
    if has_class(wrapper, "DeepSpeedZeroOptimizer_Stage3"):
        yield from _stage3_places(wrapper)
    elif names := next((names for kind, names in _FLAT.items() if has_class(wrapper, kind)), None):
        yield from _flat_places(wrapper, names)
    elif has_class(wrapper, "FP16_UnfusedOptimizer"):
        for group, pair in enumerate(zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)):
            for tensor, master in zip(*pair, strict=True):
                yield Place(group, tensor, master, 0, 0, tensor.numel() * first)
    elif isinstance(wrapper, torch.optim.Optimizer):
        for group, given in enumerate(wrapper.param_groups):
            for tensor in given["params"]:
                if tensor.requires_grad:
                    yield Place(group, tensor, tensor, 0, 0, tensor.numel() * first)
    else:
        raise Refused(f"DeepSpeed's optimizer is a {type(wrapper).__name__}, whose layout is unknown")


def momentum_offset(wrapper: Any, place: Place) -> int:
    """Without offload, stages 1 and 2 keep Muon's momentum of each matrix whole, on each of its owners."""
    if has_class(wrapper, "BF16_Optimizer"):
        raise Refused("Muon's momentum cannot be read under fp32 accumulation; record from the first update")
    if not has_class(wrapper, "DeepSpeedZeroOptimizer") or wrapper.cpu_offload:
        return place.offset
    earlier = takewhile(lambda tensor: tensor is not place.tensor, wrapper.params_in_partition[place.group])
    return int(sum(tensor.numel() for tensor in earlier)) + place.begin


def _stage3_places(wrapper: Any) -> Iterator[Place]:
    for sub_group, tensors in enumerate(wrapper.fp16_groups):
        group = wrapper.sub_group_to_group_id[sub_group]
        offset = 0
        for tensor in tensors:
            begin, count = stage3_range(tensor)
            yield Place(group, tensor, wrapper.fp32_partitioned_groups_flat[sub_group], begin, offset, count)
            offset += tensor.ds_tensor.ds_numel


def _flat_places(wrapper: Any, names: tuple[str, str, str]) -> Iterator[Place]:
    shards = 1 if has_class(wrapper, "FP16_Optimizer") else ranks.count()
    for group, (tensors, flat, master) in enumerate(zip(*(getattr(wrapper, n) for n in names), strict=True)):
        length = flat.numel() // shards
        low = ranks.rank() * length
        for tensor in tensors:
            # Each weight is a view of the buffer, which tells its place under any reordering or padding.
            start = tensor.storage_offset() - flat.storage_offset()
            if tensor.numel() and tensor.untyped_storage().data_ptr() != flat.untyped_storage().data_ptr():
                raise Refused("a weight has left DeepSpeed's flat buffer; cast or move it before initialize")
            begin = max(start, low)
            count = max(0, min(start + tensor.numel(), low + length) - begin)
            yield Place(group, tensor, master, begin - start, begin - low, count)
