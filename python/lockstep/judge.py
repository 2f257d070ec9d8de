"""Runs the lockstep binary, which does all the judging."""

import importlib.metadata
import json
import os
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.errors import Refused

StrPath = str | os.PathLike[str]

_VERDICTS = {0: "pass", 1: "fail", 3: "unchecked"}
_REFUSED = 2


def binary() -> Path:
    """The binary that LOCKSTEP_BINARY names, or else the one installed with this package, or on PATH."""
    if named := os.environ.get("LOCKSTEP_BINARY"):
        if not (found := shutil.which(named)):
            raise Refused(f"LOCKSTEP_BINARY is {named}, which is not a program")
        return Path(found)
    for distribution in importlib.metadata.distributions(name="lockstep"):
        for file in distribution.files or []:
            if file.parts[-2:] == ("bin", "lockstep"):
                return Path(str(file.locate())).resolve()
    if not (found := shutil.which("lockstep")):
        raise Refused("the lockstep binary is not on PATH; install it with pip, or set LOCKSTEP_BINARY")
    return Path(found)


@dataclass(frozen=True)
class Report:
    """A verdict of pass, fail or unchecked, with the binary's report as text and as JSON."""

    verdict: str
    text: str
    json: dict[str, Any]

    @property
    def causes(self) -> set[str]:
        """The causes that the findings name."""
        return {finding["cause"] for finding in self.json.get("findings", []) if finding.get("cause")}


def _run(arguments: list[StrPath], html: StrPath | None) -> Report:
    command = [binary(), *arguments, "--json", *(["--html", html] if html else [])]
    environment = dict(os.environ)
    if "TORCHELASTIC_RUN_ID" in environment:  # torchrun gives each rank one thread, but only one rank judges.
        environment.pop("OMP_NUM_THREADS", None)
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False, env=environment)
    if done.returncode == _REFUSED and done.stdout:
        raise Refused(json.loads(done.stdout)["error"])
    if done.returncode not in _VERDICTS:
        raise RuntimeError(f"lockstep ended with status {done.returncode}: {done.stdout}")
    report = json.loads(done.stdout)
    return Report(_VERDICTS[done.returncode], report["text"], report)


def _repeated(option: str, values: str | Iterable[str]) -> list[str]:
    return [f"{option}={value}" for value in ([values] if isinstance(values, str) else values)]


def check(
    trace: StrPath, *, allow: Iterable[str] = (), require: Iterable[str] = (), html: StrPath | None = None
) -> Report:
    """Judges a trace, as `lockstep check` does."""
    options = _repeated("--allow", allow) + _repeated("--require", require)
    return _run(["check", Path(trace).absolute(), *options], html)


def diff(first: StrPath, second: StrPath, *, html: StrPath | None = None) -> Report:
    """Finds where two traces first part ways, as `lockstep diff` does."""
    return _run(["diff", Path(first).absolute(), Path(second).absolute()], html)


def assert_passes(trace: StrPath, *, allow: Iterable[str] = (), require: Iterable[str] = ()) -> Report:
    """Fails a test, with the report as its message, unless the verdict is pass."""
    __tracebackhide__ = True
    report = check(trace, allow=allow, require=require)
    if report.verdict != "pass":
        raise AssertionError(f"lockstep's verdict on {trace} is {report.verdict}\n{report.text}")
    return report
