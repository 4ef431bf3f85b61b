"""Editing a 16-bit working copy at the precision of the weight that it stands for.

Note [Edits of working copies]
    A momentum update of 0.999 changes nothing in bf16. So an edit runs on a wide tensor: the working copy, with this
    rank's part taken from the shard. That part goes back to the shard and the whole to the copy, with no collective.
    It takes a `__torch_function__`, which slows every operation, so a copy gets one only at its first edit. `.data`
    always has one. An edit that passes both by, such as one in compiled code, is found by the version counter, and
    the elements that it changed are written to the shard as they are.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.fsdp.operations import call_as_base_class, name_of, written_by

# What new values are computed with, as in `w.data = w.data * m + v.data * (1 - m)`.
_ARITHMETIC = {"add", "sub", "mul", "div", "true_divide", "lerp", "clamp", "clip", "clone", "normalize", "__rsub__"}
IN_PLACE_METHODS = "add_ sub_ mul_ div_ lerp_ clamp_ copy_ addcmul_ __iadd__ __isub__ __imul__ __itruediv__"


def expect_edits(tensor: Tensor) -> None:
    """`tensor` has a `_slot`: it is a narrow working copy, or the `.data` of one."""
    if not _expects_edits(tensor):
        tensor.__class__ = _editable_class(type(tensor))


def _expects_edits(tensor: Tensor) -> bool:
    return "_is_editable" in vars(type(tensor))


@cache
def _editable_class(base: type) -> Any:
    members = {"__torch_function__": classmethod(_torch_function), "_is_editable": True, "__slots__": ()}
    return type(base.__name__, (base,), {**members, "__reduce_ex__": _reduce, "__deepcopy__": _deepcopy})


def _reduce(tensor: Tensor, protocol: int) -> Any:
    return tensor.detach().__reduce_ex__(protocol)


def _deepcopy(tensor: Tensor, memo: Any) -> Tensor:
    return tensor.detach().clone()


def _torch_function(cls: type, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if torch.compiler.is_compiling():
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    operands = tensors_in((args, kwargs))
    editable = [tensor for tensor in operands if _expects_edits(tensor)]
    return call_as_base_class(editable, _in_storage_dtype, (function, operands, args, kwargs), {})


def _in_storage_dtype(function: Callable[..., Any], operands: list[Tensor], args: Any, kwargs: Any) -> Any:
    name = name_of(function)
    written = [tensor for tensor in written_by(name, args, kwargs) if _is_narrow_copy(tensor)]
    if not (written or name in _ARITHMETIC):
        return function(*args, **kwargs)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands):
        return function(*args, **kwargs)
    wide = {id(tensor): vars(tensor)["_slot"].widened() for tensor in operands if _is_narrow_copy(tensor)}
    args, kwargs = map_tensors(lambda tensor: wide.get(id(tensor), tensor), (args, kwargs))
    result = function(*args, **kwargs)
    for tensor in written:
        vars(tensor)["_slot"].write(wide[id(tensor)])
    originals = {id(wide[id(tensor)]): tensor for tensor in written}
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def _is_narrow_copy(tensor: Tensor) -> bool:
    slot = vars(tensor).get("_slot")
    return slot is not None and slot.is_narrow
