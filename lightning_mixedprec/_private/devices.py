"""What torch knows of device types, and has no public name for."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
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
