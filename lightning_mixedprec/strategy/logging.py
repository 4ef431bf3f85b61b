"""Numbers computed from shards, such as a gradient's norm, are DTensors. Logging and `torch.tensor` need plain ones."""

from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.compat.patch import MethodPatch, Patch
from lightning_mixedprec.core.dtensors import whole


def log_whole_values(module: LightningModule) -> Patch:
    return MethodPatch(module, "log", _log)


def _log(log: Callable[..., None], /, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(value, DTensor):
        if kwargs.get("rank_zero_only"):
            raise RuntimeError(
                f"{name!r} is computed from shards, so logging it takes every rank. Log it without rank_zero_only."
            )
        value = whole(value)
    log(name, value, *args, **kwargs)
