"""The one module through which diagnostics reach the strategy, the runtime and the precision plugin."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed import fsdp as torch_fsdp
from torch.optim import Optimizer

from lightning_mixedprec.callbacks.token_weighted_loss import TokenWeightedLoss, count_tokens
from lightning_mixedprec.checkpoint.resume import randomness
from lightning_mixedprec.compat.lightning import Callback, DDPStrategy, LightningModule, SingleDeviceStrategy, Trainer
from lightning_mixedprec.core.autocast import without_autocast
from lightning_mixedprec.core.names import lineage
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp import forward_hooks
from lightning_mixedprec.optim.safety import find_rounding_risks
from lightning_mixedprec.parallelize.parallelized import Parallelized
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.precisions import PRECISIONS
from lightning_mixedprec.precision import regions
from lightning_mixedprec.precision.full_precision import full_precision
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.precision.record import StepRecord, measure_stock_step, stock_scaler
from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy

capture_random_state, restore_random_state = randomness.capture, randomness.restore
FULL_PRECISION_FILE = full_precision.__code__.co_filename
# The code that casts activations as the plan says, and the code that gathers and reduces.
PLAN_FILES = (forward_hooks.__file__, regions.__file__)
RUNTIME_FOLDERS = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (forward_hooks, torch_fsdp))


def has_our_plugin(trainer: Trainer) -> bool:
    return isinstance(trainer.precision_plugin, MixedPrecisionPlugin)


def plan_of(trainer: Trainer) -> Plan | None:
    plugin = trainer.precision_plugin
    return plugin.plan if isinstance(plugin, MixedPrecisionPlugin) else None


def compute_dtype(trainer: Trainer) -> torch.dtype:
    if plan := plan_of(trainer):
        return plan.autocast or plan.compute
    precision = trainer.precision_plugin.precision
    return PRECISIONS[precision].compute if precision in PRECISIONS else torch.bfloat16


def loss_scale(trainer: Trainer) -> float:
    plugin = trainer.precision_plugin
    if isinstance(plugin, MixedPrecisionPlugin):
        return plugin.loss_scale
    scaler = stock_scaler(trainer)
    return scaler.get_scale() if scaler else 1.0


def hear_stock_steps(callback: Callback, trainer: Trainer, listener: Callable[[Trainer, StepRecord], None]) -> None:
    """Under a plugin that publishes no records, make one before each update.

    The hook is set on the instance, because our plugin takes a slower way for any callback that overrides it.
    """

    def measure(trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        type(callback).on_before_optimizer_step(callback, trainer, module, optimizer)  # a subclass's
        listener(trainer, measure_stock_step(trainer, optimizer))

    vars(callback).pop("on_before_optimizer_step", None)
    if not has_our_plugin(trainer):
        vars(callback)["on_before_optimizer_step"] = measure


def published_records(trainer: Trainer) -> list[StepRecord]:
    plugin = trainer.precision_plugin
    return plugin.records if isinstance(plugin, MixedPrecisionPlugin) else []


def from_each_rank(trainer: Trainer, value: Any) -> list[Any]:
    return RankGroup.world(trainer.world_size).all_gather(value)


def weights_without_master(optimizer: Optimizer) -> set[Tensor]:
    """Those whose updates round to the nearest 16-bit value, as seen after a step."""
    return {found.parameter for found in find_rounding_risks(optimizer, stepped=True) if found.what == "weight"}


def kept_in_fp32(trainer: Trainer) -> list[str]:
    """The run's own `keep_fp32`, as text. A class or a predicate is given as the paths of the fp32 regions."""
    strategy, plan = trainer.strategy, plan_of(trainer)
    if plan is None or not isinstance(strategy, FSDP2Strategy):
        return []
    entries = strategy.settings.keep_fp32.entries
    written = [entry for entry in entries if isinstance(entry, str)]
    if len(written) == len(entries):
        return written
    regions = [path for path, dtype in plan.regions if dtype.itemsize > 2]
    known = set(regions)
    return [*written, *(path for path in regions if known.isdisjoint(lineage(path)[:-1]))]


def _token_weighting(trainer: Trainer) -> TokenWeightedLoss | None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return next((callback for callback in callbacks if isinstance(callback, TokenWeightedLoss)), None)


def has_no_weight(trainer: Trainer, batch: Any) -> bool:
    """Whether `TokenWeightedLoss` leaves the batch out, so that a NaN in its loss does no harm."""
    weighting = _token_weighting(trainer)
    if weighting is None:
        return False
    count = count_tokens(trainer.lightning_module, batch) if weighting.count is None else weighting.count(batch)
    return bool(count == 0)


def unweighted_tokens(trainer: Trainer, batch: Any) -> int | None:
    """How many labels the batch's loss is a mean over, unless `TokenWeightedLoss` is at work or there are none."""
    if _token_weighting(trainer):
        return None
    count = count_tokens(trainer.lightning_module, batch)
    return None if count is None else int(count)


def has_known_strategy(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, (FSDP2Strategy, DDPStrategy, SingleDeviceStrategy))


def _layout(trainer: Trainer) -> Parallelized | None:
    return Parallelized.of(trainer.lightning_module) if isinstance(trainer.strategy, FSDP2Strategy) else None


@contextmanager
def extra_forward(trainer: Trainer, training: bool = True) -> Iterator[None]:
    """Surrounds a call of a step method that Lightning did not make."""
    layout = _layout(trainer)
    with layout.step(training) if layout else nullcontext(), trainer.precision_plugin.forward_context():
        yield


@contextmanager
def extra_backward(trainer: Trainer, loss: Tensor, kwargs: dict[str, Any]) -> Iterator[None]:
    """Surrounds a backward pass that the plugin did not start."""
    layout = _layout(trainer)
    with (
        layout.not_direct() if layout else nullcontext(),
        layout.runtime.backward(loss, kwargs) if layout and layout.runtime else nullcontext(),
        without_autocast(trainer.lightning_module.device.type),
    ):
        yield


@contextmanager
def off_the_record(trainer: Trainer) -> Iterator[None]:
    """The next step's all-reduce hears nothing of the collectives that ran, or the parameters that went unused."""
    layout = _layout(trainer)
    with layout.runtime.replaying() if layout and layout.runtime else nullcontext():
        yield
