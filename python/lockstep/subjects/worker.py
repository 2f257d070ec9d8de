"""One rank's part in one case: train it under the recorder, and say how that ended."""

import dis
import json
import re
import shutil
import tempfile
import traceback
from pathlib import Path

import torch.distributed as dist

import lockstep
from lockstep.subjects.case import Case
from lockstep.subjects.frameworks import load
from lockstep.subjects.pool import place_of
from lockstep.subjects.protocol import Answer

_INSIDE = re.compile(r".*?/((?:deepspeed|torch)/.*)")
# Limits that a framework states only once training has begun.
_LATE_REFUSAL = re.compile(
    r"supported only|is not supported for|does not have a sharding strategy|Cannot use .* with Gloo"
)
_REFUSALS = (ValueError, AssertionError, NotImplementedError, RuntimeError)


def _is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` gave a reason, as opposed to an operation that failed."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    raised = last is not None and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    own_class = type(error).__module__.startswith(("deepspeed", "pydantic"))
    return bool(str(error)) and (own_class or (raised and isinstance(error, _REFUSALS)))


def _crash(error: BaseException) -> Answer:
    traceback.print_exception(error)
    frames = reversed(traceback.extract_tb(error.__traceback__))
    place = place_of([(inside[1], f.name) for f in frames if (inside := _INSIDE.match(f.filename))])
    kind = type(error).__name__
    return {
        "result": "crashed",
        "message": f"{kind}: {error}"[:500],
        "where": f"{kind} in {place or 'the loop'}",
    }


def train(name: str, folder: Path) -> Answer:
    framework = load(name)
    case = Case(folder)
    if reason := framework.adapt(case):
        return {"result": "refused", "message": reason}
    tempfile.tempdir = str(folder)  # lockstep removes it, however the case ends.
    try:
        trainer = framework.loop.Trainer(case)
    except Exception as error:
        return {"result": "refused", "message": str(error)} if _is_deliberate(error) else _crash(error)
    steps, trace = case.asked("steps"), folder / "trace"
    options = {"steps": steps, "budget": None, "check": False, "quiet": True}
    options["gradient_factor"] = case.asked("gradient_factor")
    try:
        with lockstep.record(trace, trainer.model, getattr(trainer, "optimizers", None), **options):
            for step in range(steps):
                trainer.step(case, step)
    except lockstep.Refused as error:
        shutil.rmtree(trace, ignore_errors=True)
        return {"result": "unchecked", "message": f"it cannot be recorded: {error}"}
    except Exception as error:
        if "loss scale already at minimum" in str(error):
            return {"result": "unchecked", "message": "gradients overflow at the smallest loss scale"}
        if _LATE_REFUSAL.search(str(error)) or (
            isinstance(error, NotImplementedError) and _is_deliberate(error)
        ):
            return {"result": "refused", "message": str(error)}
        return _crash(error)
    if case.setting("trainer.spare_use") and dist.get_rank() == 0:
        header = json.loads((trace / "trace.json").read_text())
        header.pop("model", None)  # The spare parameter makes it another model than config.json's.
        (trace / "trace.json").write_text(json.dumps(header))
    getattr(trainer.model, "destroy", lambda: None)()
    # DeepSpeed keeps the group of secondary shards for good.
    return {"result": "done", "spent": bool(case.setting("zero_optimization.zero_hpz_partition_size"))}
