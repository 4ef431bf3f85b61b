"""Private state that running a batch a second time must see as it was, or leave as it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_mixedprec._private.fsdp import ShardedModel

_REGISTRIES = frozenset(vars(nn.Module())) - {"_buffers", "training"}


@contextmanager
def at_global_step(trainer: Trainer, step: int) -> Iterator[None]:
    loop = trainer.fit_loop.epoch_loop
    automatic = trainer.lightning_module.automatic_optimization
    progress = (
        loop.automatic_optimization.optim_progress.optimizer.step
        if automatic
        else loop.manual_optimization.optim_step_progress
    )
    now, progress.total.completed = progress.total.completed, step
    try:
        yield
    finally:
        progress.total.completed = now


@contextmanager
def off_the_record(model: ShardedModel) -> Iterator[None]:
    """The next step's all-reduce hears nothing of the collectives that ran, or the parameters that went unused."""
    signature, unused = model._signature, dict(model._unused)
    try:
        yield
    finally:
        model._signature, model._unused = signature, unused


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes and its table of buffers, without torch's tables of parameters, children and hooks."""
    return {name: value for name, value in vars(module).items() if name not in _REGISTRIES}
