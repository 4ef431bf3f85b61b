"""The gradients that exist only because this rank had to join a reduction."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor


class UnusedParameters:
    def __init__(self) -> None:
        self._gradients: dict[Tensor, weakref.ref[Tensor] | None] = {}

    def note(self, used: Iterable[Tensor], unused: Iterable[Tensor]) -> None:
        """Before their reduction."""
        for parameter in used if self._gradients else ():
            self._gradients.pop(parameter, None)
        for parameter in unused:
            if parameter.grad is None:
                self._gradients[parameter] = None

    def after_backward(self) -> None:
        for parameter, gradient in self._gradients.items():
            if gradient is None and parameter.grad is not None:
                self._gradients[parameter] = weakref.ref(parameter.grad)

    def take(self, parameters: Sequence[Tensor]) -> set[Tensor]:
        if not self._gradients:
            return set()
        filled = {p: self._gradients.pop(p) for p in parameters if p in self._gradients}
        # A gradient that user code has put in place of ours counts as used.
        return {p for p, gradient in filled.items() if gradient is not None and gradient() is p.grad}

    @contextmanager
    def preserved(self) -> Iterator[None]:
        before = dict(self._gradients)
        try:
            yield
        finally:
            self._gradients = before
