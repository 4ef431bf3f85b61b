"""Which part of a tensor is this rank's."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_mixedprec.checkpoint.storage.memory import host_empty
from lightning_mixedprec.compat.dcp import shard_offsets
from lightning_mixedprec.core.dtensors import like, local, whole


def offsets_of(tensor: Tensor) -> tuple[int, ...]:
    return shard_offsets(tensor) if isinstance(tensor, DTensor) else (0,) * tensor.ndim


def is_owner(tensor: Tensor, rank: int) -> bool:
    """Whether this rank speaks for its part of `tensor`, among the ranks that hold the same part."""
    if not isinstance(tensor, DTensor):
        return rank == 0
    position = tensor.device_mesh.get_coordinate()
    # Beside tensor parallelism, a weight's mesh may be one of several that hold the same values.
    return (
        position is not None
        and _has_rank_zero(tensor.device_mesh)
        and all(
            index == 0 for index, placement in zip(position, tensor.placements, strict=True) if placement.is_replicate()
        )
    )


def _has_rank_zero(mesh: DeviceMesh) -> bool:
    return mesh.size() == dist.get_world_size() or bool((mesh.mesh == 0).any())


def built_like(reference: Tensor, read: Callable[[Sequence[int], Sequence[int]], Tensor]) -> Tensor:
    """A tensor laid out as `reference`, whose part on this rank is `read(offsets, sizes)`."""
    return like(reference, read(offsets_of(reference), local(reference).shape))


def fitted(reference: Tensor, value: Tensor) -> Tensor:
    """`value` in the layout of `reference`. Of a whole value, which may be a mapped file, only our part is touched."""
    if isinstance(value, DTensor):
        if isinstance(reference, DTensor) and layout_of(reference) == layout_of(value):
            return value
        value = whole(value)
    if not isinstance(reference, DTensor):
        return value

    def cut(offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
        part = value[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]
        return host_empty(sizes, value.dtype).copy_(part)

    with torch.no_grad():
        return built_like(reference, cut)


def layout_of(tensor: Tensor | None) -> object:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
