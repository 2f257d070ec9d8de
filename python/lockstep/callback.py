"""Records the Trainer of transformers, and those derived from it."""

from functools import wraps
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from lockstep.errors import Refused
from lockstep.judge import Report, StrPath
from lockstep.options import Options
from lockstep.recording import Recording


def record_trainer(trace: StrPath, trainer: Any, **options: Any) -> "RecordingCallback":
    """Has the coming trainer.train() record its first updates, and print the verdict when it ends."""
    callback = RecordingCallback(trace, trainer, **options)
    trainer.add_callback(callback)
    train = trainer.train

    @wraps(train)
    def train_and_close(*args: Any, **kwargs: Any) -> Any:
        try:
            return train(*args, **kwargs)
        finally:  # Callbacks hear nothing of an exception.
            callback.close()

    trainer.train = train_and_close
    return callback


def _stated_by(args: Any, global_step: int, is_deepspeed: bool) -> dict[str, Any]:
    """The recipe in TrainingArguments. Under DeepSpeed it is in the config, which the Trainer fills in."""
    if is_deepspeed:
        return {}
    stated = {"accumulation": args.gradient_accumulation_steps, "clip": max(args.max_grad_norm or 0, 0)}
    if not args.fp16:  # The Trainer's count includes skipped updates.
        stated["start_step"] = global_step
    if args.bf16 or args.fp16:
        stated["types"] = {"compute": "bf16" if args.bf16 else "fp16", "master": "fp32", "state": "fp32"}
    return stated


class RecordingCallback(TrainerCallback):  # type: ignore[misc]
    """It needs the trainer, as callbacks are not shown DDP's wrapper or DeepSpeed's engine."""

    def __init__(self, trace: StrPath, trainer: Any, **options: Any) -> None:
        Options(**options)
        self.path = Path(trace).absolute()
        self.recording: Recording | None = None
        self._trainer = trainer
        self._options = options

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def report(self) -> Report | None:
        return self.recording.report if self.recording else None

    def close(self) -> None:
        if self.recording:
            self.recording.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.close()  # auto_find_batch_size begins again.
        trainer = self._trainer
        parallelism = getattr(trainer.accelerator, "parallelism_config", None)
        if args.n_gpu > 1 or (parallelism and parallelism.non_data_parallel_size > 1):
            raise Refused(
                "the Trainer uses DataParallel, or tensor, context or sequence parallelism; launch it with "
                "torchrun, and use only DDP, FSDP2 or ZeRO"
            )
        stated = _stated_by(args, state.global_step, trainer.is_deepspeed_enabled)
        types = {**stated.get("types", {}), **self._options.get("types", {})}
        options = Options(**{**stated, **self._options, "types": types})
        self.recording = Recording(self.path, trainer.model_wrapped, trainer.optimizer, options).__enter__()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.recording:
            self.recording.__exit__(None, None, None)
