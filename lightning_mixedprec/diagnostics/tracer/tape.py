"""A record of one batch's data flow, from which the origin of a non-finite loss or gradient can be read.

Note [Blame]
    Healthy steps are full of infinities: masks, the log of a zero, the unused branch of a `where`. So being first is
    not enough. Each value is linked to those that it was computed from, and blame goes to where the chain of
    non-finite values that reaches the loss, or else a gradient, begins. An infinity that was put there on purpose
    passes the blame on to the operation that turns it into something else. The extremes of each value stay on the
    device until a step has gone wrong, so recording never waits for it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_mixedprec.compat.autograd import next_node_number, node_number
from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.compat.operations import Operation, measuring, readable, running_node, spread
from lightning_mixedprec.core.names import canonical, join
from lightning_mixedprec.diagnostics.watch.operations import Location, Watch, named_tensors, source_line

# These never read their first argument, which may be fresh memory.
_OVERWRITING = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "_foreach_copy_"})
_SHAPED_LIKE = ("_like", "new_zeros", "new_ones", "new_full")
# The operand at whose zero the result is infinite, whatever the loss scale is.
_POLES = {"div": 1, "div_": 1, "reciprocal": 0, "rsqrt": 0, "pow": 0, "log": 0}


@dataclass(frozen=True)
class External:
    """A value that no operation on this rank computed."""

    kind: Literal["data", "weight", "peer", "unknown"]
    name: str = ""


@dataclass(eq=False)
class Event:
    operation: str
    location: Location
    line: str | None
    module_inputs: list["Value"]
    fills_infinity: bool = False
    at_pole: Tensor | None = None


@dataclass(eq=False)
class Value:
    order: int
    dtype: torch.dtype
    numel: int
    extremes: tuple[Tensor, Tensor]
    parents: list["Value"]
    event: Event  # that made it or, for a value from outside, that first read it
    external: External | None = None
    is_part: bool = False  # of its parents' memory
    low: float = 0.0
    high: float = 0.0
    origin: "Value | None" = None
    mask: "Value | None" = None  # for an origin: the deliberate infinity that it mishandled

    @property
    def finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def only_negative_infinity(self) -> bool:
        return self.low == -math.inf and self.high < math.inf

    @property
    def deliberate(self) -> bool:
        if self.external is None:
            return self.event.fills_infinity and not math.isnan(self.low)
        return self.only_negative_infinity


@dataclass
class _Memory:
    writes: list[Value] = field(default_factory=list)
    external: External | None = None
    allocated: Event | None = None


class Tape(Watch):
    """See Note [Blame]."""

    def __init__(self, root: LightningModule) -> None:
        super().__init__(root)
        self._values: list[Value] = []
        self._losses: list[Value] = []
        self._gradients: list[Value] = []
        self._memory: WeakKeyDictionary[torch.UntypedStorage, _Memory] = WeakKeyDictionary()
        self._module_inputs: list[list[Value]] = [[]]
        self._weight_names: dict[int, str] = {}
        self._lines: dict[tuple[int, str], str | None] = {}  # that made each autograd node

    @override
    def on_batch(self, batch: Any) -> None:
        for name, buffer in self.root.named_buffers():
            self._label(buffer, External("weight", canonical(name)))
        for name, tensor in named_tensors(batch, "batch").items():
            self._label(tensor, External("data", name))

    @override
    def on_enter(self, path: str, inputs: list[Tensor]) -> None:
        self._module_inputs.append(self._read(inputs, Event("input", Location(path), None, [])))

    @override
    def on_leave(self, path: str, outputs: list[Tensor]) -> None:
        self._module_inputs.pop()

    @override
    def on_loss(self, loss: Tensor) -> None:
        self._losses += self._read([loss], Event("loss", Location(""), None, []))

    @override
    def on_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        self._gradients += self._read([gradient], Event("gradient", Location("", "AccumulateGrad"), None, []))

    @override
    def on_operation(self, operation: Operation, location: Location) -> Any:
        name, operands = operation.name, operation.operands
        for weight in (operand for operand in operands if isinstance(operand, nn.Parameter)):
            self._label(weight, External("weight", self._name_of(weight, location.path)))
        if operation.is_view:
            return operation.run()
        if operation.is_collective:
            return self._follow_collective(operation)
        event = Event(name, location, self._line(location), self._module_inputs[-1])
        if "empty" in name:
            result = operation.run()
            if (fresh := readable(result)) is not None:
                self._memory_of(fresh).allocated = event
            return result
        event.fills_infinity = any(isinstance(operand, float) and math.isinf(operand) for operand in operands)
        ignores_first = name in _OVERWRITING or name.endswith(_SHAPED_LIKE)
        with measuring():
            inputs = self._read(operands[len(spread(operation.args[:1])) :] if ignores_first else operands, event)
            if location.node and name in _POLES and (operand := readable(operands[_POLES[name]])) is not None:
                event.at_pole = (operand == 0).any()
        result = operation.run()
        with measuring():
            for tensor in filter(_has_floats, map(readable, operation.written or spread(result))):
                value, memory = self._measure(tensor, inputs, event), self._memory_of(tensor)
                covers = tensor.nbytes >= tensor.untyped_storage().nbytes()
                memory.writes = [value] if covers else [*memory.writes, value]
        return result

    def _line(self, location: Location) -> str | None:
        """In the backward pass, the line of the operation whose derivative this is."""
        line = source_line()
        if location.node is None:
            self._lines.setdefault((next_node_number() - 1, location.path), line)
        elif not location.recomputed and (node := running_node()) is not None:
            return self._lines.get((node_number(node), location.path), line)
        return line

    def _follow_collective(self, operation: Operation) -> Any:
        """Its tensors may be in flight, so they are linked and not measured."""
        result = operation.run()
        tensors = filter(_is_tensor, map(readable, [*operation.operands, *spread(result)]))
        memories = [self._memory_of(tensor) for tensor in tensors]
        sent = list(dict.fromkeys(value for memory in memories for value in memory.writes))
        for memory in memories:
            memory.writes, memory.external = sent, memory.external or External("peer")
        return result

    def _label(self, value: Tensor, external: External) -> None:
        if (tensor := readable(value)) is not None and self._memory_of(tensor).external != external:
            self._memory[tensor.untyped_storage()] = _Memory(external=external)

    def _memory_of(self, tensor: Tensor) -> _Memory:
        return self._memory.setdefault(tensor.untyped_storage(), _Memory())

    def _name_of(self, weight: Tensor, path: str) -> str:
        if id(weight) not in self._weight_names:  # a gathered copy shows only while its module runs
            named = self.modules[path].named_parameters()
            self._weight_names.update({id(parameter): join(path, canonical(name)) for name, parameter in named})
        return self._weight_names.setdefault(id(weight), join(path, "(a weight)"))

    def _read(self, operands: list[Any], event: Event) -> list[Value]:
        values = []
        for tensor in filter(_has_floats, map(readable, operands)):
            memory = self._memory_of(tensor)
            # A kernel that torch cannot see may have written to memory that was allocated empty.
            settled = len(memory.writes) == 1 and memory.external is None and memory.allocated is None
            if settled and memory.writes[0].numel == tensor.numel():
                values.append(memory.writes[0])
                continue
            value = self._measure(tensor, memory.writes, memory.allocated or event)
            value.is_part = True
            value.external = memory.external or (None if memory.allocated or memory.writes else External("unknown"))
            values.append(value)
        return values

    def _measure(self, tensor: Tensor, parents: list[Value], event: Event) -> Value:
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        low, high = torch.aminmax(real.float() if real.itemsize == 1 else real)
        self._values.append(
            value := Value(len(self._values), tensor.dtype, tensor.numel(), (low, high), parents, event)
        )
        return value

    def origin(self) -> Value | None:
        """Where the non-finite loss or gradient began, or None if there is none. This waits for the device."""
        self._fetch()
        for value in self._values:
            if not value.finite:
                value.origin = _origin_of(value)
        found = next((sink.origin for sink in (*self._losses, *self._gradients) if sink.origin), None)
        if found is None or not found.event.location.recomputed:
            return found
        same = (found.event.operation, found.event.line)
        first_runs = (v for v in self._values if v.origin is v and v.event.location.node is None)
        return next((value for value in first_runs if (value.event.operation, value.event.line) == same), found)

    def fp16_overflows(self) -> list[tuple[str, str | None]]:
        """The module and the line of each place where the forward pass left fp16's range."""
        self._fetch()
        found = []
        for value in self._values:
            computed = value.external is None and value.event.location.node is None and not value.deliberate
            if (
                computed
                and value.dtype == torch.float16
                and value.high == math.inf
                and all(p.finite for p in value.parents)
            ):
                found.append((value.event.location.path, value.event.line))
        return found

    def _fetch(self) -> None:
        alike = defaultdict(list)
        for value in self._values:
            alike[value.extremes[0].device, value.extremes[0].dtype].append(value)
        for values in alike.values():
            extremes = torch.stack([extreme for value in values for extreme in value.extremes]).view(-1, 2)
            for value, (low, high) in zip(values, extremes.tolist(), strict=True):
                value.low, value.high = low, high


def _origin_of(value: Value) -> Value:
    origins = [parent.origin for parent in value.parents if parent.origin is not None]
    if not origins:
        return value
    first = min(origins, key=lambda origin: (origin.deliberate, origin.only_negative_infinity, origin.order))
    if not first.deliberate or value.is_part or _same_infinity(first, value):
        return first
    attends = "softmax" in value.event.operation or "attention" in value.event.operation
    if first.external is not None and first.external.kind != "unknown" and not attends:
        return first
    value.mask = first
    return value


def _same_infinity(first: Value, second: Value) -> bool:
    shows = [(math.isnan(value.low), value.low == -math.inf, value.high == math.inf) for value in (first, second)]
    return shows[0] == shows[1]


def _is_tensor(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None


def _has_floats(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and (tensor.is_floating_point() or tensor.is_complex())
