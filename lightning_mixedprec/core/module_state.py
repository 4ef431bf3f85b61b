"""All that a module's `forward` can read or change beside its weights, taken at one moment to be put back at another.

That is its attributes and hooks, the containers and plain objects in them, buffers, frozen weights and other arrays,
which weights train, the generators and plain values among these or among the globals that its code names, and torch's
choice of kernels.
"""

import copy
import itertools
import operator
import pickle
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.modules import parameter_table, times_written, without_torch_function
from lightning_mixedprec.compat.operations import without_dispatch_modes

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
_PLAIN = (bool, int, float, str, type(None))
_SWITCHES: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    *(
        (getattr(torch.backends.cuda, f"{kernel}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{kernel}_sdp"))
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    ),
]
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]


class ModuleState:
    """Torch's own global generators are left to the caller. With `thorough`, large tensors are copied too."""

    def __init__(self, module: nn.Module, arguments: Any = (), thorough: bool = False) -> None:
        self._containers: list[tuple[Any, Any, Any]] = []
        self._generators: list[tuple[Any, type, Any]] = []
        self._tensors: list[tuple[Tensor, int, Tensor | None]] = []
        self._weights: list[tuple[dict[str, Any], str, Tensor, bool]] = []
        self._frozen: list[tuple[dict[str, Any], str, Tensor, int, Tensor]] = []
        self._copies: dict[int, Any] = {}  # of arrays and counters, by the original's id
        self._seen: set[int] = set()
        self._thorough, owners = thorough, list(module.modules())
        switches = list(_SWITCHES)
        with _unseen():
            for owner in owners:
                table = parameter_table(owner)
                self._seen.add(id(table))  # FSDP2's
                self._weights += [(table, name, p, p.requires_grad) for name, p in table.items() if p is not None]
                self._take(vars(owner), _DEEPEST)
            for table, name, weight, trains in self._weights:
                is_plain = (
                    _is_library(type(weight)) and not hasattr(weight, "__tensor_flatten__") and not weight.is_sparse
                )
                if not trains and is_plain and weight.untyped_storage().nbytes() and self._is_copied(weight):
                    self._frozen.append((table, name, weight, times_written(weight), weight.clone()))
            for kind in set(map(type, owners)):
                for read, write in _named_by(kind):
                    if type(value := read()) in _PLAIN:
                        switches.append((read, write))
                    else:
                        self._take(value, 1)
            self._switches = [(read, write, read()) for read, write in switches]
            for value in (*_GLOBAL_GENERATORS, *(a for a in arguments if isinstance(a, tuple(_GENERATORS)))):
                self._take(value, 1)

    def _is_copied(self, tensor: Tensor) -> bool:
        return self._thorough or tensor.nbytes <= _SMALL or _CHANGES in vars(tensor)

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
            if value.layout == torch.strided and not value.requires_grad:
                self._tensors.append((value, times_written(value), value.clone() if self._is_copied(value) else None))
        elif role in (np.ndarray, itertools.count):
            if role is itertools.count or value.nbytes <= _SMALL:
                with suppress(TypeError):  # Python 3.14 copies no counter
                    self._copies[id(value)] = value, copy.copy(value)
        elif role is FunctionType:
            for held in _held_by(value):
                if isinstance(held, tuple(_GENERATORS)):
                    self._take(held, 1)
        elif role is object:
            self._take(getattr(value, "__dict__", None), depth)
        else:
            self._generators.append((value, role, _GENERATORS[role][0](value)))

    def drop_unchanged(self) -> None:
        """After the forward pass, so that large tables are not held twice."""
        for _, _, weight, count, _ in self._frozen:
            if times_written(weight) != count:
                vars(weight)[_CHANGES] = True
        self._frozen = [entry for entry in self._frozen if entry[4].nbytes <= _SMALL or _CHANGES in vars(entry[2])]
        for index, (tensor, count, kept) in enumerate(self._tensors):
            if times_written(tensor) != count:
                vars(tensor)[_CHANGES] = True
            elif kept is not None and tensor.nbytes > _SMALL and _CHANGES not in vars(tensor):
                self._tensors[index] = tensor, count, None

    @property
    def is_whole(self) -> bool:
        """False if a large tensor has changed, of which there is no copy."""
        return all(kept is not None or times_written(tensor) == count for tensor, count, kept in self._tensors)

    @property
    def has_changed(self) -> bool:
        def held(items: Any, role: Any) -> list[Any]:
            return [part for pair in items for part in pair] if issubclass(role, dict) else list(items)

        for value, role, items in self._containers:
            now, then = held(_items(value, role), role), held(items, role)
            if len(now) != len(then) or not all(map(operator.is_, now, then)):
                return True
        return (
            any(times_written(tensor) != count for tensor, count, _ in self._tensors)
            or any(read() is not value for read, _, value in self._switches if type(value) in _PLAIN)
            or any(
                not torch.equal(now, then) if kind is torch.Generator else pickle.dumps(now) != pickle.dumps(then)
                for source, kind, then in self._generators
                for now in [_GENERATORS[kind][0](source)]
            )
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Meanwhile the module is as it was, and afterwards as it is now."""
        with _unseen():
            containers = [(value, role, _items(value, role)) for value, role, _ in self._containers]
            generators = [(source, kind, _GENERATORS[kind][0](source)) for source, kind, _ in self._generators]
            weights = [
                (table, name, now, now.requires_grad)
                for table, name, *_ in self._weights
                if (now := dict.get(table, name)) is not None
            ]
            # Copies take the tensors' places, since autograd may have saved the tensors themselves.
            copies = {id(tensor): kept.clone() for tensor, _, kept in self._tensors if kept is not None}
            copies |= {key: copy.copy(kept) for key, (_, kept) in self._copies.items()}
            frozen = [(table, name, dict.get(table, name)) for table, name, *_ in self._frozen]
            switches = [(read, write, read()) for read, write, _ in self._switches]
            _put_back(self._containers, self._generators, self._weights, copies)
            for table, name, weight, _, kept in self._frozen:
                twin = copies.setdefault(id(weight), nn.Parameter(kept.clone(), requires_grad=False))
                vars(twin).update(vars(weight))
                dict.__setitem__(table, name, twin)
            _switch(self._switches)
        try:
            yield
        finally:
            with _unseen():
                _switch(switches)
                for table, name, now in frozen:
                    dict.__setitem__(table, name, now)
                _put_back(containers, generators, weights, {})


@contextmanager
def _unseen() -> Iterator[None]:
    """A mode that rewrites operations would make the copies differ from the originals."""
    with without_torch_function(), without_dispatch_modes(), torch.no_grad():
        yield


def _switch(switches: list[Any]) -> None:
    for read, write, value in switches:
        if read() is not value:
            write(value)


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
    if kind in (Tensor, np.ndarray, itertools.count):
        return kind
    if kind in (FunctionType, MethodType, BuiltinMethodType):
        return FunctionType
    if kind is torch.quasirandom.SobolEngine:
        return object
    is_foreign = _is_library(kind) or issubclass(kind, (nn.Module, Tensor, type))
    return None if is_foreign else object


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _NOT_STATE


def _held_by(function: Any) -> Iterator[Any]:
    yield getattr(function, "__self__", None)
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


@cache
def _named_by(kind: type) -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to read and set the generators and plain values among a class's attributes, and the globals it names."""
    own = [base for base in kind.__mro__ if not _is_library(base)]
    methods = [value for base in own for value in vars(base).values() if type(value) is FunctionType]
    named = {
        (id(method.__globals__), name): method.__globals__ for method in methods for name in method.__code__.co_names
    }
    places: list[Any] = [(names, name, names.__setitem__) for (_, name), names in named.items()]
    mentioned = {name for method in methods for name in method.__code__.co_names}
    for holder in [names.get(name) for names, name, _ in places]:  # such as a class of settings
        if _role_of(type(holder)) is object or (isinstance(holder, type) and not _is_library(holder)):  # type: ignore[arg-type]
            places += [(getattr(holder, "__dict__", {}), name, partial(setattr, holder)) for name in mentioned]
        elif type(holder) is dict and len(holder) <= _LONGEST:
            places += [(holder, name, holder.__setitem__) for name in holder if isinstance(name, str)]
    places += [(vars(base), name, partial(setattr, base)) for base in own for name in vars(base)]
    return [
        (partial(names.get, name), partial(write, name))
        for names, name, write in places
        if name in names and not name.startswith("__") and isinstance(names[name], (*_PLAIN, *_GENERATORS))
    ]
