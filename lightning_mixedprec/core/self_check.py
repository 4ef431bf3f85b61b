"""Comparing a transformation with the plain way, on the user's own model.

Note [Self-checks]
    Whatever reruns, compiles or fuses the user's code asks `is_due`, which holds in the first training batches in
    which it asks. It then compares `Sketch`es, which take two numbers for each row of a tensor, and falls back or
    raises `SelfCheckError`. That is before the update. Later batches pay for one lookup. What cuts a module's input
    into parts also checks again when a call takes a new path through the module's code, which its graph shows.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mixedprec.compat.autograd import in_backward, in_transform
from lightning_mixedprec.compat.dtensor import local_part
from lightning_mixedprec.compat.operations import arrived, measuring

BATCHES = 2
_LARGEST = 1e15  # so that the squares of a mask stay finite
_AT_ONCE = 2**24  # elements


class SelfCheckError(RuntimeError):
    """A transformation does not give the plain way's result on this model."""


class FirstBatches:
    """One model's count of training batches, and those in which each check has run."""

    current: "FirstBatches | None" = None

    def __init__(self, paths: dict[int, str]) -> None:
        self.paths = paths  # of the modules, by their ids
        self._batch = 0
        self._checked: dict[Hashable, set[int]] = {}

    @contextmanager
    def training_step(self) -> Iterator[None]:
        outer, FirstBatches.current, self._batch = FirstBatches.current, self, self._batch + 1
        try:
            yield
        finally:
            FirstBatches.current = outer

    def is_due(self, check: Hashable, batches: int = BATCHES) -> bool:
        checked = self._checked.setdefault(check, set())
        if len(checked) < batches:
            checked.add(self._batch)
        return self._batch in checked


def is_due(check: str, subject: object, batches: int = BATCHES) -> bool:
    first = FirstBatches.current
    if first is None or not torch.is_grad_enabled() or in_backward() or in_transform():
        return False
    return first.is_due((check, id(subject)), batches)


def path_of(module: object) -> str:
    return FirstBatches.current.paths.get(id(module), type(module).__name__) if FirstBatches.current else "the model"


def pattern(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Values with no structure, from no generator."""
    count = torch.Size(shape).numel()
    return torch.arange(count, device=like.device).mul_(40503).remainder_(65521).float().cos_().view(tuple(shape))


class Sketch(NamedTuple):
    """For each row its length, and its product with a fixed vector."""

    shape: torch.Size
    dtype: torch.dtype
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "Sketch":
        with measuring():
            part = arrived(local_part(tensor))
            part = part.detach() if type(part).__torch_dispatch__ is Tensor.__torch_dispatch__ else part
            if type(part) is not Tensor or part.layout != torch.strided or part.is_nested or not part.numel():
                return cls(torch.Size(), tensor.dtype, torch.zeros(2, 0, device="cpu"))
            part = part.resolve_conj().resolve_neg()
            rows = torch.atleast_2d(torch.view_as_real(part) if part.is_complex() else part)
            rows, pieces = rows.flatten(0, -2), []
            vector = pattern(rows, rows.shape[1:]) * 2**0.5
            for piece in rows.split(max(1, _AT_ONCE // rows.shape[1])):
                piece = piece.float().nan_to_num(0, 0, 0).clamp_(-_LARGEST, _LARGEST)
                pieces.append(torch.stack([piece.norm(dim=1), piece.mul_(vector).sum(1)]))
            return cls(part.shape, tensor.dtype, torch.cat(pieces, 1))


def difference(found: Sequence[Sketch], expected: Sequence[Sketch], most_rows: bool = False) -> float:
    """The largest relative one. With `most_rows`, that of the worst row once a quarter are set aside.

    Rounding can send a few tokens to another expert, which changes their rows altogether.
    """
    if [sketch.shape for sketch in found] != [sketch.shape for sketch in expected]:
        return torch.inf
    largest = 0.0
    with measuring():
        for one, other in zip(found, expected, strict=True):
            ours, plain = one.values.cpu().double(), other.values.cpu().double()
            errors, lengths = (ours - plain).abs().amax(0), torch.maximum(ours[0], plain[0])
            if not lengths.any():
                continue
            if most_rows:
                largest = max(largest, float((errors / lengths.clamp(min=lengths.mean()))[lengths > 0].quantile(0.75)))
            else:
                largest = max(largest, float(errors.norm() / lengths.norm()))
    return largest


def rounding(device_type: str, *tensors: Tensor) -> float:
    """The relative size of one rounding, where these tensors are computed with now."""
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point() and tensor.itemsize > 1]
    if torch.is_autocast_enabled(device_type):
        dtypes.append(torch.get_autocast_dtype(device_type))
    # An fp32 matmul may have the mantissa of fp16.
    dtypes.append(torch.float16 if device_type == "cuda" else torch.float32)
    return max(torch.finfo(dtype).eps for dtype in dtypes)
