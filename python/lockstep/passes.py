"""Watches forward and backward passes. It copies tensors and reads none, so it never waits for a device."""

import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from lockstep import graph, tokens
from lockstep.errors import Refused
from lockstep.hooks import ModuleHook, intercept
from lockstep.host import Host
from lockstep.model import Model, has_class
from lockstep.sampler import Part
from lockstep.trainer import Scaling, type_name

_ROUTER = re.compile(r"model\.layers\.(\d+)\.mlp\.gate")


@dataclass
class Forward:
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    expert_choices: dict[int, torch.Tensor] = field(default_factory=dict)  # By layer.
    gap: str | None = None


@dataclass(frozen=True)
class Loss:
    """A scalar that the model returned, or that the user named."""

    value: torch.Tensor
    forward: Forward
    is_mean: bool  # The user said so, or it came straight from a mean, whatever num_items_in_batch says.
    weight: Any = None  # The user's.
    count: torch.Tensor | None = None  # Of labels, if it is a cross-entropy.
    is_balanced: bool = False  # It includes the balancing loss of a mixture of experts.


@dataclass
class Mean:
    """A term of the loss that backward started from."""

    is_square: bool
    count: torch.Tensor | None  # Of labels, if it is a cross-entropy.
    slope: torch.Tensor | None = None


@dataclass
class Backward:
    """One micro-batch. Each `slope` is the gradient that arrived at a scalar."""

    root: torch.Tensor | None  # The value that backward started from, if it is a scalar.
    loss_scale: Any
    divisor: int | None
    was_handed: bool
    forward: Forward
    top_slope: torch.Tensor | None = None  # At the root, or at the loss that the framework was handed.
    core_slope: torch.Tensor | None = None  # At the mean or the sum of which that is a constant multiple.
    means: list[Mean] = field(default_factory=list)
    returned: list[tuple[Loss, torch.Tensor]] = field(default_factory=list)
    named: list[tuple[Loss, torch.Tensor]] = field(default_factory=list)
    gradients: list[Part] = field(default_factory=list)


def _returned_loss(output: Any) -> Any:
    if isinstance(output, dict):
        return output.get("loss")
    return (
        output[0] if isinstance(output, tuple) and output and isinstance(output[0], torch.Tensor) else output
    )


