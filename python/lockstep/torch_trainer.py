"""A PyTorch loop: one process, DDP, ZeroRedundancyOptimizer or FSDP2, with or without a GradScaler."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lockstep import fsdp, ranks
from lockstep.clipping import Clipping
from lockstep.errors import Refused
from lockstep.groups import Group, kind_of, settings_of, stated_for
from lockstep.hooks import intercept
from lockstep.model import Model, Parameter, has_class
from lockstep.options import Options
from lockstep.trainer import Listener, Piece, Scaling, Take, Trainer, coarsest, type_name

_COMPRESSING_HOOKS = {"bf16_compress": "bf16", "fp16_compress": "fp16"}


def _unwrapped(optimizer: Any) -> Any:
    while has_class(optimizer, "AcceleratedOptimizer", "LightningOptimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise Refused(
            f"the optimizer is {type(optimizer).__name__}; pass a torch.optim.Optimizer or a list of them, "
            "or pass DeepSpeed's engine as the model"
        )
    return optimizer


def _local(optimizer: Any) -> Any:
    """The optimizer that holds this rank's state."""
    return optimizer.optim if has_class(optimizer, "ZeroRedundancyOptimizer") else optimizer


def _pieces(kind: str, parameter: Parameter, tensor: torch.Tensor) -> Iterator[Piece]:
    if fsdp.is_sharded(tensor):
        yield fsdp.piece(kind, parameter, tensor)
    else:
        yield Piece(kind, parameter, tensor, owner=ranks.rank())


