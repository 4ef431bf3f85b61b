"""Moving a few numbers between the host and a device, without waiting for the work that is queued there."""

from typing import Any

import torch
from torch import Tensor

DEVICES_WITH_EVENTS = ("cpu", "cuda")


class Download:
    """Starts the copy at once. `tolist` waits for that copy alone, where a tensor's own would wait for the stream."""

    def __init__(self, tensor: Tensor) -> None:
        self._arrival = None
        if tensor.device.type in DEVICES_WITH_EVENTS:
            device = torch.get_device_module(tensor.device.type)
            stream = device.current_stream(tensor.device)
            tensor = tensor.to("cpu", non_blocking=True)
            self._arrival = device.Event()
            self._arrival.record(stream)
        self._tensor = tensor

    @property
    def has_arrived(self) -> bool:
        if self._arrival is not None and self._arrival.query():
            self._arrival = None
        return self._arrival is None

    def tolist(self) -> Any:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tensor.tolist()


def upload(values: list[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for the stream."""
    host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)
