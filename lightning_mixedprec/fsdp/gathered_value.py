"""What a step computes from weights alone. On shards it would be a DTensor, so code may call `full_tensor()` on it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.autograd import in_transform
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.dtensors import laid_out_as
from lightning_mixedprec.fsdp.operations import call_as_base_class, name_of, written_by
from lightning_mixedprec.fsdp.shard_tensor import ShardTensor


class GatheredValue(Tensor):
    """An ordinary tensor, and whole already. What is computed from it and an activation is a plain one."""

    __slots__ = ()

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        """`grad_placements` has nothing left to do: the gradient is averaged over the ranks with the block's."""
        return self.as_subclass(Tensor)

    @property
    def to_local(self) -> Any:
        raise AttributeError(
            "This value was computed from a gathered weight, so it is whole and has no local part. "
            "Call to_local() on the weight itself, or compute the value under torch.no_grad()."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.full_tensor().detach().clone()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        operands, name = tensors_in((args, kwargs)), name_of(function)
        written = written_by(name, args, kwargs)
        if targets := [tensor for tensor in written if isinstance(tensor, DTensor)]:
            args, kwargs = map_tensors(partial(as_shard_of, targets[0]), (args, kwargs))
        else:
            args, kwargs = map_tensors(gather_if_kept, (args, kwargs))
        result = call_as_base_class([tensor for tensor in operands if type(tensor) is cls], function, args, kwargs)
        return result if written or name in ("grad", "_grad", "_base") else marked(result, operands)


def marked(result: Any, operands: list[Tensor]) -> Any:
    """`result`, as gathered values if DTensors could have stood for all of `operands` but the constants."""
    plain = [tensor for tensor in operands if not isinstance(tensor, (DTensor, GatheredValue))]
    if in_transform() or any(tensor.ndim or tensor.requires_grad for tensor in plain):
        return result
    if isinstance(result, nn.Parameter) and not isinstance(result, DTensor):
        result = result.view_as(result)  # a conversion that changed nothing gave the working copy itself
    for tensor in tensors_in(result):
        if type(tensor) is Tensor and not any(tensor is operand for operand in plain):
            tensor.__class__ = GatheredValue
    return result


def is_kept_shard(tensor: Tensor) -> bool:
    """Whether it was computed from shards outside the step, as a penalty's anchor that a hook has cloned."""
    return type(tensor) is ShardTensor and not tensor.requires_grad


def gather_if_kept(tensor: Any) -> Tensor:
    return tensor.values_as_whole("an operation with a gathered weight") if is_kept_shard(tensor) else tensor


def as_shard_of(target: Any, tensor: Tensor) -> Tensor:
    """For a gathered value that is written to a DTensor, as in `weight.grad += decay * weight`."""
    if type(tensor) is not GatheredValue:
        return tensor
    with torch._C.DisableTorchFunction():
        if tensor.shape != target.shape:
            return tensor
        value = tensor.full_tensor()
        if not (value.requires_grad and torch.is_grad_enabled()):
            return laid_out_as(target, value)
        return DTensor.from_local(value, target.device_mesh).redistribute(placements=target.placements)
