"""Gradients between one backward pass and the next: their fp32 sums, and the loss scale that they carry."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_mixedprec.compat.foreach import multiply
from lightning_mixedprec.core.dtensors import like, local
from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.precision.grad_norm import multiply_gradients


class Accumulation:
    """A 16-bit gradient shows the rounding of a running fp32 sum that is kept here."""

    def __init__(self) -> None:
        self.carried_scale = 1.0
        self._sums: dict[Tensor, Tensor] = {}

    @property
    def holds_sums(self) -> bool:
        return bool(self._sums)

    @contextmanager
    def adding(self, parameters: Sequence[Tensor], scale: float, *, maybe_edited: bool) -> Iterator[None]:
        """Surrounds a backward pass of a loss that was multiplied by `scale`."""
        self.rescale(parameters, scale)
        self._move_into_sums(parameters, maybe_edited)
        yield
        with torch.no_grad():
            for parameter, total in self._sums.items():
                if parameter.grad is not None:
                    local(parameter.grad).copy_(total.add_(local(parameter.grad)))

    def rescale(self, parameters: Sequence[Tensor], scale: float) -> None:
        """Make the gradients carry `scale`. Between powers of two this is exact."""
        if scale != self.carried_scale:
            multiply_gradients(parameters, scale / self.carried_scale)
            multiply(self._sums.values(), scale / self.carried_scale)
            self.carried_scale = scale

    def totals(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        return {p: like(p, self._sums[p]) if p in self._sums else p.grad for p in parameters if p.grad is not None}

    def restore(self, scale: float, totals: dict[Tensor, Tensor]) -> None:
        self.carried_scale = scale
        self._sums = {p: local(total) for p, total in totals.items() if total.dtype != p.dtype}
        for parameter, total in totals.items():
            parameter.grad = total.to(parameter.dtype)

    def finish(self, parameters: Iterable[Tensor]) -> None:
        if self._sums:
            for parameter in parameters:
                self._sums.pop(parameter, None)

    @torch.no_grad()
    def _move_into_sums(self, parameters: Sequence[Tensor], maybe_edited: bool) -> None:
        gradients = {
            p: p.grad for p in parameters if p.grad is not None and p.dtype in HALF_DTYPES and not p.grad.is_sparse
        }
        earlier, self._sums = self._sums, {}
        for parameter, gradient in gradients.items():
            shown, total = local(gradient), earlier.get(parameter)
            if total is None:
                total = shown.float()
            elif maybe_edited:
                total = torch.where(total.to(shown.dtype) == shown, total, shown)
            self._sums[parameter] = total
            shown.zero_()
