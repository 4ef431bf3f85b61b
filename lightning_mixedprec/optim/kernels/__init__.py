"""Choosing the code that updates a batch. A fused kernel is loaded at the first step that needs it."""

import importlib
import warnings
from collections.abc import Callable
from functools import cache

from lightning_mixedprec.optim.kernels import reference
from lightning_mixedprec.optim.kernels.batch import Batch, Rule

Kernel = Callable[[Batch, Rule], None]


def kernel_for(batch: Batch, fused: bool | None) -> Kernel:
    if fused is False:
        return reference.update
    found = _load(batch.device.type) if batch.addressable else "a parameter is a tensor subclass"
    if not isinstance(found, str):
        return found
    if fused:
        raise RuntimeError(f"MasterAdamW(fused=True) has no fused kernel here: {found}. Or leave `fused` out.")
    _warn_once(found)
    return reference.update


@cache
def _load(device_type: str) -> Kernel | str:
    """The fused kernel, or why there is none."""
    if device_type not in ("cpu", "cuda"):
        return f"none is written for {device_type} devices"
    try:
        return importlib.import_module(f"{__name__}.{device_type}").load()
    except ImportError as error:
        return str(error)


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"MasterAdamW is using plain tensor operations, which are several times slower than its fused kernels: "
        f"{reason}. Pass fused=False to accept this.",
        stacklevel=2,
    )
