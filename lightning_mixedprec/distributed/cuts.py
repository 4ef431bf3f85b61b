"""A tensor's dimension dealt out over a group's ranks, and the collectives between its parts and the whole.

Note [Gradients in a context group]
    Every rank of the group computes the same loss, and each collective here has its exact adjoint. So the ranks
    together differentiate the sum of their losses, and the mean of their gradients, which FSDP2 takes anyway, is the
    gradient of one. That holds for a weight whether it meets parts, wholes or both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """`sent` and `received` count the rows for and from each rank."""
    return _AllToAll.apply(rows, sent, received, group)


def moves_rows(node: object) -> bool:
    """Whether a node of a graph is that of `all_to_all`."""
    return getattr(node, "moves_rows", False)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.back, ctx.moves_rows = (received, sent, group), True
        result = rows.new_empty(sum(received), *rows.shape[1:])
        width = math.prod(rows.shape[1:]) * rows.itemsize  # as bytes, because the backends lack some dtypes
        into, out_of = (tensor.contiguous().view(-1).view(torch.uint8) for tensor in (result, rows))
        dist.all_to_all_single(into, out_of, [n * width for n in received], [n * width for n in sent], group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(gradient, *ctx.back), None, None, None


def summed(value: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Of a small tensor over the ranks, with the same bits on each."""
    ones = [1] * group.size()
    return all_to_all(value.expand(group.size(), *value.shape), ones, ones, group).sum(0)


@dataclass(frozen=True)
class Cut:
    """Dimension `dim` is `outer` x `length` x `inner`, as after a reshape. Each rank has a stretch of `length`."""

    group: dist.ProcessGroup
    dim: int
    length: int
    outer: int = 1
    inner: int = 1

    @property
    def lengths(self) -> list[int]:
        each, left = divmod(self.length, self.group.size())
        return [each + (rank < left) for rank in range(self.group.size())]

    @property
    def size(self) -> int:
        return self.outer * self.length * self.inner

    def on(self, dim: int) -> "Cut":
        return self if dim == self.dim else Cut(self.group, dim, self.length, self.outer, self.inner)

    def whole_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return *shape[: self.dim], self.size, *shape[self.dim + 1 :]

    def part_shape(self, shape: Sequence[int], rank: int | None = None) -> tuple[int, ...]:
        own = self.lengths[self.group.rank() if rank is None else rank]
        return *shape[: self.dim], self.outer * own * self.inner, *shape[self.dim + 1 :]

    def part(self, whole: Tensor, rank: int | None = None) -> Tensor:
        lengths, rank = self.lengths, self.group.rank() if rank is None else rank
        stretch = self._unfolded(whole).narrow(self.dim + 1, sum(lengths[:rank]), lengths[rank])
        return stretch.flatten(self.dim, self.dim + 2)

    def join(self, part: Tensor) -> Tensor:
        return self._assembled(part.reshape(-1).repeat(self.group.size()), [part.numel()] * self.group.size(), part)

    def moved(self, part: Tensor, to: "Cut") -> Tensor:
        """This rank's part under `to`, which cuts another dimension."""
        pieces = [to.part(part, rank) for rank in range(self.group.size())]
        flat = torch.cat([piece.reshape(-1) for piece in pieces])
        return self._assembled(flat, [piece.numel() for piece in pieces], pieces[self.group.rank()])

    def sum_of_parts(self, whole: Tensor) -> Tensor:
        """The adjoint of `join`."""
        pieces, ranks = [self.part(whole, rank) for rank in range(self.group.size())], self.group.size()
        own, flat = pieces[self.group.rank()], torch.cat([piece.reshape(-1) for piece in pieces])
        received = all_to_all(flat, [piece.numel() for piece in pieces], [own.numel()] * ranks, self.group)
        return received.view(ranks, *own.shape).sum(0)

    def first_part(self, whole: Tensor) -> Tensor:
        """As `part`, in memory of its own, and `whole` gets the same gradient on every rank: that of one loss."""
        return _FirstPart.apply(whole, self)

    def _assembled(self, flat: Tensor, sent: list[int], like: Tensor) -> Tensor:
        shapes = [self.part_shape(like.shape, rank) for rank in range(self.group.size())]
        counts = list(map(math.prod, shapes))
        pieces = all_to_all(flat, sent, counts, self.group).split(counts)
        stretches = [self._unfolded(piece.view(shape)) for piece, shape in zip(pieces, shapes, strict=True)]
        return torch.cat(stretches, self.dim + 1).flatten(self.dim, self.dim + 2)

    def _unfolded(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(self.dim, (self.outer, tensor.shape[self.dim] // (self.outer * self.inner), self.inner))


class _FirstPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, cut: Cut) -> Tensor:
        ctx.cut = cut
        return cut.part(whole).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.cut.join(gradient / ctx.cut.group.size()), None
