"""The causes that are not precision: a run that diverges, and a batch unlike the others."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.compat.operations import readable
from lightning_mixedprec.diagnostics.history import Point, onset_of_divergence, read_losses
from lightning_mixedprec.diagnostics.replay.batch import RecordedBatch
from lightning_mixedprec.diagnostics.replay.experiments import Experiments
from lightning_mixedprec.diagnostics.replay.trial import Settings
from lightning_mixedprec.diagnostics.training import from_each_rank
from lightning_mixedprec.diagnostics.watch.operations import named_tensors

NOT_PRECISION = "Precision is not the cause."
_ABOVE_FIRST_BATCH, _ABOVE_OWN_MEDIAN = 100, 10_000
_GROWTH, _EXPLOSION = 10, 1000  # of the loss or the norm
_SAMPLE = 2**20


@dataclass(frozen=True)
class Cause:
    kind: Literal["divergence", "data"]
    found: str
    fix: str
    tensor: str | None = None
    rank: int = 0


class _OnHost:
    def __init__(self, tensor: Tensor) -> None:
        self.values, self.device = tensor.detach().to("cpu", copy=True), tensor.device


class FirstBatch:
    """The run's first batch, kept on the host. It shows what an ordinary range is, and what the loss once was."""

    def __init__(self, recorded: RecordedBatch) -> None:
        self.step = recorded.step
        self.loss: float | None = None
        self.largest = {name: sizes.max().item() for name, sizes in _sizes(recorded.batch).items()}
        parked = apply_to_collection((recorded.batch, recorded.attributes), Tensor, _OnHost, allow_frozen=True)
        self._recorded = replace(recorded, batch=parked[0], attributes=parked[1])

    def note_loss(self, losses: list[Tensor], trainer: Trainer) -> None:
        if self.loss is None:
            self.loss = float(losses[0]) * trainer.accumulate_grad_batches if losses else math.nan

    def recorded(self) -> RecordedBatch:
        parked = self._recorded.batch, self._recorded.attributes
        back = apply_to_collection(parked, _OnHost, lambda each: each.values.to(each.device), allow_frozen=True)
        return replace(self._recorded, batch=back[0], attributes=back[1])


def _sizes(batch: Any) -> dict[str, Tensor]:
    """The finite magnitudes of each floating-point tensor, with zeros for the rest."""
    tensors = {name: readable(tensor) for name, tensor in named_tensors(batch, "batch").items()}
    floats = {name: t for name, t in tensors.items() if t is not None and t.is_floating_point() and t.itemsize > 1}
    return {name: tensor.detach().abs().nan_to_num(0.0, 0.0) for name, tensor in floats.items()}


def _outliers(recorded: RecordedBatch, first: FirstBatch) -> dict[str, tuple[float, float]]:
    """For each tensor that is far out of its usual range, its largest value and the usual one."""
    found = {}
    for name, sizes in _sizes(recorded.batch).items():
        largest, usual = sizes.max().item(), first.largest.get(name, 0.0)
        if largest > _ABOVE_FIRST_BATCH * usual > 0:
            found[name] = largest, usual
        elif largest and recorded.step == first.step:
            sample = sizes.flatten()[:: sizes.numel() // _SAMPLE + 1].float()
            median = sample[sample > 0].median().item()
            if largest > _ABOVE_OWN_MEDIAN * median:
                found[name] = largest, 10 * median
    return found


def odd_batch(trainer: Trainer, recorded: RecordedBatch, first: FirstBatch) -> Cause | None:
    """A collective."""
    for rank, outliers in enumerate(from_each_rank(trainer, _outliers(recorded, first))):
        for name, (largest, usual) in outliers.items():
            found = f"{name} reaches {largest:.3g} on rank {rank}, where its values usually stay near {usual:.3g}"
            fix = f"{NOT_PRECISION} Drop that sample, or clamp {name} to {usual:.3g} in the dataset."
            return Cause("data", found, fix, name, rank)
    return None


def diverging(trainer: Trainer, points: list[Point]) -> Cause | None:
    """By the recent losses and norms alone. A collective."""
    read_losses(points, lambda losses: from_each_rank(trainer, losses))
    return divergence_in(points)


def divergence_in(points: list[Point]) -> Cause | None:
    if (onset := onset_of_divergence(points)) is None:
        return None
    highest = max(point["loss"] for point in points[onset:] if math.isfinite(point["loss"] or math.nan))
    before = points[onset - 1]
    found = f"the run diverges: the loss rose from {before['loss']:.3g} at step {before['step']} to {highest:.3g}"
    return _divergence(found, points[: onset + 1], highest > _EXPLOSION * abs(before["loss"]))


def _divergence(found: str, points: list[Point], exploded: bool) -> Cause:
    rate = max((point["lr"] for point in points if point["lr"] and not point["skips"]), default=None)
    factor = 100 if exploded else 10
    lower = f"from {rate:g} to {rate / factor:g} or less" if rate else f"{factor} times or more"
    fix = f"{NOT_PRECISION} Restart from before the rise, and lower the learning rate {lower}."
    return Cause("divergence", found, f"{fix} Warm-up and gradient_clip_val help too.")


def other_cause(experiments: Experiments, first: FirstBatch, points: list[Point]) -> Cause | None:
    """For a batch that went wrong."""
    trainer, recorded = experiments.trainer, experiments.recorded
    if odd := odd_batch(trainer, recorded, first):
        clamped = experiments.of_batch(_clamped(recorded, first)).result(Settings())
        # A batch that was finite, but not as in fp32, is not cured by being finite still.
        if clamped.finite and not (clamped.differs and experiments.result(Settings()).finite):
            return odd
    return diverging(trainer, points) or _weights_went_bad(experiments, first, points)


def harmful_outlier(experiments: Experiments, first: FirstBatch) -> Cause | None:
    """For a batch that came out as in fp32. Its range does harm if clamping takes away most of the gradient."""
    odd = odd_batch(experiments.trainer, experiments.recorded, first)
    if odd is None:
        return None
    clamped = experiments.of_batch(_clamped(experiments.recorded, first)).fp32
    return odd if experiments.fp32.norm > _EXPLOSION * clamped.norm else None


def _clamped(recorded: RecordedBatch, first: FirstBatch) -> RecordedBatch:
    tensors = named_tensors(recorded.batch, "batch")
    limits = {id(tensors[name]): usual for name, (_, usual) in _outliers(recorded, first).items()}

    def clamp(tensor: Tensor) -> Tensor:
        return tensor.clamp(-limits[id(tensor)], limits[id(tensor)]) if id(tensor) in limits else tensor

    return replace(recorded, batch=apply_to_collection(recorded.batch, Tensor, clamp, allow_frozen=True))


def _weights_went_bad(experiments: Experiments, first: FirstBatch, points: list[Point]) -> Cause | None:
    """One update can be too much, and leave no trend. Then the first batch, which once was fine, has gone bad too."""
    norms = [point["norm"] for point in points if not point["skips"] and point["norm"] is not None]
    if not norms:
        return None
    losses = from_each_rank(experiments.trainer, math.nan if first.loss is None else first.loss)
    then = sum(losses) / len(losses)
    if not math.isfinite(then) or experiments.fp32.loss <= _GROWTH * abs(then):
        return None
    now = experiments.of_batch(first.recorded()).fp32
    if not now.loss > _GROWTH * abs(then) or now.norm <= _GROWTH * norms[0]:
        return None
    found = f"the run diverges: the first batch's loss was {then:.3g}, and is now {now.loss:.3g} in fp32"
    return _divergence(found, points, now.loss > _EXPLOSION * abs(then))
