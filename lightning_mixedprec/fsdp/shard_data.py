"""DTensor behaviour that has no public switch."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.modules import TENSOR_DATA
from lightning_mixedprec.core.dtensors import laid_out_as, local


def make_data_assignable(shard: Tensor) -> None:
    """`shard.data = value`, the usual way to write an EMA, silently does nothing on a DTensor. Make it copy."""
    vars(shard)["_assign_by_copy"] = True
    if "data" not in vars(DTensor):
        DTensor.data = property(_alias, _assign)  # type: ignore[assignment]


def _alias(tensor: DTensor) -> Tensor:
    # Torch's `.data` has a version counter of its own, so an edit through it would leave no trace.
    return tensor.detach() if vars(tensor).get("_assign_by_copy") else TENSOR_DATA.__get__(tensor)


def _assign(tensor: DTensor, value: Tensor) -> None:
    same_kind = (value.shape, value.device.type) == (tensor.shape, tensor.device.type)
    converts = isinstance(value, DTensor) and value.dtype != tensor.dtype  # as `module.to(dtype)` does
    if vars(tensor).get("_assign_by_copy") and same_kind and not converts:
        with torch.no_grad():
            local(tensor).copy_(local(laid_out_as(tensor, value.detach())))
    else:
        TENSOR_DATA.__set__(tensor, value)
