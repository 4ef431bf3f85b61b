"""Blocks as CUDA graphs, on one device. The step's own Python still runs.

Note [Memory of CUDA graphs]
    What a graph returns lives in memory that the next step's replay overwrites. So a block's outputs are copied, as
    the user may keep them, and so are gradients that outlive their step. Each shape needs graphs and memory of its
    own, so only a few that recur get them.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mixedprec.stored import stored

_MOST_SHAPES, _STREAK = 4, 8


@stored
class GraphSteps:
    """Tells the blocks of one model when a training step runs."""

    def __init__(self) -> None:
        self.in_step = False
        self._copies = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphSteps, ()

    @contextmanager
    def training_step(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        for parameter in parameters:
            if parameter.grad is not None and parameter.grad not in self._copies:
                parameter.grad = parameter.grad.clone()
                self._copies[parameter.grad] = True
        torch.compiler.cudagraph_mark_step_begin()
        self.in_step = True
        try:
            yield
        finally:
            self.in_step = False


@stored
class RecurringShapes:
    """The shapes for which one block has graphs: its first, and a few that came many times in a row."""

    def __init__(self) -> None:
        self._admitted: set[Hashable] = set()
        self._last: Hashable = None
        self._streak = 0

    def admits(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        shapes = tuple(value.shape for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        self._streak = self._streak + 1 if shapes == self._last else 1
        self._last = shapes
        if not self._admitted or (self._streak >= _STREAK and len(self._admitted) < _MOST_SHAPES):
            self._admitted.add(shapes)
        return shapes in self._admitted
