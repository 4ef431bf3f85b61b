"""Moving values between whole tensors and the shards of a DTensor."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_mixedprec.compat.dtensor import as_stock, laid_out_alike, local_part, own_slices, wrap_where_it_is
from lightning_mixedprec.core.dropped_bits import dropped_bits

# Gloo or NCCL lacks these. A gather copies bits, so any type of the same size will do.
_CARRIED_AS = {
    torch.int16: torch.bfloat16,
    torch.uint16: torch.bfloat16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
}


def local(tensor: Tensor) -> Tensor:
    """This rank's part of `tensor`, sharing its memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    if not torch.is_grad_enabled():
        return tensor.to_local()
    with torch.no_grad():
        return tensor.to_local()


def exact(tensor: Tensor, device: str | None = None) -> Tensor:
    """`tensor`, or a copy with the bits that its storage has dropped. See Note [Dropped bits]."""
    bits = dropped_bits(tensor)
    return tensor if bits is None else like(tensor, bits.added_to(local_part(tensor).to(device or tensor.device)))


def exact_dtype(tensor: Tensor) -> torch.dtype:
    return tensor.dtype if (bits := dropped_bits(tensor)) is None else bits.dtype


def write_part(tensor: Tensor, values: Tensor) -> None:
    """Overwrite this rank's part, and lose no bit that it can keep."""
    bits, part = dropped_bits(tensor), local_part(tensor)
    with torch.no_grad():
        part.copy_(values if bits is None else bits.keep(values.expand(part.shape)))


def whole(tensor: Tensor) -> Tensor:
    """All of `tensor`. For a DTensor this is a collective."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        tensor = cast(DTensor, exact(tensor))
        part = local(tensor).to(tensor.device_mesh.device_type)
        carried = _CARRIED_AS.get(tensor.dtype, tensor.dtype)
        stock: Any = as_stock(like(tensor, part if carried == tensor.dtype else part.view(carried)))
        return stock.full_tensor() if carried == tensor.dtype else stock.full_tensor().view(tensor.dtype)


def whole_on_cpu(tensor: Tensor) -> Tensor:
    """A gather of uneven shards is a view of a padded buffer, which safetensors refuses to save."""
    value = whole(tensor).cpu()
    is_view = type(value) is Tensor and value.untyped_storage().nbytes() > value.nbytes
    return value.clone() if is_view else value


def like(reference: Tensor, part: Tensor) -> Tensor:
    """`part` as this rank's piece of a tensor laid out as `reference` is. It keeps its device and its memory."""
    return wrap_where_it_is(reference, part) if isinstance(reference, DTensor) else part


def laid_out_as(reference: Tensor, value: Tensor, move: bool = True) -> Tensor:
    """`value` in the layout of `reference` and, with `move`, on its device. Of a mapped file only our part is read.

    A plain `value` must be the same on every rank. This is a collective only between two different DTensor layouts.
    """
    device = value.device if reference.is_meta or not move else reference.device
    if isinstance(value, DTensor):
        value = value if laid_out_alike(value, reference) else whole(value)
    if isinstance(reference, DTensor) and not isinstance(value, DTensor):
        if value.shape == reference.shape and not any(placement.is_partial() for placement in reference.placements):
            # `distribute_tensor` would first move all of it to the mesh's device.
            part = value.detach()[own_slices(reference)]
            return like(reference, part.to(device, copy=True, memory_format=torch.contiguous_format))
        value = distribute_tensor(value.detach(), reference.device_mesh, reference.placements, src_data_rank=None)
    return value.to(device) if move else value
