"""Which parameters and buffers differ between two runs by more than rounding explains."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mixedprec.cli.verify.runs import State

_NOISE = 4  # times what two runs that are both right differ by


class Update(NamedTuple):
    before: State
    after: State

    def of(self, name: str) -> Tensor:
        """A tensor that was made or resized in the run counts from zero."""
        after, before = self.after[name], self.before.get(name)
        moved = after - before if before is not None and before.shape == after.shape else after
        return torch.where(after.isfinite(), moved, 0) if before is not None and not before.isfinite().all() else moved


@dataclass(frozen=True)
class Difference:
    name: str
    share: float | None  # of the expected update; None if there is no such number
    text: str


def _length(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs(), dtype=torch.float64))


def length_of(update: Update, buffers: set[str]) -> float:
    return sum(_length(update.of(name)) ** 2 for name in update.after if name not in buffers) ** 0.5


def _error(one: Update, other: Update, name: str) -> float:
    if name not in other.after or other.after[name].shape != one.after[name].shape:
        return torch.inf
    return _length((one.of(name) - other.of(name)).nan_to_num(torch.inf, torch.inf, torch.inf))


def distance(one: Update, other: Update, buffers: set[str]) -> float:
    """As a share of the first's length."""
    errors = (_error(one, other, name) for name in one.after if name not in buffers)
    return sum(error**2 for error in errors) ** 0.5 / max(length_of(one, buffers), 1e-30)


def in_full_precision(expected: Update, found: Update, buffers: set[str], again: Update | None) -> list[Difference]:
    """`again` is another run that is as right as `expected`."""
    total, differences = length_of(expected, buffers), []
    for name, value in expected.after.items():
        wanted = _length(expected.of(name))
        limit = 2e-3 * wanted + 1e-5 * total + 3e-7 * _length(value.nan_to_num(0, 0, 0))
        limit += _NOISE * _error(expected, again, name) if again else 0
        if (error := _error(expected, found, name)) > limit:
            differences.append(_difference(name, found, error, wanted, buffers))
    return _worst_first(differences)


def in_16_bits(exact: Update, autocast: Update, found: Update, buffers: set[str]) -> list[Difference]:
    """`found` must be about as near to `exact` as `autocast` is."""
    total, usual, differences = length_of(exact, buffers), distance(exact, autocast, buffers), []
    for name, value in exact.after.items():
        wanted, plain = _length(exact.of(name)), _error(exact, autocast, name)
        limit = _NOISE * max(plain, usual * wanted) + 0.1 * wanted + 0.01 * total
        limit += 2**-7 * _length(value.nan_to_num(0, 0, 0)) if name in buffers else 0
        error = _error(exact, found, name)
        is_stuck = error < torch.inf and not found.of(name).any() and wanted > 1e-4 * total and plain < wanted / 2
        if error > limit or is_stuck:
            differences.append(_difference(name, found, error, wanted, buffers))
    return _worst_first(differences)


def _difference(name: str, found: Update, error: float, wanted: float, buffers: set[str]) -> Difference:
    if error == torch.inf:
        return Difference(name, None, "is not finite, is missing or has another shape")
    if not wanted:
        return Difference(name, None, "changed, and should not have")
    if not found.of(name).any():
        return Difference(name, 1.0, "did not change")
    share = error / wanted
    return Difference(name, share, f"has {'a change' if name in buffers else 'an update'} that is {share:.1%} off")


def _worst_first(differences: list[Difference]) -> list[Difference]:
    return sorted(differences, key=lambda each: -torch.inf if each.share is None else -each.share)
