"""The context manager that records a training loop."""

import sys
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar

import torch

from lockstep import fsdp, judge, ranks
from lockstep.budget import format_bytes
from lockstep.capture import Capture, Update
from lockstep.deepspeed_trainer import DeepSpeedTrainer
from lockstep.errors import Refused
from lockstep.folder import Folder
from lockstep.host import Host
from lockstep.model import Model, Parameter, has_class
from lockstep.options import Options
from lockstep.passes import Backward, Passes
from lockstep.torch_trainer import TorchTrainer
from lockstep.trainer import Scaling, Trainer
from lockstep.writer import Outcome, Writer


def record(
    trace: judge.StrPath, model: torch.nn.Module, optimizer: Any = None, **options: Any
) -> "Recording":
    """Records the first updates of the loop that runs inside the `with` block, and prints the verdict.

    Every rank enters the block. `model` is what the loop calls, with its wrappers. `optimizer` is one
    optimizer or a list of them; a DeepSpeed engine needs none. `options` are the fields of `Options`.
    """
    return Recording(trace, model, optimizer, Options(**options))


class Recording:
    """`report` is set on rank 0 when the block ends. The object can stand for the trace's path."""

    _open: ClassVar[bool] = False

    def __init__(
        self, trace: judge.StrPath, model: torch.nn.Module, optimizer: Any, options: Options
    ) -> None:
        if not hasattr(torch.nn.utils, "get_total_norm"):
            raise Refused(f"recording needs PyTorch 2.6 or later, but this is {torch.__version__}")
        self.path = Path(trace).absolute()
        self.report: judge.Report | None = None
        self._outcome: Outcome | None = None
        self._options = options
        self._rank, self._rank_count = ranks.rank(), ranks.count()
        self._folder = Folder(self.path)
        fsdp.reshard(model)
        unwrapped = Model(model)
        engine = next((layer for layer in unwrapped.layers if has_class(layer, "DeepSpeedEngine")), None)
        self._trainer: Trainer = (
            DeepSpeedTrainer(unwrapped, engine, options)
            if engine
            else TorchTrainer(unwrapped, optimizer, options)
        )
        if not self._trainer.groups():
            raise Refused("the optimizer has no parameter that requires a gradient")
        if options.check and self._rank == 0:
            judge.binary()
        self._host = Host()
        self._passes = Passes(unwrapped, self._host)
        self._capture: Capture | None = None
        self._watched: set[Parameter] = set()
        self._to_skip = options.skip
        self._was_reached = False  # By the backward pass under way.
        self._hooks = ExitStack()
        self._pass_hooks = ExitStack()  # These go as soon as the last step is recorded.

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def done(self) -> bool:
        """Whether the trace has been written. A loop that runs only to be checked can then stop."""
        return self._outcome is not None

    def loss(
        self, loss: torch.Tensor, *, weight: Any = None, labels: Any = None, is_sum: bool = False
    ) -> torch.Tensor:
        """Names and returns a micro-batch's loss, before any scaling for ranks or accumulation.

        `weight` is the count of items that it is a mean or a sum over, if the update is a mean over all such
        items. `labels` are a language model's, unshifted, if the loop computes the cross-entropy itself.
        """
        if is_sum and weight is None and labels is None:
            raise Refused("a loss that is a sum needs its count of terms; pass weight= or labels=")
        if self.is_recording() and torch.is_grad_enabled():
            self._passes.name_loss(loss, weight, labels, not is_sum)
        return loss

    def grad_norm(self, norm: Any) -> None:
        """Reports the norm before clipping, if the loop clips by code of its own."""
        self.clipped(None, fsdp.whole(norm))

    def discard(self) -> None:
        """Says that the loop throws away its gradients since the last update on purpose, as after a spike."""
        if self._capture:
            self._capture.updates[-1] = Update()

    def __enter__(self) -> "Recording":
        if Recording._open or self.done:
            raise Refused("a recording is already open, or this one was used; make one for each `with` block")
        if self._rank == 0:
            self._folder.clear()
        with ExitStack() as hooks:
            hooks.callback(setattr, Recording, "_open", False)
            Recording._open = True
            hooks.enter_context(self._pass_hooks)
            self._trainer.watch(self, hooks)
            if self._to_skip == 0:
                self._watch_passes()
            self._hooks = hooks.pop_all()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
        if error is None:
            outcome = self._outcome or self._finish()
            if self._options.check and self._rank == 0:
                self._judge(outcome)
        self._capture = None

    def close(self) -> None:
        """Takes all hooks off."""
        self._hooks.close()

    def _judge(self, outcome: Outcome) -> None:
        options = self._options
        slow = ", and recomputing the model in fp64, which recompute=False would spare"
        self._say(f"judging {self.path}{slow if outcome.is_recomputed else ''}")
        self.report = judge.check(self.path, allow=options.allow, require=options.require, html=options.html)
        for hint in outcome.hints if self.report.verdict == "fail" else ():
            self._say(f"hint: {hint}")
        if "micro-batches-unweighted" in self.report.causes:
            self._say('hint: if micro-batches are meant to weigh equally, pass weighting="equal"')
        self._say(f"the report\n{self.report.text.rstrip()}")

    def _say(self, message: str) -> None:
        if self._rank == 0 and not self._options.quiet:
            print(f"lockstep: {message}", file=sys.stderr, flush=True)

    def is_recording(self) -> bool:
        return self._to_skip == 0 and not self.done

    def _watch_passes(self) -> None:
        self._watch_gradients()
        self._passes.watch(self._pass_hooks, self._start, self._before_backward, self._after_backward)

    def _watch_gradients(self) -> None:
        new = [p for group in self._trainer.groups() for p in group.parameters if p not in self._watched]
        self._watched.update(new)
        self._trainer.watch_gradients(new, self._take_gradient, self._pass_hooks)

    def _on_own_device(self) -> AbstractContextManager[Any]:
        """NCCL exchanges objects through the current device, which the loop need not have set."""
        device = self._trainer.model.device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    def _start(self) -> Capture:
        """As late as possible, since the block may load a checkpoint or thaw weights before its loop."""
        if self._capture is None:
            self._watch_gradients()
            with self._on_own_device():
                self._capture = capture = Capture(self._trainer, self._host, self._folder)
            self._say(
                f"recording {self._options.steps} updates to {self.path}: {capture.plan.describe()}, "
                f"about {format_bytes(capture.size)}"
            )
        return self._capture

    def _before_backward(self) -> Scaling:
        capture = self._start()
        is_first = self._options.skip == 0 and not capture.updates[0].passes
        if is_first and self._trainer.is_accumulating():
            raise Refused(
                "gradients from before the recording are waiting for an update; start right after an update "
                "and its zero_grad, or pass skip=1"
            )
        if not (update := capture.updates[-1]).passes:
            update.zeroed = self._trainer.zeroed(capture.groups)
        self._was_reached = False
        return self._trainer.scaling()

    def _take_gradient(self, parameter: Parameter, gradient: torch.Tensor | None) -> None:
        # torch.autograd.grad calls hooks too, outside any backward pass, and accumulates nothing.
        if self._capture and self._passes.current and gradient is not None:
            self._was_reached = True
            self._capture.take_gradient(self._passes.current, parameter, gradient)

    def _after_backward(self, backward: Backward) -> None:
        if self._capture and self._was_reached:
            self._capture.add(backward)

    def cleared(self) -> None:
        if self._capture:
            update = self._capture.updates[-1]
            update.cleared = len(update.passes), len(update.norms)

    def before_update(self) -> None:
        if self.is_recording():
            capture = self._start()
            if change := capture.read_groups():
                self._finish()
                self._say(f"note: the trace ends early, as {change}, and only the rate may change within one")
            else:
                capture.updates[-1].rates = [self._passes.keep(group.rate) for group in capture.groups]

    def clipped(self, limit: float | None, norm: Any) -> None:
        if self._capture:
            update = self._capture.updates[-1]
            update.limits |= {limit} if limit is not None else set()
            update.norms += [self._passes.keep(norm)] if norm is not None else []

    def after_update(self, skipped: Any) -> None:
        if self._to_skip > 0:
            self._to_skip -= 1
            if self._to_skip == 0:
                self._watch_passes()
        elif self._capture:
            self._capture.updates[-1].skipped = self._passes.keep(skipped)
            self._capture.end_update()
            if len(self._capture.states) > self._options.steps:
                self._finish()

    def _finish(self) -> Outcome:
        capture, self._capture = self._capture, None
        self._pass_hooks.close()
        if capture is None or len(capture.states) < 2:
            raise Refused(
                f"the block ended before any update was recorded (skip is {self._options.skip}); the "
                "optimizer that was passed must step inside it"
            )
        if ranks.count() != self._rank_count:
            raise Refused("the process group was destroyed during the recording; do that after the block")
        self._host.wait()
        with self._on_own_device():
            self._outcome = Writer(capture, self._folder, self._passes.autocast).write()
        if self._rank == 0:
            size = format_bytes(self._folder.size())
            self._say(f"recorded {len(capture.states) - 1} updates in {size}, ready for `lockstep check`")
        for note in self._outcome.notes:
            self._say(f"note: {note}")
        return self._outcome
