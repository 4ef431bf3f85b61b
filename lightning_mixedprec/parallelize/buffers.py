"""Buffers are whole on every rank. As under DDP, rank 0's values are the ones that count."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchmetrics import Metric

from lightning_mixedprec.compat.modules import non_persistent
from lightning_mixedprec.compat.process_groups import broadcast_tensors
from lightning_mixedprec.core.names import buffer_aliases


def move_buffers(root: nn.Module, device: torch.device) -> None:
    """Not the parameters, which may be offloaded or too large to move whole."""
    for buffer in buffer_aliases(root):
        if not buffer.is_meta:
            buffer.data = buffer.data.to(device)


def move_other_state(root: nn.Module, device: torch.device) -> None:
    """Metrics, among others, move tensors of their own in `to`. A module with shards must not get that call."""
    if any(isinstance(parameter, DTensor) for parameter in root.parameters()):
        for child in root.children():
            move_other_state(child, device)
    else:
        root.to(device)


class BufferSync:
    def __init__(self, root: nn.Module) -> None:
        # A metric keeps each rank's own state, and syncs it by itself.
        of_metrics = {module for metric in root.modules() if isinstance(metric, Metric) for module in metric.modules()}
        self._all = [
            (module, name)
            for module in root.modules()
            if module not in of_metrics
            for name, _ in module.named_buffers(recurse=False)
        ]
        self._persistent = [(module, name) for module, name in self._all if name not in non_persistent(module)]
        # A norm that is training only writes its statistics, and rank 0 never needs the others'.
        self._read_in_training = [slot for slot in self._persistent if not hasattr(slot[0], "track_running_stats")]

    def at_start(self) -> None:
        _broadcast(self._all)

    def before_training_step(self) -> None:
        _broadcast(self._read_in_training)

    def before_reading(self) -> None:
        _broadcast(self._persistent)


def _broadcast(slots: list[tuple[nn.Module, str]]) -> None:
    buffers = (getattr(module, name, None) for module, name in slots)
    broadcast_tensors([buffer for buffer in buffers if type(buffer) is Tensor and buffer.layout == torch.strided])
