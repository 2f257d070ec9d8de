"""Records a few steps of a PyTorch trainer, and has the lockstep binary judge them.

with lockstep.record("trace", model, optimizer):
    ...  # The training loop, unchanged.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lockstep.errors import Refused
from lockstep.judge import Report, assert_passes, binary, check, diff

if TYPE_CHECKING:
    from lockstep.callback import RecordingCallback, record_trainer
    from lockstep.recording import Recording, record

__all__ = [
    "Recording",
    "RecordingCallback",
    "Refused",
    "Report",
    "assert_passes",
    "binary",
    "check",
    "diff",
    "record",
    "record_trainer",
]

# These import PyTorch or transformers, which takes seconds, and which judging does without.
_LAZY = {
    "Recording": "recording",
    "record": "recording",
    "RecordingCallback": "callback",
    "record_trainer": "callback",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
        return getattr(importlib.import_module(f"lockstep.{_LAZY[name]}"), name)
