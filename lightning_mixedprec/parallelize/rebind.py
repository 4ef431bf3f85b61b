"""Sharding replaces parameter objects. These keep the user's older references to them right.

Note [Replaced parameters]
    A parameter cannot turn into a DTensor in place, as `swap_tensors` would have it: the two objects differ in size.
    So the collector is asked who holds the old one, and each list, dict, set, tuple, attribute and closure gets the
    new one, which keeps `is` and `in` true. What it cannot reach, such as a running function's variable, keeps the old
    object, which from then on passes every use to the new one.
"""

import gc
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from types import CellType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.dtensor import drop_values
from lightning_mixedprec.compat.modules import carry_over, map_tensors
from lightning_mixedprec.core.dtensors import laid_out_as
from lightning_mixedprec.core.packing import is_quantized_wrapper

# Those that nobody holds are gone before the search, which is then not made at all.
_UNSEARCHED: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


class _Replaced:
    """See Note [Replaced parameters]."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_method = args and isinstance(args[0], _Replaced) and getattr(Tensor, name, None) is func
        args, kwargs = map_tensors(current, (args, kwargs or {}))
        # A shard has methods of its own.
        return getattr(args[0], name)(*args[1:], **kwargs) if is_method else func(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name == "__torch_function__":
            return object.__getattribute__(self, name)
        return getattr(current(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(current(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(current(self), name)

    def __repr__(self) -> str:
        return repr(current(self))


@cache
def _replaced_class(kind: type) -> type:
    # The tensor class comes first, because only then does Python take the two for the same layout.
    members = {name: member for name, member in vars(_Replaced).items() if name not in ("__dict__", "__weakref__")}
    return type(kind.__name__, (kind, _Replaced), members)


def current(tensor: Any) -> Tensor:
    """The parameter that has taken the place of `tensor`, or itself."""
    while isinstance(tensor, _Replaced):
        tensor = object.__getattribute__(tensor, "__dict__")["successor"]
    return tensor


def supersede(old: Tensor, new: Tensor) -> None:
    """`new` gets the attributes and hooks of `old`, whose memory is freed. Call `redirect_references` afterwards."""
    if is_quantized_wrapper(old):
        for name in vars(old.detach()):  # its values, where other attributes are the user's
            vars(old).pop(name, None)
    carry_over(old, new)
    with torch._C.DisableTorchFunctionSubclass():
        drop_values(old)
    old.__dict__ = {"successor": new}
    old.__class__ = _replaced_class(type(old))
    _UNSEARCHED[id(old)] = old


def redirect_references() -> None:
    """Give whoever holds a superseded parameter its successor. See Note [Replaced parameters]."""
    stale: tuple[Any, ...] = tuple(_UNSEARCHED.values())
    _UNSEARCHED.clear()
    successors: dict[int, Any] = {id(old): current(old) for old in stale}
    while stale:
        # A tuple cannot change, so its holders get another in the next round.
        fixed = []
        for holder in gc.get_referrers(*stale):
            if type(holder) not in (tuple, frozenset):
                _redirect(holder, successors)
            elif holder is not stale and id(holder) not in successors:
                successors[id(holder)] = type(holder)(successors.get(id(item), item) for item in holder)
                fixed.append(holder)
        # Each stays alive until the end, so that its id stands for nothing else.
        successors[id(stale)] = stale
        stale = tuple(fixed)


def _redirect(holder: Any, successors: Mapping[int, Any]) -> None:
    def successor(value: Any) -> Any:
        return successors.get(id(value), value)

    kind = type(holder)
    if kind is list:
        holder[:] = map(successor, holder)
    elif kind is set:
        members = list(map(successor, holder))
        holder.clear()
        holder.update(members)
    elif kind is CellType:
        holder.cell_contents = successor(holder.cell_contents)
    elif kind in (dict, OrderedDict, defaultdict):
        if "__module__" in holder:  # a class's namespace, which Python caches
            return
        entries = [(successor(key), successor(value)) for key, value in holder.items()]
        if any(id(key) in successors for key in holder):
            holder.clear()
        holder.update(entries)
    elif not issubclass(kind, type):
        with suppress(AttributeError):
            _redirect(object.__getattribute__(holder, "__dict__"), successors)


def redirect_optimizer(optimizer: Optimizer) -> None:
    """For one that was made before its parameters were replaced: its state must lie as they do now."""
    for group in optimizer.param_groups:
        group["params"][:] = map(current, group["params"])
    for old in list(optimizer.state):
        if not isinstance(old, Tensor):
            continue
        parameter, state = current(old), optimizer.state.pop(old)
        optimizer.state[parameter] = state
        for name, value in state.items():
            if _lies_otherwise(value, parameter):
                state[name] = laid_out_as(parameter, value)


def _lies_otherwise(value: object, parameter: Tensor) -> bool:
    if not isinstance(value, Tensor) or not value.ndim or value.shape != parameter.shape:
        return False
    if isinstance(value, DTensor) and isinstance(parameter, DTensor):
        return (value.device_mesh, value.placements) != (parameter.device_mesh, parameter.placements)
    return isinstance(value, DTensor) or isinstance(parameter, DTensor)
