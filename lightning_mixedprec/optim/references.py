"""Finding and replacing the tensors that an optimizer holds: in its groups, its state, and attributes of its own."""

from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

# A helper object is searched only if it comes from the optimizer's own package, and never if that is one of these.
_FRAMEWORKS = {"torch", "builtins", "lightning_mixedprec"}


def replace_references(
    optimizer: Optimizer, replace: Callable[[Tensor], Tensor], ids: Mapping[int, int]
) -> list[Optimizer]:
    """Put `replace(tensor)` for each tensor, and `ids[number]` for each `id` that stands for one, in place.

    Returns every optimizer that was found, since one may wrap others.
    """
    search = _Search(replace, ids)
    search.visit(optimizer)
    return search.optimizers


class _Search:
    def __init__(self, replace: Callable[[Tensor], Tensor], ids: Mapping[int, int]) -> None:
        self.optimizers: list[Optimizer] = []
        self._replace, self._ids = replace, ids
        self._packages: set[str] = set()
        # Each old value is kept, so that its `id` is not given to another.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def visit(self, value: Any) -> Any:
        if type(value) is int:
            return self._ids.get(value, value)
        if value is None or isinstance(value, (str, float, bool)):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, value)
            self._seen[id(value)] = (value, self._replaced(value))
        return self._seen[id(value)][1]

    def _replaced(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._replace(value)
        if isinstance(value, MutableMapping):
            keys, items = list(value), list(value.values())
            new_keys, new_items = self._each(keys), self._each(items)
            if new_keys is not keys:
                value.clear()
            if new_keys is not keys or new_items is not items:
                value.update(zip(new_keys, new_items, strict=True))
        elif isinstance(value, (list, deque, set)):
            if (new := self._each(value)) is not value:
                value.clear()
                value.update(new) if isinstance(value, set) else value.extend(new)
        elif isinstance(value, (tuple, frozenset)):
            if (new := self._each(value)) is not value:
                return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)
        elif isinstance(value, Optimizer) or not self.optimizers:
            self.optimizers.append(value)
            self._packages |= {_package(base) for base in type(value).__mro__} - _FRAMEWORKS
            self.visit(vars(value))
        elif _package(type(value)) in self._packages and not isinstance(value, (nn.Module, type)):
            self.visit(getattr(value, "__dict__", None))
        return value

    def _each(self, values: Any) -> Any:
        """`values` itself if none is replaced."""
        new = [self.visit(value) for value in values]
        return values if all(a is b for a, b in zip(new, values, strict=True)) else new


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
