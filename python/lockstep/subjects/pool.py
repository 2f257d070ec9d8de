"""Ranks that stay up between cases, and the ways in which a case can end on them."""

import faulthandler
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from lockstep.subjects.loop import DEVICE, join_ranks
from lockstep.subjects.protocol import Answer

# Forked ranks start in milliseconds, with everything imported. CUDA does not survive a fork.
CONTEXT: Any = multiprocessing.get_context("fork" if DEVICE == "cpu" else "spawn")

_NEVER_SECONDS = 86400  # lockstep has the deadline.
_STILL_SECONDS = 2
_CASES_PER_POOL = 1000  # Frameworks leak hooks and groups.
_FRAME = re.compile(r'File ".*?/((?:deepspeed|torch)/[^"]*)", line \d+ in (\S+)')
_COLLECTIVES = (
    "deepspeed/comm/",
    "deepspeed/utils/nvtx",
    "torch/distributed/distributed_c10d",
    "torch/distributed/c10d",
)


def place_of(frames: list[tuple[str, str]]) -> str:
    """The innermost of a framework's frames that says something. Lines would differ between releases."""
    telling = [(file, function) for file, function in frames if not file.startswith(_COLLECTIVES)]
    inner = [f for f in telling if f[0].startswith(("deepspeed/", "torch/distributed/"))] or telling
    return f"{inner[0][0]} {inner[0][1]}" if inner else ""


def _serve_rank(
    rank: int, ranks: int, stem: str, channel: Connection, train: Callable[[Path], Answer]
) -> None:
    os.dup2(2, 1)  # Standard output is for the protocol.
    with open(f"{stem}-{rank}.stack", "w") as stack:
        faulthandler.enable(stack, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stack, all_threads=True)
        join_ranks(rank, ranks, stem, _NEVER_SECONDS)
        while True:
            channel.send(train(channel.recv()))


class Pool:
    def __init__(self, ranks: int, stem: str, train: Callable[[Path], Answer]) -> None:
        """`stem` starts the names of its files, and must be new."""
        self._stem = stem
        self._cases = 0
        self._channels: list[Any] = []
        self._processes: list[Any] = []
        for rank in range(ranks):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(
                target=_serve_rank, args=(rank, ranks, stem, theirs, train), daemon=True
            )
            process.start()
            theirs.close()
            self._channels.append(ours)
            self._processes.append(process)

    @property
    def is_up(self) -> bool:
        return bool(self._processes) and all(process.is_alive() for process in self._processes)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process, channel in zip(self._processes, self._channels, strict=True):
            process.join()
            channel.close()
        self._processes, self._channels = [], []

    def _signal(self, number: int) -> None:
        for process in self._processes:
            os.kill(process.pid, number)

    def run(self, folder: Path) -> Answer:
        self._signal(signal.SIGCONT)
        for channel in self._channels:
            channel.send(folder)
        answers = self._gather()
        self._cases += 1
        results = {answer["result"] for answer in answers}
        in_step = len(answers) == len(self._processes) and results in ({"done"}, {"refused"})
        if not in_step or answers[0].pop("spent", False) or self._cases == _CASES_PER_POOL:
            self.close()
        self._signal(signal.SIGSTOP)  # gloo's threads poll even when there is no work.
        return next((answer for answer in answers if answer["result"] != "done"), answers[0])

    def _gather(self) -> list[Answer]:
        answers: list[Answer] = []
        waiting = list(self._channels)
        work = None
        while waiting:
            ready: list[Any] = wait(waiting, _STILL_SECONDS / 2)
            before, work = work, None if ready else self._work_done(waiting)
            if work is not None and work == before:
                return [*answers, self._hang(waiting)]
            for channel in ready:
                waiting.remove(channel)
                try:
                    answers.append(channel.recv())
                except (EOFError, ConnectionError):
                    answers.append(self._death(self._channels.index(channel)))
                if answers[-1]["result"] not in ("done", "refused"):
                    return answers[-1:]
        return answers

    def _work_done(self, waiting: list[Any]) -> list[str] | None:
        """How long each rank's main thread has run, if all are asleep. On a GPU that would prove nothing."""
        if DEVICE != "cpu":
            return None
        work = []
        for channel in waiting:
            pid = self._processes[self._channels.index(channel)].pid
            task = Path(f"/proc/{pid}/task/{pid}")
            state, *fields = (task / "stat").read_text().rpartition(")")[2].split()
            if state != "S" or (task / "children").exists() and (task / "children").read_text():
                return None
            work += [*fields[10:12], *re.findall(r"ctxt_switches:\s*(\d+)", (task / "status").read_text())]
        return work

    def _place(self, rank: int) -> str:
        return place_of(_FRAME.findall(Path(f"{self._stem}-{rank}.stack").read_text()))

    def _hang(self, waiting: list[Any]) -> Answer:
        ranks = [self._channels.index(channel) for channel in waiting]
        for rank in ranks:
            os.kill(self._processes[rank].pid, signal.SIGUSR1)
        time.sleep(_STILL_SECONDS / 4)
        places = {rank: self._place(rank) for rank in ranks}
        self.close()
        message = "; ".join(f"rank {rank} waits in {place}" for rank, place in places.items())
        return {"result": "hung", "message": message, "where": places[ranks[0]]}

    def _death(self, rank: int) -> Answer:
        self._processes[rank].join()
        code = self._processes[rank].exitcode
        how = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        message = f"rank {rank} ended with {how} {self._place(rank) and 'in'} {self._place(rank)}"
        return {"result": "crashed", "message": message.strip(), "where": how}
