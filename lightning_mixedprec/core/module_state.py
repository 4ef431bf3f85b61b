"""All that a module's `forward` can read or change beside its weights, taken at one moment to be put back at another.

That is its attributes and hooks, the containers and plain objects in them, buffers and other tensors, which weights
train, and every generator of random numbers among them or among the globals that its code names.
"""

import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.modules import parameter_table, times_written, without_torch_function

_DEEPEST = 4  # containers and objects below a module
_LONGEST = 4096  # a longer container is data
_SMALL = 2**20  # bytes. A larger tensor is copied only where it is known to change.
_NOT_STATE = ("torch", "lightning", "lightning_mixedprec", "pytorch_lightning", "builtins", "logging", "functools")
_CONTAINERS = (OrderedDict, dict, list, deque, set)
_CHANGES = "_mixedprec_changes"
# How to read each kind of generator, and how to set it.
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (lambda source: source.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.Generator: (
        lambda source: source.bit_generator.state,
        lambda source, state: setattr(source.bit_generator, "state", state),
    ),
}
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]


class ModuleState:
    """Torch's own global generators are left to the caller. With `thorough`, large tensors are copied too."""

    def __init__(self, module: nn.Module, arguments: Any = (), thorough: bool = False) -> None:
        self._containers: list[tuple[Any, Any, Any]] = []
        self._generators: list[tuple[Any, type, Any]] = []
        self._tensors: list[tuple[Tensor, int, Tensor | None]] = []
        self._weights: list[tuple[dict[str, Any], str, Tensor, bool]] = []
        self._seen: set[int] = set()
        self._thorough = thorough
        with without_torch_function(), torch.no_grad():
            for owner in module.modules():
                table = parameter_table(owner)
                self._seen.add(id(table))  # FSDP2's
                self._weights += [(table, name, p, p.requires_grad) for name, p in table.items() if p is not None]
                self._take(vars(owner), _DEEPEST)
                for source in _named_generators(type(owner)):
                    self._take(source, 1)
            for value in (*_GLOBAL_GENERATORS, *(a for a in arguments if isinstance(a, tuple(_GENERATORS)))):
                self._take(value, 1)

    def _take(self, value: Any, depth: int) -> None:
        role = _role_of(type(value))  # type: ignore[arg-type]
        if role is None or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if role in _CONTAINERS or role is tuple:
            if not value and role is not tuple:
                self._containers.append((value, role, ()))
            elif len(value) <= _LONGEST:
                if role is not tuple:
                    self._containers.append((value, role, _items(value, role)))
                for item in (role.values(value) if issubclass(role, dict) else value) if depth else ():
                    self._take(item, depth - 1)
        elif role is Tensor:
            copied = self._thorough or value.nbytes <= _SMALL or _CHANGES in vars(value)
            if value.layout == torch.strided and not value.requires_grad:
                self._tensors.append((value, times_written(value), value.clone() if copied else None))
        elif role is object:
            self._take(getattr(value, "__dict__", None), depth)
        else:
            self._generators.append((value, role, _GENERATORS[role][0](value)))

    def drop_unchanged(self) -> None:
        """After the forward pass, so that large tables are not held twice."""
        for index, (tensor, count, copy) in enumerate(self._tensors):
            if times_written(tensor) != count:
                vars(tensor)[_CHANGES] = True
            elif copy is not None and tensor.nbytes > _SMALL and _CHANGES not in vars(tensor):
                self._tensors[index] = tensor, count, None

    @property
    def is_whole(self) -> bool:
        """False if a large tensor has changed, of which there is no copy."""
        return all(copy is not None or times_written(tensor) == count for tensor, count, copy in self._tensors)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Meanwhile the module is as it was, and afterwards as it is now."""
        with without_torch_function():
            containers = [(value, role, _items(value, role)) for value, role, _ in self._containers]
            generators = [(source, kind, _GENERATORS[kind][0](source)) for source, kind, _ in self._generators]
            weights = [
                (table, name, now, now.requires_grad)
                for table, name, *_ in self._weights
                if (now := dict.get(table, name)) is not None
            ]
            # Copies take the tensors' places, since autograd may have saved the tensors themselves.
            copies = {id(tensor): copy.clone() for tensor, _, copy in self._tensors if copy is not None}
            _put_back(self._containers, self._generators, self._weights, copies)
        try:
            yield
        finally:
            with without_torch_function():
                _put_back(containers, generators, weights, {})


def _put_back(containers: list[Any], generators: list[Any], weights: list[Any], copies: dict[int, Tensor]) -> None:
    for value, role, items in containers:
        if not (items or value):
            continue
        if issubclass(role, dict):
            if list(role.keys(value)) != [key for key, _ in items]:
                role.clear(value)
            for key, item in items:
                if key != "_parameters":
                    role.__setitem__(value, key, copies.get(id(item), item))
                elif key not in value:
                    role.__setitem__(value, key, item)
        else:
            role.clear(value)
            (role.update if role is set else role.extend)(value, [copies.get(id(item), item) for item in items])
    for source, kind, state in generators:
        _GENERATORS[kind][1](source, state)
    for table, name, weight, trains in weights:
        now = dict.get(table, name)
        if not (isinstance(weight, nn.Parameter) and isinstance(now, nn.Parameter)):  # as under `functional_call`
            table[name] = weight
        elif now.requires_grad != trains:
            now.requires_grad_(trains)


def _items(container: Any, role: Any) -> Any:
    return list(role.items(container) if issubclass(role, dict) else role.__iter__(container)) if container else ()


@cache
def _role_of(kind: type) -> Any:
    for role in (*_CONTAINERS, tuple, *_GENERATORS):
        if issubclass(kind, role) and kind is not random.SystemRandom:
            return role
    if kind is Tensor:
        return Tensor
    is_foreign = kind.__module__.partition(".")[0] in _NOT_STATE or issubclass(kind, (nn.Module, Tensor, type))
    return None if is_foreign else object


def _named_generators(kind: type) -> list[Any]:
    found = (names.get(name) for names, name in _names_in(kind))
    return [value for value in found if isinstance(value, tuple(_GENERATORS))]


@cache
def _names_in(kind: type) -> list[tuple[Any, str]]:
    """The globals that a class's methods name, and its own attributes, that are generators."""
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _NOT_STATE]
    methods = [value for base in own for value in vars(base).values() if type(value) is FunctionType]
    places: list[tuple[Any, str]] = [
        (method.__globals__, name) for method in methods for name in method.__code__.co_names
    ]
    places += [(vars(base), name) for base in own for name in vars(base)]
    return [(names, name) for names, name in places if isinstance(names.get(name), tuple(_GENERATORS))]
