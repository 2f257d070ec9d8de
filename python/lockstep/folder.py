"""The files of a trace."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from lockstep import ranks
from lockstep.errors import Refused
from lockstep.sampler import Part

Tensors = dict[str, torch.Tensor]

_PARTS = "lockstep-parts"  # It also marks a recording that did not finish.
_OUR_FOLDERS = re.compile(rf"step-\d+|{_PARTS}")
_OUR_FILES = re.compile(
    rf"trace\.json|report\.html|step-\d+/rank-\d+\.safetensors|(step-\d+/\.tmp|{_PARTS}/)[^/]*"
)


def _assemble(parts: Iterable[Part]) -> Tensors:
    by_key: dict[str, list[Part]] = {}
    for part in parts:
        by_key.setdefault(part.key, []).append(part)
    tensors = {}
    for key, found in by_key.items():
        found.sort(key=lambda part: (part.begin, len(part.values)))
        ends = [0] + [part.begin + len(part.values) for part in found]
        if ends != [part.begin for part in found] + [math.prod(found[0].shape)]:
            raise Refused(f"the ranks' shards of {key} do not make up the whole, so its layout is unknown")
        flat = found[0].values if len(found) == 1 else torch.cat([part.values for part in found])
        tensors[key] = flat.view(found[0].shape)
    return tensors


def _is_header(file: Path) -> bool:
    """PyTorch's profiler is often told to write a trace.json too."""
    try:
        header = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(header, dict) and {"format", "world_size", "micro_batches"} <= header.keys()


def _holds_only_a_trace(path: Path) -> bool:
    """Checkpoints may have a trace's names, so it takes a header or the mark. Rank 0 may be clearing it."""
    is_empty = True
    for parent, folders, files in os.walk(path):
        for names, ours in (folders, _OUR_FOLDERS), (files, _OUR_FILES):
            if not all(ours.fullmatch(Path(parent, name).relative_to(path).as_posix()) for name in names):
                return False
            is_empty &= not names
    return is_empty or _is_header(path / "trace.json") or (path / _PARTS).is_dir()


class Folder:
    """Ranks hand each other their shards through it, so no state crosses the trainer's own network."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.exists() and not (path.is_dir() and _holds_only_a_trace(path)):
            raise Refused(f"{path} holds something other than a trace; name a new or empty folder")

    def clear(self) -> None:
        """An earlier trace must not be taken for this run's."""
        try:
            parts = self.path / _PARTS
            parts.mkdir(parents=True, exist_ok=True)
            for entry in {*self.path.iterdir(), *parts.iterdir()} - {parts}:
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        except OSError as error:
            raise Refused(f"cannot write a trace to {self.path}: {error}") from error

    def is_visible(self) -> bool:
        return (self.path / _PARTS).is_dir()

    def _parts_file(self, step: int, sender: int, owner: int) -> Path:
        return self.path / _PARTS / f"{step}-{owner}-{sender}.safetensors"

    def send(self, step: int, parts: list[Part]) -> None:
        for owner in {part.owner for part in parts} - {ranks.rank()}:
            tensors = {
                json.dumps([part.key, part.shape, part.begin]): part.values
                for part in parts
                if part.owner == owner and len(part.values)
            }
            save_file(tensors, self._parts_file(step, ranks.rank(), owner))

    def receive(self, step: int, parts: list[Part], senders: Iterable[int]) -> Tensors:
        """This rank's whole tensors, from its own parts and those that were sent to it."""
        rank = ranks.rank()
        mine = [part for part in parts if part.owner == rank]
        for sender in senders:
            for label, values in load_file(self._parts_file(step, sender, rank)).items():
                key, shape, begin = json.loads(label)
                mine.append(Part(key, rank, tuple(shape), begin, values))
        return _assemble(part for part in mine if len(part.values) or 0 in part.shape)

    def write_step(self, step: int, tensors: Tensors) -> None:
        (self.path / f"step-{step}").mkdir(exist_ok=True)
        save_file(tensors, self.path / f"step-{step}" / f"rank-{ranks.rank()}.safetensors")

    def complete(self, header: dict[str, Any]) -> None:
        (self.path / "trace.json").write_text(json.dumps(header) + "\n")
        shutil.rmtree(self.path / _PARTS)

    def size(self) -> int:
        return sum(file.stat().st_size for file in self.path.glob("step-*/*"))
