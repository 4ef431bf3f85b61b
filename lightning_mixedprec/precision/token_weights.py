"""Weighing each micro-batch by its tokens.

Note [Token weights]
    A step's total is known only at its end. So each micro-batch's gradients are multiplied by its count over a `unit`,
    and the gradient pass divides by the mean of the ranks' sums of those shares. A factor on the loss would miss
    gradients that enter the backward pass elsewhere. The unit keeps fp16 gradients in their usual range. It is a power
    of two, so it changes no rounding, and it comes from earlier totals, so all ranks have the same one.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.autograd import reachable_nodes
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.transfers import Download
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.fsdp.step_state import SentTokens
from lightning_mixedprec.loss.counts import labels_counted_by
from lightning_mixedprec.stored import stored

_FIRST_UNIT = 4096.0


@stored
class TokenWeights:
    """See Note [Token weights]."""

    def __init__(self) -> None:
        self.share: Any = 0.0  # this rank's, in the open accumulation window; it may be on the device
        self.largest_unit: float | None = None
        self._count: Download | Callable[[], Any] | float = 0.0

    @property
    def unit(self) -> float:
        return self.largest_unit or _FIRST_UNIT

    def expect(self, count: Tensor | float | Callable[[], Any]) -> None:
        """The coming batch's count. One on a device arrives while the forward pass is being launched.

        A function is asked only if the loss's own graph shows no count.
        """
        self._count = Download(count.detach().reshape(())) if isinstance(count, Tensor) else count

    def factor_for(self, loss: Tensor, accumulated_batches: int) -> Any:
        """Of the gradients of `loss`, which Lightning has divided by `accumulated_batches`."""
        count = self._count_of(loss)
        self.share = self.share + count / self.unit
        return count / self.unit * accumulated_batches

    def _count_of(self, loss: Tensor) -> Any:
        count: Any = self._count
        if callable(count):
            seen = labels_counted_by(loss)
            return (count() if seen is None else seen).detach().float()
        count = count.tolist() if isinstance(count, Download) else count
        if not 0 <= count < math.inf:
            raise SetupError(f"TokenWeightedLoss counted {count} tokens in a batch. `count` must return 0 or more.")
        return count

    def end_window(self, mean_share: float) -> None:
        if mean_share > 0:
            unit = 2.0 ** math.ceil(math.log2(mean_share * self.unit))
            self.largest_unit = max(unit, self.largest_unit or 0.0)
        self.share = 0.0


@contextmanager
def weighing(loss: Tensor, weights: Iterable[Tensor], factor: Any, sent: SentTokens | None) -> Iterator[None]:
    """Surrounds the backward pass of `loss`. `weights` are all but the experts that `sent` names."""
    if sent is not None and not isinstance(factor, Tensor):  # other ranks' gradients pass through this one's graph
        factor = loss.new_full((), factor, dtype=torch.float32)
    elif not isinstance(factor, Tensor) and factor == 0:
        _zero_all_gradients(loss)

    def weigh(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not isinstance(factor, Tensor):
            return gradient if gradient is None or factor == 1 else gradient * factor
        if gradient.is_sparse:
            return gradient * factor
        return (gradient * factor).masked_fill_(has_none, 0)  # a mean over nothing can give NaN

    has_none = factor == 0
    with ExitStack() as hooks:
        if sent is not None:
            hooks.enter_context(Patch(sent, "factor", factor))
        for weight in weights:
            hooks.enter_context(weight.register_hook(weigh))
        yield


def _zero_all_gradients(loss: Tensor) -> None:
    """A mean over nothing has NaN gradients even times zero. Its backward pass must still run, for the collectives."""
    for node in reachable_nodes(loss):
        if node.next_functions:
            node.register_hook(_zeros)


def _zeros(gradients: tuple[Tensor | None, ...], *unused: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)
