"""What torch knows of device types, and has no public name for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

AUTOCAST_DEVICE_TYPES = tuple(torch._C._autocast_supported_devices())


def wrap_where_it_is(reference: DTensor, part: Tensor) -> DTensor:
    """`DTensor.from_local`, without its move to the mesh's device and outside autograd."""
    whole = TensorMeta(reference.shape, reference.stride(), part.dtype)
    spec = DTensorSpec(reference.device_mesh, reference.placements, tensor_meta=whole)
    return DTensor(part.detach(), spec, requires_grad=False)


def own_slices(tensor: DTensor) -> tuple[slice, ...]:
    """Where this rank's shard lies in the whole tensor."""
    sizes, corner = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))


def merged_mesh(mesh: DeviceMesh, outer: str | None, merged: tuple[str, ...]) -> DeviceMesh:
    """The `merged` dimensions of `mesh` as one, below `outer` if there is one."""
    flat = mesh[merged]._flatten()
    return DeviceMesh._concatenate([mesh[outer], flat]) if outer else flat


def drop_values(parameter: Tensor) -> None:
    """Free the memory of a parameter that has been replaced."""
    parameter.grad = None
    if isinstance(parameter, DTensor):
        del parameter._local_tensor
    elif not hasattr(parameter, "__tensor_flatten__"):  # such a wrapper's values are among its attributes
        parameter.data = torch.empty(0, dtype=parameter.dtype, device=parameter.device)


@contextmanager
def mixing_with_plain_tensors(allowed: bool) -> Iterator[None]:
    """Whether plain tensors count as replicated. Unlike torch's `implicit_replication`, this nests."""
    dispatcher = DTensor._op_dispatcher
    before = dispatcher._allow_implicit_replication
    dispatcher._allow_implicit_replication = allowed
    try:
        yield
    finally:
        dispatcher._allow_implicit_replication = before


def local_part(tensor: Any) -> Any:
    """A DTensor's local tensor, outside autograd and faster than `to_local`. Anything else is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def layout_of(tensor: Any) -> tuple[DeviceMesh, tuple[Placement, ...]] | None:
    """A DTensor's mesh and placements, in one call."""
    spec = getattr(tensor, "_spec", None)
    return None if spec is None else (spec.mesh, spec.placements)


def laid_out_alike(one: Any, other: Any) -> bool:
    """FSDP2 gives a gradient its parameter's own spec, so there is seldom anything to compare."""
    return getattr(one, "_spec", None) is getattr(other, "_spec", None) or layout_of(one) == layout_of(other)
