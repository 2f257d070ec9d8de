"""FSDP2: where its shards lie, and the gathered parameters that get each rank's own gradient."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lockstep import ranks
from lockstep.errors import Refused
from lockstep.hooks import ModuleHook
from lockstep.model import Model, Parameter, has_class
from lockstep.trainer import Piece, Take, type_name


def is_sharded(tensor: Any) -> bool:
    return has_class(tensor, "DTensor")


def local(tensor: Any) -> Any:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Any:
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def _sharded_axes(tensor: Any) -> list[int]:
    """Axes of the device mesh, not of the tensor."""
    return [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]


def piece(kind: str, parameter: Parameter, tensor: Any) -> Piece:
    """Under HSDP, each replica's shards go to the first of its ranks."""
    mesh = tensor.device_mesh
    (axis,) = _sharded_axes(tensor)
    coordinate = list(mesh.get_coordinate())
    index, coordinate[axis] = coordinate[axis], 0
    owner = int(mesh.mesh[tuple(coordinate)])
    if tensor.placements[axis].dim != 0:  # Such a shard is no run of flat elements.
        gathered = whole(tensor)
        return Piece(kind, parameter, gathered if index == 0 else gathered[:0], owner=owner)
    rows = math.ceil(parameter.shape[0] / mesh.size(axis))
    begin = min(index * rows * math.prod(parameter.shape[1:]), parameter.size)
    return Piece(kind, parameter, local(tensor), begin, owner)


class Sharding:
    def __init__(self, model: Model) -> None:
        self.modules = [module for module in model.module.modules() if has_class(module, "FSDPModule")]
        self._slots = {
            unit: [
                (module, key, model.find(tensor))
                for module in unit.modules()
                for key, tensor in module._parameters.items()
                if is_sharded(tensor)
            ]
            for unit in self.modules
        }
        self._unseen: set[Parameter] = set()  # Watched, but not yet gathered.
        self._sharded = [p for p in model.parameters() if is_sharded(p.tensor)]
        for parameter in self._sharded:
            tensor = parameter.tensor
            if (
                not self.modules
                or len(_sharded_axes(tensor)) != 1
                or tensor.device_mesh.size() != ranks.count()
                or "tp" in (tensor.device_mesh.mesh_dim_names or ())
            ):
                raise Refused(
                    f"{parameter.name} is split by tensor, expert or pipeline parallelism; record a job that "
                    "uses only DDP, FSDP2 or ZeRO"
                )

    def replica_count(self) -> int:
        shards = (p.tensor.device_mesh.size(*_sharded_axes(p.tensor)) for p in self._sharded)
        return ranks.count() // int(min(shards, default=1))

    def types(self) -> tuple[list[str], list[str]]:
        """The types that the mixed precision policies ask for: of gathered weights, and of sent gradients."""
        policies = [module._get_fsdp_state()._mp_policy for module in self.modules]
        gathered = [policy.param_dtype for policy in policies]
        sent = [policy.reduce_dtype or policy.param_dtype for policy in policies]
        return [type_name(t) for t in gathered if t], [type_name(t) for t in sent if t]

    def watch_gradients(self, parameters: list[Parameter], take: Take, hooks: ExitStack) -> None:
        """A gathered parameter stands in its module only during forward, and is the same object each time."""
        self._unseen.update(parameters)
        hooks.callback(self._unseen.clear)

        def hook_gathered(unit: Any, _: Any) -> None:
            for module, key, parameter in self._slots[unit]:
                gathered = module._parameters[key]
                if parameter in self._unseen and not is_sharded(gathered) and gathered.requires_grad:
                    self._unseen.remove(parameter)
                    hooks.enter_context(gathered.register_hook(partial(take, parameter)))

        for unit in self.modules if parameters else ():
            hooks.enter_context(
                unit.register_forward_pre_hook(ModuleHook(torch.compiler.disable(hook_gathered)))
            )

    def require_gradients_seen(self) -> None:
        for parameter in self._unseen:
            if parameter.tensor.grad is not None and local(parameter.tensor.grad).any():
                raise Refused(
                    f"{parameter.name} got a gradient without a call of its fully_shard module; call the "
                    "module itself, not one of its methods"
                )


def reshard(model: Any) -> None:
    """A forward pass without a backward pass can leave gathered parameters in the modules."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if has_class(module, "FSDPModule"):
            module.reshard()
