"""The private settings and records of torch's CUDA allocator."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.modules import storage_of

_C: Any = torch._C


@contextmanager
def expandable_segments() -> Iterator[None]:
    """Unless the user has chosen. Without them batches of varying size leave memory in pieces that cannot be freed."""
    if hasattr(_C, "_accelerator_getAllocatorSettings"):  # from torch 2.12
        given = _C._accelerator_getAllocatorSettings()
    else:
        given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    if "expandable_segments" in given:
        yield
        return
    # A setting that is left out goes back to its default.
    _C._accelerator_setAllocatorSettings(f"{given},expandable_segments:True".lstrip(","))
    try:
        yield
    finally:
        _C._accelerator_setAllocatorSettings(f"{given},expandable_segments:False".lstrip(","))
        _C._accelerator_setAllocatorSettings(given)


@contextmanager
def recording_allocations(device: torch.device) -> Iterator[Callable[[], list[tuple[int, int]]]]:
    """Yields what gives the stream and the change in bytes of each allocation and free, up to the latest."""

    def read() -> list[tuple[int, int]]:
        signs, events = {"alloc": 1, "free_requested": -1}, torch.cuda.memory._snapshot()["device_traces"][device.index]
        return [(e["stream"], signs[e["action"]] * e["size"]) for e in events if e["action"] in signs]

    if _C._cuda_isHistoryEnabled():  # the user's own recording serves
        yield read
        return
    torch.cuda.memory._record_memory_history("all", context=None, stacks="python", clear_history=True)
    try:
        yield read
    finally:
        torch.cuda.memory._record_memory_history(None)


def owns_storage(tensor: Tensor) -> bool:
    """Whether no other tensor has its memory, but for the one that it is a view of."""
    storage = storage_of(tensor)
    return tensor.nbytes == storage.nbytes() and _C._storage_Use_Count(storage._cdata) <= 2 + (tensor._base is not None)


def replace_values(tensor: Tensor, values: Tensor) -> None:
    """Give it other memory for this rank's part, on any device."""
    if isinstance(tensor, DTensor):
        tensor._local_tensor = values
    else:
        tensor.data = values
