"""Keeping what a constructor writes to tensors on the meta device, which holds no values.

Note [Writes on the meta device]
    Under `torch.device("meta")` each call that makes or changes a tensor is noted on its storage. When the tensor gets
    memory, the calls that no initialiser made are made again, on top of the initialisers' values.
"""

import sys
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.modules import map_tensors, storage_of, times_written, watch_meta_device

INITIALISERS = ("reset_parameters", "_reset_parameters", "init_weights", "_init_weights")
_CALLS = "_mixedprec_calls"
_NO_WRITES = ("requires_grad_", "share_memory_", "detach_", "_is_", "_has_")
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"))}


class Unrepeatable(Exception):
    """A write read another tensor of the model, or one whose making was not seen."""


class _Operand(NamedTuple):
    calls: "list[_Call]"
    seen: int  # how many of them had been made
    layout: tuple[Any, ...]


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # with an `_Operand` for each tensor on the meta device
    result: int | None  # which of its results is the new storage; None for a write
    by_initialiser: bool
    constructor: CodeType | None


def record_meta_writes() -> None:
    watch_meta_device(_note)


def _note(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    name = getattr(function, "__name__", "")
    writes = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__") and not name.startswith(_NO_WRITES))
    targets = [kwargs["out"]] if "out" in kwargs else [args[0] if args else kwargs.get("tensor")] if writes else []
    results = list(result) if isinstance(result, (tuple, list)) else [result]
    made = [(index, t) for index, t in enumerate(results) if _is_meta(t) and _CALLS not in vars(storage_of(t))]
    if not (changed := [(None, tensor) for tensor in targets if _is_meta(tensor)] or made):
        return
    arguments = _with_operands((args, kwargs))
    for index, tensor in changed:
        calls = _calls(tensor)
        if index is None or not _reads(arguments, calls):  # a view of what was made elsewhere is not its making
            calls.append(_Call(function, arguments, index, *_caller()))


def _is_meta(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.is_meta and value.layout == torch.strided


def _calls(tensor: Any) -> "list[_Call]":
    return vars(storage_of(tensor)).setdefault(_CALLS, [])


def _with_operands(value: Any) -> Any:
    if _is_meta(value):
        return _Operand(calls := _calls(value), len(calls), (value.shape, value.stride(), value.storage_offset()))
    if type(value) is dict:
        return {key: _with_operands(item) for key, item in value.items()}
    return type(value)(map(_with_operands, value)) if type(value) in (tuple, list) else value


def _map_operands(function: Callable[[_Operand], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _map_operands(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_map_operands(function, item) for item in value)
    return function(value) if type(value) is _Operand else value


def _reads(arguments: Any, calls: "list[_Call]") -> bool:
    found: list[bool] = []
    _map_operands(lambda operand: found.append(operand.calls is calls), arguments)
    return any(found)


def _caller() -> tuple[bool, CodeType | None]:
    """Whether an initialiser is running, and the innermost constructor. transformers and PEFT declare theirs."""
    frame: Any = sys._getframe(2)
    constructor, package = None, "torch"
    while frame is not None:
        if package in ("torch", "lightning_mixedprec", "copy"):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name in INITIALISERS or package in ("transformers", "peft"):
            return True, None
        if constructor is None and frame.f_code.co_name == "__init__":
            constructor = frame.f_code
        frame = frame.f_back
    return False, constructor


class Writes:
    """What was done to one tensor after the last initialiser that ran on it."""

    def __init__(self, tensor: Tensor, owner: nn.Module) -> None:
        self.calls: list[_Call] = vars(storage_of(tensor)).get(_CALLS, []) if _is_meta(tensor) else []
        self._layout, self._owner = (tensor.shape, tensor.stride(), tensor.storage_offset()), type(owner)
        self.unseen = 0 if self.calls else times_written(tensor)  # as on a tensor made with device="meta"
        self._start = max((index + 1 for index, call in enumerate(self.calls) if call.by_initialiser), default=0)

    def applied_to(self, initialised: Tensor | None, device: torch.device, others: Collection[int]) -> Tensor | None:
        """`others` are the ids of the other tensors' `calls`. None if nothing gives it values."""
        own = self.calls[self._start :]
        if not own or (initialised is not None and self.is_placeholder(others)):
            return initialised
        memory = None
        if own[0].result is None:
            size = 1 + self._layout[2] + sum((n - 1) * step for n, step in zip(*self._layout[:2], strict=True))
            memory = torch.full((size,), torch.nan, device=device)
            if initialised is not None:
                memory = memory.to(initialised.dtype)
                memory.as_strided(*self._layout).copy_(initialised)
        with torch.no_grad(), torch.device(device):
            return _Replay(device, others).run(self.calls, own, memory).as_strided(*self._layout).contiguous()

    def is_placeholder(self, others: Collection[int]) -> bool:
        """Only made, and by the class that has the initialiser or a base of it. Or a copy of a template."""
        if len(self.calls) != 1 or (making := self.calls[0]).result is None:
            return False
        if making.function.__name__ in ("clone", "__deepcopy__"):
            source = making.arguments[0][0]
            return id(source.calls) not in others and (source.seen <= 1 or source.calls[source.seen - 1].by_initialiser)
        classes = self._owner.__mro__
        first = next((index for index, kind in enumerate(classes) if not vars(kind).keys().isdisjoint(INITIALISERS)), 0)
        return any(
            getattr(vars(kind).get("__init__"), "__code__", None) is making.constructor for kind in classes[first:]
        )


class _Replay:
    def __init__(self, device: torch.device, others: Collection[int]) -> None:
        self._device, self._others = device, others
        self._done: dict[int, tuple[int, Tensor]] = {}

    def run(self, history: list[_Call], calls: list[_Call], memory: Tensor | None) -> Tensor:
        """Returns the storage, as a tensor."""

        def value_of(operand: _Operand) -> Tensor:
            values = memory if operand.calls is history else self._of_other(operand)
            if values is None:
                raise Unrepeatable
            return values.as_strided(*operand.layout)

        for call in calls:
            args, kwargs = map_tensors(self._on_device, _map_operands(value_of, call.arguments))
            result = call.function(*args, **({**kwargs, "device": self._device} if "device" in kwargs else kwargs))
            if call.result is not None:
                memory = result[call.result] if isinstance(result, (tuple, list)) else result
                if "empty" in call.function.__name__ and memory.is_floating_point():
                    memory.fill_(torch.nan)
        if memory is None or memory.is_meta:
            raise Unrepeatable
        return memory

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device)

    def _of_other(self, operand: _Operand) -> Tensor:
        """Each is made once, so that two reads of a random tensor see one draw."""
        done, memory = self._done.get(id(operand.calls), (0, None))
        if id(operand.calls) in self._others or operand.seen < done:
            raise Unrepeatable
        memory = self.run(operand.calls, operand.calls[done : operand.seen], memory)
        self._done[id(operand.calls)] = operand.seen, memory
        return memory
