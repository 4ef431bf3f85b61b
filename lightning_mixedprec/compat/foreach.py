"""Torch's multi-tensor operations, which have no public names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

_PIECE = 2**18
# Up to this many elements, a call from Python takes longer than the arithmetic.
_SMALL = 2**12


def _alike(tensors: Iterable[Tensor]) -> Iterable[list[Tensor]]:
    """A multi-tensor kernel takes one device and one dtype."""
    buckets: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        buckets[tensor.device, tensor.dtype].append(tensor)
    return buckets.values()


def multiply(tensors: Iterable[Tensor], factor: float) -> None:
    for bucket in _alike(tensors):
        if bucket[0].is_cpu:
            # Here foreach is only a loop, and one that first rounds the factor to the tensors' 16 bits.
            for tensor in bucket:
                tensor.mul_(factor)
        else:
            torch._foreach_mul_(bucket, factor)


def copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def sum_of_squares(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """Summed in fp32 or wider, whatever the tensors' dtype."""
    sums = []
    for bucket in _alike(tensors):
        dtype = torch.promote_types(bucket[0].dtype, torch.float32)
        if bucket[0].is_cpu:
            # On a CPU a dot product is both faster and more accurate than a norm.
            large = [tensor for tensor in bucket if tensor.numel() > _SMALL]
            bucket = [tensor for tensor in bucket if tensor.numel() <= _SMALL]
            if dots := [values.dot(values) for values in _flat_pieces(large, dtype)]:
                sums.append(dots[0] if len(dots) == 1 else torch.stack(dots).sum())
        if bucket:
            sums.append(torch.stack(torch._foreach_powsum(bucket, 2, dtype=dtype)).sum())
    sums = [total.to(device) for total in sums]
    return sum(sums[1:], sums[0])


def _flat_pieces(tensors: list[Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
    """The values in `dtype`. 16-bit ones are widened a piece at a time, so that the wide copy stays in cache."""
    for tensor in tensors:
        values = tensor.reshape(-1)
        if values.dtype == dtype:
            yield values
        else:
            yield from (piece.to(dtype) for piece in values.split(_PIECE * torch.get_num_threads()))
