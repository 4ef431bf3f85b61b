"""Buffers are whole on every rank. As under DDP, rank 0's values are the ones that count.

Note [When buffers are shared]
    As DDP shares them: all of them, at the start of a run, and before the step that follows one whose gradients were
    synced. So not within an accumulation window, and under manual optimization only before the first step.

    A cache may grow on some ranks alone, which would break a broadcast. So only buffers that have one shape everywhere
    are shared. The ranks compare shapes again when the step's all-reduce says that one of them has resized a buffer.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchmetrics import Metric

from lightning_mixedprec.compat.modules import buffer_table
from lightning_mixedprec.compat.process_groups import broadcast_tensors
from lightning_mixedprec.core.names import buffer_aliases, join
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp.rank_agreement import Flag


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
    """See Note [When buffers are shared]."""

    def __init__(self, root: nn.Module, hosts: RankGroup, device: torch.device, resized: Flag) -> None:
        # A metric keeps each rank's own state, and syncs it by itself.
        of_metrics = {module for metric in root.modules() if isinstance(metric, Metric) for module in metric.modules()}
        self._modules = {path: module for path, module in root.named_modules() if module not in of_metrics}
        self._ignored = frozenset(getattr(root, "_ddp_params_and_buffers_to_ignore", ()))
        self._hosts, self._device, self._resized = hosts, device, resized
        self._shared: dict[str, Tensor] = {}  # those that have one shape on all ranks, as they were last seen
        self._shapes: dict[str, tuple[Any, ...]] = {}
        self._is_due = self._must_compare = True
        resized.on_agreement = self._compare_next_time

    def _compare_next_time(self) -> None:
        self._must_compare = True

    def _buffers(self) -> dict[str, Tensor]:
        found = {
            join(path, name): buffer
            for path, module in self._modules.items()
            for name, buffer in buffer_table(module).items()
            if type(buffer) is Tensor and buffer.layout == torch.strided and buffer.device.type == self._device.type
        }
        return {name: buffer for name, buffer in found.items() if name not in self._ignored}

    def share(self, compare: bool = True) -> None:
        if self._hosts.size == 1:
            return
        buffers = self._buffers()
        shapes = _shapes(buffers)
        if compare or self._must_compare:
            by_rank = self._hosts.all_gather(shapes)
            alike = [name for name in sorted(shapes) if all(other.get(name) == shapes[name] for other in by_rank)]
            self._shapes, self._must_compare = shapes, False
            self._shared = {name: buffers[name] for name in alike}
        # One that a hook has resized since the comparison sits this step out.
        self._shared = {
            name: buffers[name].detach() if shapes.get(name) == self._shapes[name] else last
            for name, last in self._shared.items()
        }
        broadcast_tensors(list(self._shared.values()))

    def begin_run(self) -> None:
        self.share()
        self._is_due = True

    def share_if_due(self, training: bool) -> None:
        if self._is_due:
            self.share(compare=not training)
        self._is_due = False

    def after_training_step(self, synced: bool) -> None:
        self._is_due = synced
        self._resized.raised = self._hosts.size > 1 and _shapes(self._buffers()) != self._shapes


def _shapes(buffers: dict[str, Tensor]) -> dict[str, tuple[Any, ...]]:
    return {name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items()}
