"""Keeping the optimizers' state on the host until the update, where the activations need its room."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.allocator import owns_storage, replace_values
from lightning_mixedprec.compat.dtensor import local_part
from lightning_mixedprec.compat.modules import is_view
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.optim.chained import members_of


class ParkedState:
    """Each tensor keeps its identity, and may be read or saved meanwhile."""

    def __init__(self, optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self._optimizers, self._device = optimizers, device
        self._parked: dict[int, Tensor] = {}

    def on_device(self) -> Iterator[Tensor]:
        states = [getattr(member, "state", {}) for optimizer in self._optimizers for member in members_of(optimizer)]
        found = {id(tensor): tensor for state in states for tensor in tensors_in(list(state.values()))}
        return (tensor for key, tensor in found.items() if key not in self._parked)

    def _movable(self) -> Iterator[Tensor]:
        """One that shares its memory would part from the others."""
        for tensor in self.on_device():
            part = local_part(tensor)
            if type(part) is Tensor and part.ndim and part.layout == torch.strided and part.device == self._device:
                is_own = isinstance(tensor, DTensor) or not is_view(part)
                yield from [tensor] if is_own and owns_storage(part) else []

    @property
    def movable_bytes(self) -> int:
        return sum(local_part(tensor).nbytes for tensor in self._movable())

    @property
    def parked_bytes(self) -> int:
        return sum(local_part(tensor).nbytes for tensor in self._parked.values())

    def park(self) -> None:
        for tensor in list(self._movable()):
            values = torch.empty_like(local_part(tensor), device="cpu", pin_memory=self._device.type == "cuda")
            replace_values(tensor, values.copy_(local_part(tensor)))
            self._parked[id(tensor)] = tensor

    def bring_back(self) -> None:
        for key, tensor in list(self._parked.items()):
            replace_values(tensor, torch.empty_like(part := local_part(tensor), device=self._device).copy_(part))
            del self._parked[key]
