"""Host memory for tensors on their way to or from a file."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_mixedprec.compat.modules import free_pinned_memory


def host_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="cpu")


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def identity(tensor: Tensor) -> tuple[object, ...]:
    """Equal for two tensors that are the same values in the same memory, as tied weights are."""
    return (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


class Staging:
    """Host copies for a background save. They are reused by the next one, which then pays for no page faults."""

    def __init__(self) -> None:
        self._buffers: dict[str, Tensor] = {}
        self._sources: set[torch.device] = set()

    def copy(self, key: str, tensor: Tensor) -> Tensor:
        """Start a copy. Nothing may read it before `wait`."""
        buffer = self._buffers.get(key)
        if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
            # A buffer made under inference mode could not be written to outside it.
            with torch.inference_mode(False):
                buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=not tensor.is_cpu)
            self._buffers[key] = buffer
        self._sources.add(tensor.device)
        return buffer.copy_(tensor, non_blocking=True)

    def free(self) -> None:
        pinned = any(buffer.is_pinned() for buffer in self._buffers.values()) if torch.cuda.is_initialized() else False
        self._buffers.clear()
        if pinned:
            free_pinned_memory()

    def wait(self) -> None:
        while self._sources:
            device = self._sources.pop()
            torch.get_device_module(device).synchronize(device)
