"""A subject's side of the protocol in docs/subjects.md."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Answer = dict[str, Any]


def _say(message: Mapping[str, Any]) -> None:
    print(f"\n@lockstep {json.dumps(message)}", flush=True)


def serve(
    name: str,
    features: Mapping[str, Any],
    train: Callable[[Path], Answer | None],
    write_script: Callable[[Path, Path], bool] | None = None,
) -> None:
    """Greets lockstep, and calls `train` with each case's folder until the input ends.

    `train` records the case in the folder's `trace`, and returns None, or else another answer.
    `write_script` takes the folder and the script's path, and returns whether the script shows a fault.
    """
    _say({"protocol": 1, "name": name, "features": features, "scripts": write_script is not None})
    for line in sys.stdin:
        request = json.loads(line)
        folder = Path(request["case"])
        if write_script and "script" in request:
            _say({"result": "done", "shows_fault": write_script(folder, Path(request["script"]))})
        else:
            _say(train(folder) or {"result": "done"})
