"""What the plugin publishes of each step, so that callbacks never walk the gradients again."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.compat.optim import reads_grad_scale
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.precision.grad_norm import non_finite_flags, read_norm
from lightning_mixedprec.stored import stored


@dataclass(frozen=True)
class StepRecord:
    """What one optimizer step saw. All but `non_finite` is the same on every rank."""

    optimizer: Optimizer
    norm: float  # true and global: unscaled, before clipping
    scale: float
    skipped: bool
    wanted_scale: float  # the next scale, were there no floor
    non_finite: dict[Tensor, Tensor] = field(default_factory=dict)  # on a skip: a flag for each local gradient


@stored
@dataclass
class StepCounts:
    steps: int = 0
    skipped_steps: int = 0
    consecutive_skips: int = 0

    def add(self, skipped: bool) -> None:
        self.steps += 1
        self.skipped_steps += skipped
        self.consecutive_skips = self.consecutive_skips + 1 if skipped else 0

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state.get(name, 0) for name in asdict(self)})


# The record of a step under one of Lightning's own precision plugins, which publish none.


def stock_scaler(trainer: Trainer) -> GradScaler | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def measure_stock_step(trainer: Trainer, optimizer: Optimizer) -> StepRecord:
    """Call this in `on_before_optimizer_step`."""
    scaler, parameters = stock_scaler(trainer), parameters_of(optimizer)
    scale = scaler.get_scale() if scaler else 1.0
    # A stock plugin leaves the gradients scaled for an optimizer that unscales them itself.
    norm = read_norm(parameters, None) / (scale if reads_grad_scale(optimizer) else 1.0)
    if math.isfinite(norm):
        return StepRecord(optimizer, norm, scale, False, scale)
    wanted = scale * scaler.get_backoff_factor() if scaler else scale
    return StepRecord(optimizer, norm, scale, True, wanted, non_finite_flags(parameters))
