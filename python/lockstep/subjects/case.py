"""A case, as its folder states it."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file


class Case:
    """Code that goes into a script reads it only through `setting`, `asked` and the public attributes."""

    def __init__(self, folder: Path) -> None:
        self._recipe = json.loads((folder / "recipe.json").read_text())
        self.model: dict[str, Any] = self._recipe["model"]
        self.config: dict[str, Any] = self._recipe["deepspeed"]
        self.groups: list[dict[str, Any]] = self._recipe["groups"]
        self.weights = load_file(folder / "weights.safetensors")
        batches = load_file(folder / "batches.safetensors")
        self.input_ids, self.labels = batches["input_ids"], batches["labels"]

    def asked(self, path: str, default: Any = None) -> Any:
        """The value at a dotted key of recipe.json."""
        value = self._recipe
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return default if value is None else value

    def setting(self, path: str, default: Any = None) -> Any:
        """The value at a dotted key of the case's config."""
        return self.asked(f"deepspeed.{path}", default)
