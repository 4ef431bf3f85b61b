"""The measured steps of a run, and which of them speaks for a batch.

A step is taken to need no more for a smaller batch, and for a larger one at most the square of the growth in each
dimension more. A step may also make its own inputs, or skip blocks. So the bytes that reach the blocks are counted in
every step, and where they exceed what a measurement allows for, it is scaled up likewise.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_mixedprec.memory.profile import Layout, Profile

TOLERANCE = 1.02
_NEAR = 0.95  # a batch that is this share of a measured one is not measured for its own sake
_MOST_TENSORS, _DEEPEST, _MOST_RECORDS = 32, 8, 256


class Size(NamedTuple):
    """Only steps of one `kind` are compared."""

    kind: Hashable
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, batch: Any, phase: Hashable) -> "Size":
        shapes = [_shape_of(tensor) for tensor in tensors_of(batch)]
        if len(shapes) > _MOST_TENSORS:  # such as a list of images: for each rank, their number and their largest
            alike = [[shape for shape in shapes if len(shape) == rank] for rank in sorted(set(map(len, shapes)))]
            shapes = [(len(group), *map(max, zip(*group, strict=True))) for group in alike]
        return cls((phase, tuple(map(len, shapes))), tuple(shapes))

    def growth_from(self, other: "Size") -> float:
        pairs = zip(self.shapes, other.shapes, strict=True)
        return max((math.prod(max(a / b, 1) for a, b in zip(*pair, strict=True)) for pair in pairs), default=1.0)

    def share_of(self, other: "Size") -> float:
        """In elements, for the matrix that has grown least."""
        pairs = list(zip(self.shapes, other.shapes, strict=True))
        pairs = [pair for pair in pairs if len(pair[0]) > 1] or pairs
        return min((math.prod(mine) / math.prod(its) for mine, its in pairs), default=1.0)

    def __str__(self) -> str:
        return f"a batch of shape {max(self.shapes, key=math.prod)}" if self.shapes else "this batch"


def tensors_of(value: Any, depth: int = _DEEPEST) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if not depth or isinstance(value, (str, bytes, type)):
        return []
    if isinstance(value, Mapping):
        value = list(value.values())
    elif not isinstance(value, (list, tuple)):  # a record
        value = [item for item in getattr(value, "__dict__", {}).values() if isinstance(item, (Tensor, Mapping, list))]
    return [tensor for item in value for tensor in tensors_of(item, depth - 1)]


def _shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(max(length, 1) for length in ((tensor.numel(),) if tensor.is_nested else tensor.shape))


@dataclass(eq=False)
class Record:
    size: Size
    layout: Layout
    profile: Profile
    inputs: Counter[int]  # the bytes that reached each block
    excess: float = 1.0  # how many times as much has reached them in another step
    tries: int = 1
    is_settled: bool = False  # to measure again would not change the choice
    _forecasts: np.ndarray | None = field(default=None, repr=False)

    def growth_to(self, size: Size) -> float:
        return size.growth_from(self.size) * self.excess

    def forecasts(self, size: Size, layouts: Sequence[Layout], order: Sequence[int]) -> np.ndarray:
        if self._forecasts is None:
            self._forecasts = self.profile.forecasts(layouts, order)
        return self._forecasts * self.growth_to(size) ** 2

    def allow_for(self, size: Size, inputs: Counter[int]) -> None:
        """For a step that it has spoken for."""
        excess = inputs.total() / max(self.inputs.total(), 1) / size.growth_from(self.size)
        if excess > self.excess * TOLERANCE:
            self.excess, self.is_settled = excess, False


class History:
    def __init__(self) -> None:
        self._records: dict[Size, Record] = {}
        self._closest: dict[Size, Record | None] = {}

    @property
    def latest(self) -> Record | None:
        return next(reversed(self._records.values()), None)

    def closest(self, size: Size) -> Record | None:
        """That of the smallest batch that holds this one, or else of the one that it outgrows least."""
        if size in self._records:
            return self._records[size]
        if size not in self._closest:
            if len(self._closest) > _MOST_RECORDS**2:
                self._closest.clear()
            alike = [record for record in self._records.values() if record.size.kind == size.kind]
            self._closest[size] = min(alike, key=lambda record: _distance(size, record.size), default=None)
        return self._closest[size]

    def is_known(self, size: Size) -> bool:
        """Whether measuring it would add too little."""
        record = self.closest(size)
        if record is None or size.growth_from(record.size) > TOLERANCE:
            return False
        return (record.is_settled and size.share_of(record.size) >= _NEAR) or len(self._records) >= _MOST_RECORDS

    def add(self, record: Record) -> Record:
        """Returns the one that stands for its size."""
        if (earlier := self._records.pop(record.size, None)) is not None:
            record.tries += earlier.tries
            if earlier.inputs.total() > record.inputs.total() * TOLERANCE:
                earlier.tries, record = record.tries, earlier
            else:
                record.excess = max(earlier.excess * earlier.inputs.total() / max(record.inputs.total(), 1), 1.0)
        self._records[record.size] = record
        if len(self._records) > _MOST_RECORDS:
            del self._records[next(iter(self._records))]
        self._closest.clear()
        return record


def _distance(size: Size, measured: Size) -> float:
    """About how many times too high the forecast will be."""
    return size.growth_from(measured) ** 2 / max(size.share_of(measured), 1e-9)
