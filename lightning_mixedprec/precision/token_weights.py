"""Weighing each micro-batch by its tokens.

Note [Token weights]
    A step's total is known only at its end. So each loss is multiplied by its count over a `unit`, and the gradient
    pass divides by the mean of the ranks' sums of those shares. The unit keeps fp16 gradients in their usual range. It
    is a power of two, so it changes no rounding, and it comes from earlier totals, so all ranks have the same one.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.autograd import reachable_nodes
from lightning_mixedprec.core.transfers import Download
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.stored import stored

_FIRST_UNIT = 4096.0


@stored
class TokenWeights:
    """See Note [Token weights]."""

    def __init__(self) -> None:
        self.share = 0.0  # this rank's, in the open accumulation window
        self.largest_unit: float | None = None
        self._count: Download | float = 0.0

    @property
    def unit(self) -> float:
        return self.largest_unit or _FIRST_UNIT

    def expect(self, count: Tensor | float) -> None:
        """The coming batch's count. One on a device arrives while the forward pass is being launched."""
        self._count = Download(count.detach().reshape(())) if isinstance(count, Tensor) else count

    def weigh(self, loss: Tensor, accumulated_batches: int) -> float:
        """What to multiply `loss` by. Lightning has divided it by `accumulated_batches`."""
        count = self._count.tolist() if isinstance(self._count, Download) else self._count
        if not 0 <= count < math.inf:
            raise SetupError(f"TokenWeightedLoss counted {count} tokens in a batch. `count` must return 0 or more.")
        if count == 0:
            zero_all_gradients(loss)
        self.share += count / self.unit
        return count / self.unit * accumulated_batches

    def end_window(self, mean_share: float) -> None:
        if mean_share > 0:
            unit = 2.0 ** math.ceil(math.log2(mean_share * self.unit))
            self.largest_unit = max(unit, self.largest_unit or 0.0)
        self.share = 0.0


def zero_all_gradients(loss: Tensor) -> None:
    """A mean over nothing has NaN gradients even times zero. Its backward pass must still run, for the collectives."""
    for node in reachable_nodes(loss):
        if node.next_functions:
            node.register_hook(_zeros)


def _zeros(gradients: tuple[Tensor | None, ...], *unused: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)
