"""A user's subclass of `nn.Parameter`, kept on the tensors that stand for such a parameter.

Note [Parameter classes]
    A shard must be of its one class, or torch's multi-tensor paths refuse it. So it only notes the class: it
    passes `isinstance`, and finds the class's methods and attributes. A working copy really inherits from the class.
"""

import inspect
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.modules import parameter_of_class
from lightning_mixedprec.compat.patch import Patch

_CLASS = "_mixedprec_class"


def note_class(parameter: Tensor, successor: Tensor) -> None:
    kind = type(parameter)
    if kind is not nn.Parameter and issubclass(kind, nn.Parameter):
        vars(successor)[_CLASS] = kind
        _patch_classes()


def as_noted_class(value: Tensor, like: Tensor) -> nn.Parameter:
    """A parameter that holds `value`, of the class that `like` has or stands for."""
    kind = vars(like).pop(_CLASS, type(like))
    if issubclass(kind, nn.Parameter) and type(value) is Tensor:
        return parameter_of_class(kind, value, like.requires_grad)
    return nn.Parameter(value, like.requires_grad)


def inherit_noted_class(working_copy: Tensor) -> None:
    if (kind := vars(working_copy).get(_CLASS)) and issubclass(type(working_copy), nn.Parameter):
        working_copy.__class__ = _of_both(type(working_copy), kind)


@cache
def _of_both(ours: type, theirs: type) -> type:
    return theirs if ours is nn.Parameter else type(theirs.__name__, (ours, theirs), {})


@cache
def _patch_classes() -> None:
    """For good, as a shard can outlive its model. Nothing changes for a tensor with no note."""
    metaclass = type(nn.Parameter)
    stock = metaclass.__instancecheck__

    def is_instance(kind: type, value: object) -> bool:
        if stock(kind, value):
            return True
        return isinstance(value, DTensor) and issubclass(vars(value).get(_CLASS, object), kind)

    Patch(metaclass, "__instancecheck__", is_instance)


def from_noted_class(shard: DTensor, name: str) -> Any:
    kind = vars(shard).get(_CLASS)
    if kind is None or name.startswith("__") or hasattr(Tensor, name):
        return object.__getattribute__(shard, name)  # raises the usual error
    member = inspect.getattr_static(kind, name)
    return member.__get__(shard, kind) if hasattr(type(member), "__get__") else member