class TorchTrainer(Trainer):
    def __init__(self, model: Model, optimizers: Any, options: Options) -> None:
        super().__init__(model, options)
        listed = optimizers if isinstance(optimizers, Sequence) and optimizers else [optimizers]
        self._optimizers = [_unwrapped(optimizer) for optimizer in listed]
        self._clipping = Clipping(self._optimizers)
        self._ddp = next((m for m in model.layers if has_class(m, "DistributedDataParallel")), None)
        self._refuse_other_parallelism()
        self._fsdp = fsdp.Sharding(model)
        self.weight_copies = self._fsdp.replica_count()
        wrapper = " FSDP2" if self._fsdp.modules else " DDP" if self._ddp else ""
        self.producer = f"torch {torch.__version__}{wrapper}"
        self._loss_scale: torch.Tensor | None = None
        self._depth = 0  # A scaler's or a subclass's step calls another step.
        self._skipped: dict[int, Any] = {}  # By optimizer, of those that have taken this update.

    def _refuse_other_parallelism(self) -> None:
        for module in self.model.module.modules():
            if has_class(module, "FullyShardedDataParallel"):
                raise Refused("FSDP1 hides each parameter's gradient; use FSDP2's fully_shard")
            if has_class(module, "DataParallel"):
                raise Refused("DataParallel is not supported; use DistributedDataParallel, or one device")
        if self._ddp and self._ddp.process_group.size() != ranks.count():
            raise Refused("DDP spans only some of the ranks; record a job that is only data-parallel")

    def watch(self, listener: Listener, hooks: ExitStack) -> None:
        for optimizer in self._optimizers:
            hooks.enter_context(optimizer.register_step_pre_hook(lambda *_: self._enter_step(listener)))
            hooks.enter_context(
                optimizer.register_step_post_hook(lambda done, *_: self._leave_step(listener, done, None))
            )
        intercept(hooks, torch.amp.GradScaler, "scale", self._scale)
        intercept(hooks, torch.amp.GradScaler, "step", partial(self._scaler_step, listener))
        for owner in torch.optim.Optimizer, torch.nn.Module:
            intercept(hooks, owner, "zero_grad", partial(self._zero_grad, listener))
        self._clipping.watch(listener, hooks)

    def _zero_grad(
        self, listener: Listener, original: Callable[..., Any], owner: Any, *a: Any, **k: Any
    ) -> Any:
        if not self._skipped and any(owner is ours for ours in self._optimizers + self.model.layers):
            listener.cleared()
        return original(owner, *a, **k)

    def _enter_step(self, listener: Listener) -> None:
        self._depth += 1
        if self._depth == 1 and not self._skipped:
            self._fsdp.require_gradients_seen()
            if self.options.clip is None:
                self._clipping.require_one_norm()
            listener.before_update()

    def _leave_step(self, listener: Listener, optimizer: Any, skipped: Any) -> None:
        self._depth -= 1
        if self._depth > 0 or listener.done:
            return
        if id(optimizer) in self._skipped:
            raise Refused("one optimizer stepped twice before another had stepped; record each on its own")
        self._skipped[id(optimizer)] = skipped
        if len(self._skipped) == len(self._optimizers):
            flags = [flag for flag in self._skipped.values() if flag is not None]
            self._skipped = {}
            listener.after_update(sum(flags) > 0 if flags else None)

    def _scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            self._loss_scale = scaler._get_scale_async()  # get_scale would wait for the device.
        return scaled

    def _scaler_step(
        self, listener: Listener, original: Callable[..., Any], scaler: Any, optimizer: Any, *a: Any, **k: Any
    ) -> Any:
        if not scaler.is_enabled() or _unwrapped(optimizer) not in self._optimizers:
            return original(scaler, optimizer, *a, **k)
        self._enter_step(listener)
        result = original(scaler, optimizer, *a, **k)
        found = sum(scaler._found_inf_per_device(optimizer).values())
        self._leave_step(listener, _unwrapped(optimizer), fsdp.whole(found))
        return result

    def watch_gradients(self, parameters: list[Parameter], take: Take, hooks: ExitStack) -> None:
        self._fsdp.watch_gradients([p for p in parameters if fsdp.is_sharded(p.tensor)], take, hooks)
        super().watch_gradients([p for p in parameters if not fsdp.is_sharded(p.tensor)], take, hooks)

    def groups(self) -> list[Group]:
        given = [(optimizer, group) for optimizer in self._optimizers for group in optimizer.param_groups]
        groups = []
        for (optimizer, group), stated in zip(
            given, stated_for(self.options.groups, len(given)), strict=True
        ):
            if parameters := [self.model.find(p) for p in group["params"] if p.requires_grad]:
                local = _local(optimizer)
                settings = settings_of(kind_of(local, group), local.defaults | group, stated)
                groups.append(Group(parameters, settings, group["lr"]))
        return groups

    def weight(self, parameter: Parameter) -> Iterator[Piece]:
        return _pieces("weight", parameter, parameter.tensor)

    def state(self, groups: list[Group]) -> Iterator[Piece]:
        kinds = {parameter: group.state_kinds for group in groups for parameter in group.parameters}
        for optimizer in self._optimizers:
            for tensor, state in _local(optimizer).state.items():
                parameter = self.model.find(tensor)
                for key, kind in kinds.get(parameter, {}).items():
                    if state.get(key) is None:
                        continue
                    if _local(optimizer) is not optimizer:
                        yield Piece(kind, parameter, state[key])
                    else:
                        yield from (p for p in _pieces(kind, parameter, state[key]) if p.owner == 0)

    def starting_state(self, groups: list[Group]) -> Iterator[Piece]:
        """There is none beyond `state`. State under other names would look lost, and fail."""
        keys = {parameter: group.state_kinds.keys() for group in groups for parameter in group.parameters}
        for optimizer in self._optimizers:
            for tensor, state in _local(optimizer).state.items():
                if state and (missing := keys.get(self.model.find(tensor), set()) - state.keys()):
                    raise Refused(
                        f"the optimizer keeps {sorted(state)} and no {min(missing)}, so a trace cannot start "
                        "from its state; record from the first update"
                    )
        return iter(())

    def scaling(self) -> Scaling:
        if self._skipped:
            raise Refused("a backward pass ran between the steps of two optimizers; record each on its own")
        return Scaling(self._loss_scale)

    def applied_updates(self) -> int:
        states = [state for o in self._optimizers for state in _local(o).state.values() if state]
        local = {int(state["step"]) for state in states if "step" in state}, bool(states)
        every = ranks.exchange(local)
        counts = set().union(*(counts for counts, _ in every))
        if len(counts) > 1:
            raise Refused(
                f"the parameters have taken from {min(counts)} to {max(counts)} updates, as some went "
                "unused, but a trace starts from one count; record from the first update"
            )
        # SGD and Muon keep no count, and their updates depend on none.
        return max(counts, default=max(self.options.skip, int(any(has_state for _, has_state in every))))

    def is_accumulating(self) -> bool:
        gradients = (p.tensor.grad for group in self.groups() for p in group.parameters)
        return any(bool(fsdp.local(gradient).any()) for gradient in gradients if gradient is not None)

    def zeroed(self, groups: list[Group]) -> set[Parameter]:
        return {p for group in groups for p in group.parameters if p.tensor.grad is not None}

    def types(self, autocast: str | None) -> dict[str, str]:
        stored = coarsest(type_name(p.tensor.dtype) for group in self.groups() for p in group.parameters)
        frozen = [p.tensor.dtype for p in self.model.parameters() if p.tensor.dtype.itemsize == 2]
        gathered, sent = self._fsdp.types()
        hooks = [getattr(hook, "__qualname__", "") for hook, _ in getattr(self._ddp, "_comm_hooks", [])]
        sent += [name for prefix, name in _COMPRESSING_HOOKS.items() for h in hooks if h.startswith(prefix)]
        computed = [stored, *gathered, *([autocast] if autocast else [])]
        computed += [type_name(dtype) for dtype in frozen if dtype.is_floating_point]
        # Mixed precision is asked for in order to keep the weights wide.
        master = "fp32" if (autocast or gathered) and stored != "fp64" else stored
        return {
            "compute": coarsest(computed),
            "accumulate": coarsest([stored, *sent] if self._fsdp.modules else [stored]),
            "reduce": coarsest([stored, *sent]),
            "master": master,
            "state": master,
        }

    def header(self) -> dict[str, Any]:
        return {"unused": "skip"}
