"""Learning how each optimizer step went, under our precision plugin or under Lightning's."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import Callback, LightningModule, Trainer
from lightning_mixedprec.compat.trainer import unscales_itself
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.precision.grad_norm import read_norm
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.precision.record import StepRecord


def has_our_plugin(trainer: Trainer) -> bool:
    return isinstance(trainer.precision_plugin, MixedPrecisionPlugin)


def loss_scale(trainer: Trainer) -> float:
    plugin = trainer.precision_plugin
    if isinstance(plugin, MixedPrecisionPlugin):
        return plugin.loss_scale
    scaler = getattr(plugin, "scaler", None)
    return 1.0 if scaler is None else scaler.get_scale()


def hear_stock_steps(callback: Callback, trainer: Trainer, listener: Callable[[Trainer, StepRecord], None]) -> None:
    """Under a plugin that publishes no records, make one before each update.

    The hook is set on the instance, because our plugin takes a slower way for any callback that overrides it.
    """

    def measure(trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        scale = loss_scale(trainer)
        norm = read_norm(parameters_of(optimizer), None) / (scale if unscales_itself(optimizer) else 1.0)
        listener(trainer, StepRecord(optimizer, norm, scale, not math.isfinite(norm), scale))

    vars(callback).pop("on_before_optimizer_step", None)
    if not has_our_plugin(trainer):
        vars(callback)["on_before_optimizer_step"] = measure


def published_records(trainer: Trainer) -> list[StepRecord]:
    plugin = trainer.precision_plugin
    return plugin.records if isinstance(plugin, MixedPrecisionPlugin) else []


def from_each_rank(trainer: Trainer, value: Any) -> list[Any]:
    return RankGroup.world(trainer.world_size).all_gather(value)
