"""How much error each module adds by itself.

Note [Own error]
    While a module runs, each of its operations also runs in fp32, on a twin of each tensor. Twins start afresh at
    every module's border, from the values that really arrived, so inherited error blames nobody. Whatever leaves the
    module's own code, as a result or as a child's input, is held against its twin. No module runs twice.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.operations import Operation, readable, spread
from lightning_mixedprec.diagnostics.replay.widening import in_fp32, is_half
from lightning_mixedprec.diagnostics.watch.operations import source_line

# Relative. One rounding to bf16 is 0.002, and no module of a healthy model is far above that.
LARGE_ERROR = 0.05
_MASK_FILL = -1e4
_CHUNK = 2**24


class OwnError(NamedTuple):
    size: float
    line: str | None  # where it first grew large
    overflowed: bool


@dataclass
class _Call:
    path: str
    twins: WeakKeyDictionary[torch.UntypedStorage, Tensor] = field(default_factory=WeakKeyDictionary)
    line: str | None = None
    cast_line: str | None = None  # where whole numbers were rounded, which a later operation may magnify
    overflowed: bool = False


class OwnErrors:
    """See Note [Own error]. Call the methods under `measuring`."""

    def __init__(self, wide_weight: Callable[[Tensor], Tensor]) -> None:
        self.found: dict[str, OwnError] = {}
        self._calls, self._wide_weight = [_Call("")], wide_weight

    def enter(self, path: str, inputs: list[Tensor]) -> None:
        self.judge(inputs)
        self._calls.append(_Call(path))

    def leave(self, outputs: list[Tensor]) -> None:
        self.judge(outputs)
        self._calls.pop()

    def judge(self, values: list[Any]) -> None:
        for tensor in _floats(values):
            if (twin := self._twin(tensor)) is not None:
                self._note(_relative_error(tensor, twin))

    def judge_loss(self, loss: Tensor) -> None:
        """A loss near zero has a large relative error by chance, so it counts only after a tensor that had one."""
        if self._calls[-1].line:
            self.judge([loss])

    def _note(self, size: float) -> None:
        call = self._calls[-1]
        if call.path not in self.found or size > self.found[call.path].size:
            self.found[call.path] = OwnError(size, call.cast_line or call.line, call.overflowed)

    def before(self, operation: Operation) -> Any:
        """Run the twin of `operation`. Returns its results, or None if it has none."""
        twins, operands = self._calls[-1].twins, _floats(operation.operands)
        for weight in operands:
            if isinstance(weight, nn.Parameter) and is_half(weight) and weight.untyped_storage() not in twins:
                self._store(weight, self._wide_weight(weight))
        narrow = any(map(is_half, operation.operands)) or any(t.untyped_storage() in twins for t in operands)
        if operation.is_view or not narrow or "empty" in operation.name:
            return None
        written = operation.written
        plain = all(readable(tensor) is tensor for tensor in _tensors(operation))
        if plain and operation.is_repeatable and len(_floats(written)) == len(written):
            try:
                return self._run_twin(operation)
            except (RuntimeError, NotImplementedError):  # a kernel for 16 bits only
                pass
        self.judge(operands)
        return None

    def _run_twin(self, operation: Operation) -> list[Any]:
        copies = {id(tensor): self._widened(tensor).clone() for tensor in operation.written}
        result = in_fp32(operation, lambda t: copies[id(t)] if id(t) in copies else self._widened(t)).run()
        return [copies[id(tensor)] for tensor in operation.written] or spread(result)

    def after(self, operation: Operation, result: Any, twins: Any) -> None:
        call = self._calls[-1]
        outdated = self._calls if twins is None else self._calls[:-1]
        for written in _floats(operation.written):
            for other in outdated:
                other.twins.pop(written.untyped_storage(), None)
        if twins is None:
            return
        for value, twin in zip(operation.written or spread(result), twins, strict=False):
            tensor = readable(value)
            if tensor is None or not isinstance(twin, Tensor) or twin.shape != tensor.shape:
                continue
            if tensor.is_floating_point() and twin.dtype == torch.float32:
                self._store(tensor, twin)
                self._locate(call, tensor, twin)
            elif operation.name == "_to_copy" and call.cast_line and tensor.dtype in (torch.int32, torch.int64):
                self._note((tensor != twin).float().mean().item())

    def _locate(self, call: _Call, tensor: Tensor, twin: Tensor) -> None:
        if call.line is None and tensor.numel() > 1 and _relative_error(tensor, twin) > LARGE_ERROR:
            call.line, call.overflowed = source_line(), bool(tensor.isinf().any())
        if call.line is None and call.cast_line is None and is_half(tensor) and _rounds_whole_numbers(tensor, twin):
            call.cast_line = source_line()

    def _twin(self, tensor: Tensor) -> Tensor | None:
        memory = self._calls[-1].twins.get(tensor.untyped_storage())
        if memory is None or memory.numel() * tensor.itemsize != tensor.untyped_storage().nbytes():
            return None
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _widened(self, tensor: Tensor) -> Tensor:
        twin = self._twin(tensor) if _floats([tensor]) else None
        if twin is not None:
            return twin
        return tensor.float() if is_half(tensor) else tensor

    def _store(self, tensor: Tensor, twin: Tensor) -> None:
        """A twin covers a whole storage, so that views need no work."""
        if self._twin(tensor) is None:
            storage = tensor.untyped_storage()
            values = tensor.as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            self._calls[-1].twins[storage] = values.to(torch.float32, copy=True)
        view = self._twin(tensor)
        assert view is not None
        view.copy_(twin)


def _tensors(operation: Operation) -> list[Tensor]:
    return [value for value in operation.operands if isinstance(value, Tensor)]


def _floats(values: list[Any]) -> list[Tensor]:
    tensors = [tensor for tensor in map(readable, values) if tensor is not None]
    return [tensor for tensor in tensors if is_half(tensor) or tensor.dtype == torch.float32]


def _rounds_whole_numbers(tensor: Tensor, twin: Tensor) -> bool:
    """As positions and time steps are, above 256 in bf16. Above 2**24 every fp32 value is whole."""
    return bool(((twin == twin.round()) & (twin > _MASK_FILL) & (twin < 2**24)).all() and (tensor != twin).any())


def _relative_error(tensor: Tensor, twin: Tensor) -> float:
    """Masked places do not count, nor those that are not finite in fp32 either."""
    error = size = 0.0
    for own, exact in zip(tensor.reshape(-1).split(_CHUNK), twin.reshape(-1).split(_CHUNK), strict=True):
        counts = exact.isfinite() & ~((own <= _MASK_FILL) & (exact <= _MASK_FILL))
        exact = exact.where(counts, 0)
        error = math.hypot(error, (own.float().where(counts, 0) - exact).norm(dtype=torch.float64).item())
        size = math.hypot(size, exact.norm(dtype=torch.float64).item())
    if not math.isfinite(error):
        return math.inf
    return error / size if size else 0.0
