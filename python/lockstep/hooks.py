"""Ways to attach to the user's objects, and to leave no trace on them."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from unittest import mock


def intercept(hooks: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until `hooks` closes, a call of owner.name(...) is one of around(original, ...)."""
    original = getattr(owner, name)
    bound = partial(around, original)
    hooks.enter_context(mock.patch.object(owner, name, wraps(original)(lambda *a, **k: bound(*a, **k))))


class ModuleHook:
    """A deep copy or a pickle of the model, as for a moving average, gets a hook that does nothing."""

    def __init__(self, function: Callable[..., None] | None = None) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if self._function is not None:
            self._function(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ModuleHook, ()
