"""`activation_checkpointing="selective"`: a block's second run takes the results of costly operators from its first.

Torch's own selective checkpointing raises where such a result is changed in place, as by `ReLU(inplace=True)`, and in a
second backward pass. Here that operator runs again.
"""

from collections import deque
from typing import Any

from torch import Tensor

from lightning_mixedprec.compat.modules import map_tensors, times_written
from lightning_mixedprec.compat.operations import InterceptionOfParts, Operation, alias_of
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.flops import is_costly
from lightning_mixedprec.core.overrides import Forward


class KeepingCostlyResults:
    """The `forward` of one call of a block."""

    def __init__(self, forward: Forward) -> None:
        self._forward, self._has_run = forward, False
        self._results: deque[tuple[Any, Any, list[int]]] = deque()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        handle, self._has_run = self._reuse if self._has_run else self._keep, True
        with InterceptionOfParts(handle):
            return self._forward(*args, **kwargs)

    def _keep(self, operation: Operation) -> Any:
        result = operation.run()
        if _is_kept(operation):
            kept = map_tensors(alias_of, result)
            self._results.append((_signature(operation), kept, list(map(times_written, tensors_in(kept)))))
        return result

    def _reuse(self, operation: Operation) -> Any:
        if self._results and _is_kept(operation):
            signature, kept, writes = self._results.popleft()
            if signature != _signature(operation):  # the runs have parted, so the order says nothing from here on
                self._results.clear()
            elif writes == list(map(times_written, tensors_in(kept))):
                return kept
        return operation.run()


def _is_kept(operation: Operation) -> bool:
    return is_costly(operation.name) and not operation.written and not operation.draws


def _signature(operation: Operation) -> Any:
    return operation.kernel, [value.shape for value in operation.operands if isinstance(value, Tensor)]
