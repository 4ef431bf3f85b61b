"""Numbers computed from shards, such as a gradient's norm, are DTensors. Logging and `torch.tensor` need plain ones."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from lightning.pytorch import LightningModule
from torch.distributed.tensor import DTensor

from lightning_mixedprec.core.dtensors import whole


def log_whole_values(module: LightningModule) -> Callable[[], Any]:
    """Returns the call that undoes it."""
    if "log" in vars(module):
        return lambda: None
    vars(module)["log"] = update_wrapper(partial(_log, module.log), module.log)
    return partial(vars(module).pop, "log", None)


def _log(log: Callable[..., None], /, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(value, DTensor):
        if kwargs.get("rank_zero_only"):
            raise RuntimeError(
                f"{name!r} is computed from shards, so logging it takes every rank. Log it without rank_zero_only."
            )
        value = whole(value)
    log(name, value, *args, **kwargs)
