"""Which part of a tensor is this rank's."""

from collections.abc import Callable, Sequence

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.dtensor import own_slices
from lightning_mixedprec.core.dtensors import like, local


def offsets_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(cut.start for cut in own_slices(tensor)) if isinstance(tensor, DTensor) else (0,) * tensor.ndim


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
