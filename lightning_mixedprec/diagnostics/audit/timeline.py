"""The loss scale, the gradient norm and the skips of a whole run, in bounded memory."""

import math
from typing import Any

from lightning_mixedprec.diagnostics.training import StepRecord

_MOST_POINTS = 2000


class Timeline:
    """When it is full, neighbours merge: a point keeps the lowest scale, the highest norm and every skip."""

    def __init__(self) -> None:
        self.points: list[dict[str, Any]] = []
        self._width, self._steps = 1, 0

    def add(self, step: int, record: StepRecord) -> None:
        norm = record.norm if math.isfinite(record.norm) else None
        point = {"step": step, "scale": record.scale, "norm": norm, "skips": int(record.skipped)}
        if self._steps % self._width:
            point = _merged(self.points.pop(), point)
        self.points.append(point)
        self._steps += 1
        if self._steps == _MOST_POINTS * self._width:
            self.points, self._width = list(map(_merged, self.points[::2], self.points[1::2])), 2 * self._width


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    norm = max((point["norm"] for point in (first, second) if point["norm"] is not None), default=None)
    return {
        **first,
        "scale": min(first["scale"], second["scale"]),
        "norm": norm,
        "skips": first["skips"] + second["skips"],
    }
