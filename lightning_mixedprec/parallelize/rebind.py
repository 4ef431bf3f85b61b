"""Sharding replaces parameter objects. These keep the user's older references to them right.

Note [Replaced parameters]
    A parameter cannot turn into a DTensor in place, as `swap_tensors` would have it: the two objects differ in size.
    So the collector is asked who holds the old one, and each holder gets the new one, which keeps `is` and `in` true.
    Weak references, and ids among the modules' attributes, follow too. What cannot be reached, such as a running
    function's variable, keeps the old object, which from then on passes every use to the new one.
"""

import gc
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.dtensor import drop_values
from lightning_mixedprec.compat.modules import carry_over, map_tensors, own_attributes
from lightning_mixedprec.core.dropped_bits import DROPPED
from lightning_mixedprec.core.dtensors import laid_out_as
from lightning_mixedprec.core.packing import is_quantized_wrapper

_UNSEARCHED: list[Tensor] = []
# Other callbacks, such as a compiler's, are waiting to hear that the old object has gone.
_WEAK_CONTAINERS = ("weakref", "_weakrefset", "torch.utils.weak")
_CONTAINERS = (OrderedDict, dict, list, deque, set, tuple, frozenset)
_DEEPEST_ID = 4  # containers and objects between a module and an id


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
    vars(old).pop(DROPPED, None)
    carry_over(old, new)
    with torch._C.DisableTorchFunctionSubclass():
        drop_values(old)
    old.__dict__ = {"successor": new}
    old.__class__ = _replaced_class(type(old))
    _UNSEARCHED.append(old)


def redirect_references(root: nn.Module) -> None:
    """Give whoever holds a superseded parameter its successor. See Note [Replaced parameters]."""
    successors: dict[int, Any] = {id(old): current(old) for old in _UNSEARCHED}
    for module in root.modules() if successors else ():
        vars(module).update(_with_new_ids(own_attributes(module), successors, _DEEPEST_ID, is_module=True))
    references = [reference for old in _UNSEARCHED for reference in weakref.getweakrefs(old) if _follows(reference)]
    _redirect_all(references, _reference_to_successor)
    # Those that nobody holds are gone before the search, which is then not made at all.
    unsearched = weakref.WeakValueDictionary(enumerate(_UNSEARCHED))
    _UNSEARCHED.clear()
    _redirect_all(list(unsearched.values()), current)


def _follows(reference: Any) -> bool:
    if not issubclass(type(reference), weakref.ref):  # a proxy
        return False
    return reference.__callback__ is None or getattr(reference.__callback__, "__module__", "") in _WEAK_CONTAINERS


def _reference_to_successor(reference: Any) -> Any:
    key = [reference.key] if isinstance(reference, weakref.KeyedRef) else []
    return type(reference)(current(reference()), reference.__callback__, *key)


def _with_new_ids(value: Any, successors: dict[int, Any], depth: int, is_module: bool = False) -> Any:
    """As in `{id(p) for p in head.parameters()}`. Mutable containers are edited."""
    if type(value) is int:
        return id(successors[value]) if value in successors else value
    kind = type(value)
    if not depth or issubclass(kind, (nn.Module, Tensor, type)):
        return value
    further = partial(_with_new_ids, successors=successors, depth=depth - 1)
    if not issubclass(kind, (tuple, frozenset, list, set, deque, dict)):
        with suppress(AttributeError):
            further(object.__getattribute__(value, "__dict__"))
    elif is_module or len(value) <= 4 * len(successors):  # anything longer is data
        return _with_items(value, further)
    return value


def _redirect_all(stale: list[Any], successor_of: Callable[[Any], Any]) -> None:
    successors = {id(old): successor_of(old) for old in stale}
    searched = [stale]  # each stays alive until the end, so that its id stands for nothing else

    def successor(value: Any) -> Any:
        return successors.get(id(value), value)

    while stale:
        # A tuple cannot change, so its holders get another in the next round.
        rebuilt = []
        for holder in _holders(stale):
            if id(holder) in successors or any(holder is ours for ours in searched):
                continue
            if (new := _with_items(holder, successor)) is not holder:
                successors[id(holder)] = new
                rebuilt.append(holder)
            else:
                _redirect_attributes(holder, successor)
        searched.append(stale := rebuilt)


def _holders(held: list[Any]) -> Iterable[Any]:
    arguments = tuple(held)
    found = [holder for holder in gc.get_referrers(*arguments) if holder is not arguments]
    return [*found, *_frozen_holders({id(value) for value in held})] if gc.get_freeze_count() else found


def _frozen_holders(ids: set[int]) -> Iterator[Any]:
    """After `gc.freeze()` the collector does not search older objects. Freezing anew would keep newer ones for ever."""
    level = gc.get_objects()
    seen = {*map(id, level), id(level)}
    level = [sys.modules, *gc.get_referents(*level)]
    while level:
        frozen = {id(value): value for value in level if id(value) not in seen and gc.is_tracked(value)}
        seen.update(frozen)
        yield from (holder for holder in frozen.values() if not ids.isdisjoint(map(id, gc.get_referents(holder))))
        level = gc.get_referents(*frozen.values())


def _with_items(holder: Any, successor: Callable[[Any], Any]) -> Any:
    """`holder`, edited, or a new one if it cannot be. That goes past a subclass's methods, which may refuse or copy."""
    base: Any = next((base for base in _CONTAINERS if issubclass(type(holder), base)), None)
    if base is None:
        return holder
    if issubclass(base, dict):
        before = list(base.items(holder))
        after = [(successor(key), successor(value)) for key, value in before]
        if any(new[0] is not old[0] for new, old in zip(after, before, strict=True)):
            base.clear(holder)
            before = []
        changed = [new for index, new in enumerate(after) if not before or new[1] is not before[index][1]]
        # Python caches what it has looked up in a class.
        referrers = gc.get_referrers(holder) if changed and "__module__" in holder else ()
        owner = next((referrer for referrer in referrers if issubclass(type(referrer), type)), None)
        for key, value in changed:
            base.__setitem__(holder, key, value) if owner is None else type.__setattr__(owner, key, value)
        return holder
    before = list(base.__iter__(holder))
    after = list(map(successor, before))
    if all(new is old for new, old in zip(after, before, strict=True)):
        return holder
    if base not in (tuple, frozenset):
        base.clear(holder)
        (base.update if base is set else base.extend)(holder, after)
        return holder
    try:
        new = base.__new__(type(holder), after)
    except TypeError:  # one of Python's or torch's own named tuples
        return type(holder)(after)
    getattr(new, "__dict__", {}).update(getattr(holder, "__dict__", {}))
    return new


def _redirect_attributes(holder: Any, successor: Callable[[Any], Any]) -> None:
    kind = type(holder)
    if kind is CellType:
        holder.cell_contents = successor(holder.cell_contents)
    elif kind is FunctionType:
        holder.__defaults__ = successor(holder.__defaults__)
    elif issubclass(kind, partial):
        holder.__setstate__((holder.func, successor(holder.args), holder.keywords, vars(holder)))
    elif not issubclass(kind, type):
        with suppress(AttributeError):
            _with_items(object.__getattribute__(holder, "__dict__"), successor)
        slots = (slot for base in kind.__mro__ for slot in vars(base).values() if type(slot) is MemberDescriptorType)
        for slot in slots:
            with suppress(AttributeError):  # empty, or read-only
                if (new := successor(old := slot.__get__(holder))) is not old:
                    slot.__set__(holder, new)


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
