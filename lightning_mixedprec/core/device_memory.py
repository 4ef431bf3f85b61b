"""How much memory a device has."""

import psutil
import torch


def memory_of(device: torch.device, ranks: int) -> int:
    """On a CPU, the share of each of the `ranks` that use it."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // ranks
