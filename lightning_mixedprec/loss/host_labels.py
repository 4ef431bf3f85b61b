"""How many of a device's labels count, known without asking the device.

Note [Labels on the host]
    Leaving ignored rows out takes their number, and reading that from a GPU would make the host wait. So the strategy
    keeps a copy of each integer tensor as it moves a batch. That gives a bound for whatever shares the moved tensor's
    memory, and the device picks as many rows, those with labels first. A step may call `linear_cross_entropy`
    itself, so only the run shows whether copies are wanted: they stop if no loss has asked in its first batches.
"""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_mixedprec.compat.modules import times_written
from lightning_mixedprec.compat.patch import Patch

_LONGEST = 2**22  # a longer tensor holds no labels of tokens
_PATIENCE = 100  # training batches
_COPIES: WeakKeyDictionary[torch.UntypedStorage, tuple[Tensor, int]] = WeakKeyDictionary()


class KeepingLabels(TorchFunctionMode):
    """Surrounds the move of a batch. See Note [Labels on the host]."""

    batches_left = math.inf

    def __init__(self) -> None:
        if torch.is_grad_enabled():
            KeepingLabels.batches_left -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        moved = func(*args, **(kwargs or {}))
        if self.batches_left < 0:
            return moved
        if func is Tensor.to and _is_plain(source := args[0]) and _is_plain(moved) and source.is_cpu:
            is_labels = source.dtype == moved.dtype and source.dtype in (torch.int64, torch.int32)
            if is_labels and not moved.is_cpu and source.numel() <= _LONGEST and not moved.is_inference():
                _COPIES[moved.untyped_storage()] = source.clone(), times_written(moved)
        return moved


def keeping_labels_on_demand() -> Patch:
    """Surrounds a run."""
    return Patch(KeepingLabels, "batches_left", _PATIENCE)


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def most_counted(labels: Any, ignore_index: int) -> int | None:
    """At most so many of `labels` are not `ignore_index`. None where only the device knows."""
    KeepingLabels.batches_left = math.inf
    if not _is_plain(labels):
        return None
    if labels.is_cpu:
        return int((labels.long() != ignore_index).sum())
    copy, writes = _COPIES.get(labels.untyped_storage(), (None, 0))
    if copy is None or labels.dtype != copy.dtype or writes != times_written(labels) or not _reads_once(labels):
        return None
    return int((copy != ignore_index).sum())


def _reads_once(view: Tensor) -> bool:
    """False after `expand` or `unfold`."""
    reach = 1
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if size > 1 and stride < reach:
            return False
        reach += stride * (size - 1)
    return True
