"""Telling apart the calls that reach a `__torch_function__`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_mixedprec.core.containers import tensors_in

_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")}
_NO_WRITES = {"requires_grad_", "share_memory_", "detach_"}


def name_of(function: Callable[..., Any]) -> str:
    """That of the property, where `function` reads one."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name  # type: ignore[attr-defined]


def written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a call changes in place."""
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    by_suffix = name.endswith("_") and not name.endswith("__") and name not in _NO_WRITES
    if by_suffix or name == "__setitem__" or name in _IN_PLACE_OPERATORS:
        return tensors_in(args[0] if args else kwargs.get("tensor"))  # `nn.init` passes it by name
    return []


def call_as_base_class(tensors: list[Tensor], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Past the `__torch_function__` of `tensors`, and of no other argument."""
    classes = [(tensor, type(tensor)) for tensor in tensors]
    for tensor, kind in classes:
        tensor.__class__ = kind.__bases__[0]
    try:
        return function(*args, **kwargs)
    finally:
        for tensor, kind in classes:
            tensor.__class__ = kind
