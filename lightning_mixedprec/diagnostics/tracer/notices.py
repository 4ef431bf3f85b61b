"""What the tracer warns of though no step was skipped: a spike of the norm, and an overflow that the loss hides."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.compat.operations import readable
from lightning_mixedprec.core.names import parameter_names, some
from lightning_mixedprec.diagnostics.history import Point
from lightning_mixedprec.diagnostics.replay.accuracy import check_accuracy
from lightning_mixedprec.diagnostics.replay.batch import RecordedBatch
from lightning_mixedprec.diagnostics.replay.causes import Cause, FirstBatch
from lightning_mixedprec.diagnostics.replay.experiments import Experiments
from lightning_mixedprec.diagnostics.report.text import percent, printable
from lightning_mixedprec.diagnostics.training import from_each_rank, loss_scale
from lightning_mixedprec.diagnostics.watch.operations import shown_path

_FEWEST_NORMS = 10
_NAMED_SHARE, _MOST_NAMED = 0.9, 4


@dataclass(frozen=True)
class Notice:
    kind: Literal["spike", "validation", "overflow"]
    step: int
    modules: tuple[str, ...]
    found: str
    fix: str
    saved_batch: str | None = None

    def __str__(self) -> str:
        saved = f"\n  The batch is saved in {self.saved_batch}" if self.saved_batch else ""
        return f"Step {self.step}: {printable(self.found)}\n  Fix: {printable(self.fix)}{saved}"


def is_spike(norm: float, earlier: Sequence[float], factor: float) -> bool:
    """A run's first few norms vary more, so the factor is squared until there are enough."""
    if not earlier:
        return False
    return norm > (factor if len(earlier) >= _FEWEST_NORMS else factor * factor) * statistics.median(earlier) > 0


def spike_notice(trainer: Trainer, step: int, norm: float, earlier: Sequence[float], cause: Cause | None) -> Notice:
    """A collective. The step's gradients are still there, and a scale or clipping does not change their shares."""
    mine: Counter[str] = Counter()
    for parameter, name in parameter_names(trainer.lightning_module).items():
        if (gradient := readable(parameter.grad)) is not None:
            mine[name.rpartition(".")[0]] += gradient.detach().abs().norm(dtype=torch.float64).item() ** 2
    squares = sum(from_each_rank(trainer, mine), Counter[str]())
    shares: dict[str, float] = {}
    for path, square in squares.most_common(_MOST_NAMED):
        if sum(shares.values()) < _NAMED_SHARE and math.isfinite(square):
            shares[path] = square / squares.total()
    found = f"the gradient norm spiked to {norm:.3g}, {norm / statistics.median(earlier):,.0f} times its recent median."
    if shares:
        found += f" Its square is carried by {some(f'{shown_path(p)} ({percent(s)})' for p, s in shares.items())}."
    if cause:
        return Notice("spike", step, tuple(shares), f"{found} Cause: {cause.found}.", cause.fix)
    fix = "Set gradient_clip_val. If it recurs, look at this batch or lower the learning rate."
    return Notice("spike", step, tuple(shares), found, fix)


def overflow_notice(trainer: Trainer, recorded: RecordedBatch, first: FirstBatch, points: list[Point]) -> Notice | None:
    """A collective. Many overflows do no harm, as in a GELU's cube, so fp32 decides."""
    accuracy = check_accuracy(Experiments(trainer, recorded), loss_scale(trainer), first, points)
    result = accuracy.result
    overflowed = [path for path in result.suspects if result.own_errors[path].overflowed]
    if not (result.differs and accuracy.cure and overflowed):
        return None
    path, line = overflowed[0], result.own_errors[overflowed[0]].line
    found = (
        f"{shown_path(path)} overflowed fp16{f' at {line}' if line else ''}, and the loss stayed finite: "
        f"{result.loss:.4g}, against {result.fp32_loss:.4g} in fp32."
    )
    return Notice("overflow", recorded.step, (path,), found, accuracy.cure.advice)
