"""The loss, the learning rate, the scale, the norm and the skips of a run's steps, at no cost to a step."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lightning_mixedprec.diagnostics.training import StepRecord
from lightning_mixedprec.stored import stored

# "step", "scale", "norm", "skips", "lr" and "loss". Until it is read, the loss is a list of tensors on the device.
Point = dict[str, Any]

_MOST_POINTS = 2000
_FIRST_STEPS = 10


def point_of(step: int, record: StepRecord, losses: Sequence[Tensor] = (), lr: float | None = None) -> Point:
    norm = record.norm if math.isfinite(record.norm) else None
    loss = list(losses) or None
    return {"step": step, "scale": record.scale, "norm": norm, "skips": int(record.skipped), "lr": lr, "loss": loss}


def learning_rates(optimizers: Sequence[Any]) -> dict[int, float]:
    """The largest of each optimizer, by its `id`. One that is a tensor is left out, since reading it would wait."""
    rates = {}
    for optimizer in optimizers:
        if plain := [group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), (int, float))]:
            rates[id(optimizer)] = float(max(plain))
    return rates


def losses_in(outputs: Any) -> list[Tensor]:
    """From what `on_train_batch_end` gets. Lightning has divided it by the number of batches in a step."""
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else None
    return [loss] if isinstance(loss, Tensor) and loss.numel() == 1 and not loss.requires_grad else []


def read_losses(points: Sequence[Point], gather: Callable[[Any], list[Any]]) -> None:
    """Turn the losses that are still tensors into their mean over the ranks."""
    unread = {at: sum(map(float, p["loss"])) for at, p in enumerate(points) if isinstance(p["loss"], list)}
    ranks = gather(unread)
    for at in set().union(*ranks):
        losses = [of_rank[at] for of_rank in ranks if at in of_rank]
        points[at]["loss"] = sum(losses) / len(losses)


def onset_of_divergence(points: Sequence[Point]) -> int | None:
    """The index from which the loss has stayed at over twice its first level, while the norm grew tenfold."""
    if any(not isinstance(point["loss"], float) for point in points):
        return None
    losses = [point["loss"] for point in points]
    for onset in range(1, len(points) - 1):
        first = [point for point in points[: min(onset, _FIRST_STEPS)] if math.isfinite(point["loss"])]
        level = statistics.median(abs(point["loss"]) for point in first) if first else math.inf
        if not losses[onset] > 2 * level or not math.isfinite(losses[onset - 1]):
            continue
        if any(loss <= 2 * level for loss in losses[onset:]):
            continue
        risen = [loss for loss in losses[onset:] if math.isfinite(loss)]
        norms = [point["norm"] for point in points[:onset] if point["norm"] is not None][:_FIRST_STEPS]
        if not (risen and norms) or (len(risen) < 3 and max(risen) < 10 * level):
            continue
        if any(point["skips"] or (point["norm"] or 0) > 10 * statistics.median(norms) for point in points[onset:]):
            return onset
    return None


@stored
class Timeline:
    """A whole run in bounded memory. When it is full neighbours merge, keeping every skip and the worst values."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._width, self._steps = 1, 0

    def add(self, step: int, record: StepRecord, losses: Sequence[Tensor] = (), lr: float | None = None) -> None:
        point = point_of(step, record, losses, lr)
        if self._steps % self._width:
            point = _merged(self.points.pop(), point)
        self.points.append(point)
        self._steps += 1
        if self._steps == _MOST_POINTS * self._width:
            self.points, self._width = list(map(_merged, self.points[::2], self.points[1::2])), 2 * self._width


def _merged(first: Point, second: Point) -> Point:
    higher = max(first, second, key=lambda point: point["norm"] or 0)
    scale, skips = min(first["scale"], second["scale"]), first["skips"] + second["skips"]
    return {**higher, "step": first["step"], "scale": scale, "skips": skips}
