"""What a parameter does by itself and a DTensor does not: taking `.data =`, and keeping its attributes in `to`."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.modules import TENSOR_DATA
from lightning_mixedprec.compat.patch import MethodPatch, Patch
from lightning_mixedprec.core.dtensors import laid_out_as, local, whole

_ASSIGNABLE = "_assign_by_copy"
# For each sharded model, a function of it and a shard. If the shard is the model's, it makes the model whole again.
UNSHARDERS: WeakKeyDictionary[Any, Callable[[Any, Tensor], bool]] = WeakKeyDictionary()


def make_data_assignable(shard: Tensor) -> None:
    """`shard.data = value`, the usual way to write an EMA, silently does nothing on a DTensor. Make it copy."""
    vars(shard)[_ASSIGNABLE] = True
    if "data" not in vars(DTensor):
        Patch(DTensor, "data", property(_alias, _assign))


def forget_being_a_shard(parameter: Tensor) -> None:
    """For one that has taken over a shard's attributes."""
    vars(parameter).pop(_ASSIGNABLE, None)
    if issubclass(type(parameter), nn.Parameter):
        vars(parameter).pop("_is_param", None)


def keep_attributes_in_conversions(module: nn.Module) -> Patch:
    """`module.to` swaps each DTensor with a new one, attributes and all, even where nothing is converted."""
    return MethodPatch(module, "_apply", _keeping_attributes, module)


def _keeping_attributes(apply: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    attributes = [(parameter, dict(vars(parameter))) for parameter in module.parameters(recurse=False)]
    try:
        return apply(*args, **kwargs)
    finally:
        for parameter, before in attributes:
            vars(parameter).update({**before, **vars(parameter)})


def _alias(tensor: DTensor) -> Tensor:
    # Torch's `.data` has a version counter of its own, so an edit through it would leave no trace.
    return tensor.detach() if vars(tensor).get(_ASSIGNABLE) else TENSOR_DATA.__get__(tensor)


def _assign(tensor: DTensor, value: Tensor) -> None:
    if not vars(tensor).get(_ASSIGNABLE):
        TENSOR_DATA.__set__(tensor, value)
    elif value.shape != tensor.shape:
        _resize(tensor, value)
    elif isinstance(value, DTensor) and (value.dtype, value.device.type) != (tensor.dtype, tensor.device.type):
        TENSOR_DATA.__set__(tensor, value)  # a conversion
    else:
        with torch.no_grad():
            local(tensor).copy_(local(laid_out_as(tensor, value.detach())))


def _resize(shard: DTensor, value: Tensor) -> None:
    """As `resize_token_embeddings` does. A shard has no room for it, so the next run lays the model out anew."""
    if not any(unshard(model, shard) for model, unshard in list(UNSHARDERS.items())):
        raise RuntimeError(
            f"A shard of shape {tuple(shard.shape)} cannot take data of shape {tuple(value.shape)}. "
            "Assign a new nn.Parameter to its module."
        )
    shard.data = whole(value).detach().cpu()  # `shard` now stands for the whole parameter
