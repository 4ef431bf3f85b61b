"""Replacing the tensors among a call's arguments, while the callee still gets the caller's own lists and dicts."""

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

# A container, what it held, and what it holds in its place.
Replacements = list[tuple[Any, Any, Any]]


def replace_tensors(function: Callable[[Tensor], Tensor], value: Any, replaced: Replacements) -> Any:
    """Tuples are rebuilt. Mutable containers are changed in place, and each such change is added to `replaced`."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        items = [replace_tensors(function, item, replaced) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, (list, deque, dict)):
        for key, old in _entries(value):
            new = replace_tensors(function, old, replaced)
            if new is not old:
                value[key] = new
                replaced.append((value, old, new))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        replace_tensors(function, getattr(value, "__dict__", None), replaced)
    return value


def put_back(replaced: Replacements) -> None:
    """After the call, wherever in its container a replacement has ended up."""
    for container, old, new in reversed(replaced):
        for key, item in _entries(container):
            if item is new:
                container[key] = old


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    replace_tensors(note, value, [])
    return found


def _entries(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))
