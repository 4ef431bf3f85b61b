"""The record of a step under one of Lightning's own precision plugins, which publish none."""

import math

from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.compat.trainer import unscales_itself
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.precision.grad_norm import non_finite_flags, read_norm
from lightning_mixedprec.precision.record import StepRecord


def stock_scaler(trainer: Trainer) -> GradScaler | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def measure_stock_step(trainer: Trainer, optimizer: Optimizer) -> StepRecord:
    """Call this in `on_before_optimizer_step`."""
    scaler, parameters = stock_scaler(trainer), parameters_of(optimizer)
    scale = scaler.get_scale() if scaler else 1.0
    norm = read_norm(parameters, None) / (scale if unscales_itself(optimizer) else 1.0)
    if math.isfinite(norm):
        return StepRecord(optimizer, norm, scale, False, scale)
    wanted = scale * scaler.get_backoff_factor() if scaler else scale
    return StepRecord(optimizer, norm, scale, True, wanted, non_finite_flags(parameters))