class Passes:
    def __init__(self, model: Model, host: Host) -> None:
        self._model = model
        self._host = host
        self._signature = inspect.signature(type(model.base).forward)
        self._device = model.device
        self._forward = Forward()
        self._random_state: list[torch.Tensor] | None = None  # Set during a forward pass.
        self.current: Backward | None = None
        self.autocast: str | None = None

    def watch(
        self,
        hooks: ExitStack,
        before_forward: Callable[[], object],
        before_backward: Callable[[], Scaling],
        after_backward: Callable[[Backward], None],
    ) -> None:
        def enter(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if torch.is_grad_enabled() and self.current is None:
                before_forward()
                self._enter_forward(args, kwargs)

        entry = self._model.entry
        before, after = (ModuleHook(torch.compiler.disable(hook)) for hook in (enter, self._leave_forward))
        hooks.enter_context(entry.register_forward_pre_hook(before, prepend=True, with_kwargs=True))
        hooks.enter_context(entry.register_forward_hook(after, prepend=True))
        intercept(hooks, torch.autograd, "backward", partial(self._backward, before_backward, after_backward))
        for path, module in () if self._model.is_compiled else self._model.module.named_modules():
            if module._parameters and not has_class(module, "ScriptModule"):
                hooks.enter_context(module.register_forward_pre_hook(ModuleHook(self._note_autocast)))
            if self._model.is_causal and (router := _ROUTER.fullmatch(self._model.name_of(path))):
                hook = ModuleHook(partial(self._note_choices, int(router[1])))
                hooks.enter_context(module.register_forward_hook(hook))

    def _note_autocast(self, *_: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        for device in "cpu", self._device.type:
            if torch.is_autocast_enabled(device):
                self.autocast = type_name(torch.get_autocast_dtype(device))

    def _note_choices(self, layer: int, _: Any, __: Any, output: Any) -> None:
        if self._random_state is not None and isinstance(output, tuple) and len(output) == 3:
            self._forward.expert_choices[layer] = self._host.copy(output[2])

    def _generators(self) -> list[torch.Tensor]:
        on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    def _enter_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._note_autocast()
        self._forward = Forward()
        self._random_state = self._generators()
        if not has_class(self._model.base, "PreTrainedModel"):
            return
        given = dict(zip(list(self._signature.parameters)[1:], args, strict=False)) | kwargs
        for name in tokens.ARGUMENTS:
            if isinstance(value := given.get(name), torch.Tensor | int | float):
                self._forward.inputs[name] = self._host.copy(torch.as_tensor(value))
            elif value is not None:
                self._forward.gap = f"{name} is a {type(value).__name__}, not a tensor"
        if given.get("past_key_values") is not None:
            self._forward.gap = "the model got past_key_values"

    def _leave_forward(self, _: Any, __: Any, output: Any) -> None:
        before, self._random_state = self._random_state, None
        if before is None:
            return
        if not all(map(torch.equal, before, self._generators())):
            self._forward.gap = "dropout is active, or the forward pass draws other random numbers"
        # What another model returns may be a sum, or already divided; transformers' loss is known.
        if has_class(self._model.base, "PreTrainedModel") and graph.is_scalar(loss := _returned_loss(output)):
            returned = Loss(
                self._host.copy(loss),
                self._forward,
                graph.is_mean(loss.grad_fn),
                count=self.keep(graph.label_count(loss.grad_fn)),
                is_balanced=getattr(output, "aux_loss", None) is not None,
            )
            self._follow(loss, returned, "returned")

    def name_loss(self, loss: torch.Tensor, weight: Any, labels: torch.Tensor | None, is_mean: bool) -> None:
        if not graph.is_scalar(loss):
            raise Refused(
                "Recording.loss needs the scalar that backward will go through, not a detached copy"
            )
        if labels is not None:
            self._forward.inputs["labels"] = self._host.copy(labels)
        self._follow(loss, Loss(self._host.copy(loss), self._forward, is_mean, self.keep(weight)), "named")

    def keep(self, number: Any) -> Any:
        """A number, or a tensor's present value."""
        return self._host.copy(number) if isinstance(number, torch.Tensor) else number

    def _follow(self, tensor: torch.Tensor, loss: Loss, role: str) -> None:
        # A node's hook runs after those of its output, where DeepSpeed may divide.
        def note(slopes: tuple[torch.Tensor | None, ...]) -> None:
            if self.current is not None and (slope := slopes[index]) is not None:
                getattr(self.current, role).append((loss, self._host.copy(slope)))

        index = tensor.output_nr
        tensor.grad_fn.register_prehook(note)

    def _backward(
        self,
        before: Callable[[], Scaling],
        after: Callable[[Backward], None],
        original: Callable[..., Any],
        tensors: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self.current is not None:  # Reentrant checkpointing, within one micro-batch.
            return original(tensors, *args, **kwargs)
        scaling = before()
        root = tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
        is_scalar = graph.is_scalar(root)
        backward = Backward(
            self._host.copy(root) if is_scalar else None,
            self.keep(scaling.loss_scale),
            scaling.divisor,
            scaling.handed is not None,
            self._forward,
        )

        with ExitStack() as hooks:
            if is_scalar:
                self._watch_slopes(hooks, backward, root if scaling.handed is None else scaling.handed)
            self.current = backward
            try:
                result = original(tensors, *args, **kwargs)
            finally:
                self.current = None
        after(backward)
        return result

    def _watch_slopes(self, hooks: ExitStack, backward: Backward, top: torch.Tensor) -> None:
        def watch(node: Any, owner: object, name: str, index: int = 0) -> None:
            hooks.enter_context(node.register_prehook(lambda at: setattr(owner, name, self.keep(at[index]))))

        watch(top.grad_fn, backward, "top_slope", top.output_nr)
        for node in graph.means(top.grad_fn):
            backward.means.append(Mean(graph.is_mean_square(node), self.keep(graph.label_count(node))))
            watch(node, backward.means[-1], "slope")
        if backward.means:
            watch(graph.unscaled(top.grad_fn), backward, "core_slope")
