"""`full_precision`: fp32 for one function or one block of code."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, TypeVar, cast, overload

import torch
from torch.overrides import TorchFunctionMode

from lightning_mixedprec.compat.dtensor import AUTOCAST_DEVICE_TYPES
from lightning_mixedprec.compat.modules import never_compiled
from lightning_mixedprec.core.tf32 import true_fp32, without_tf32
from lightning_mixedprec.precision.regions import cast_halves

F = TypeVar("F", bound=Callable[..., Any])

# These describe, convert or alias a tensor rather than compute with it, so they must see the tensor itself.
_UNTOUCHED = re.compile(
    r"__(get|set|getitem|hash|len|repr|format|iter|deepcopy)__|"
    r"(un)?squeeze|(un)?flatten|reshape(_as)?|t|transpose|permute|narrow|select|split|chunk|unbind|diagonal|"
    r"backward|grad|register_hook|retain_grad|to|type|type_as|half|bfloat16|float|double|cpu|cuda|detach|view|view_as|"
    r"size|dim|numel|stride|element_size|data_ptr|untyped_storage|is_\w+|all_reduce|all_gather\w*|broadcast"
)
_WRITES = re.compile(r"__(setitem|iadd|isub|imul|idiv|itruediv|ipow)__|.*[^_]_")


class _Widen(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if kwargs.get("inplace") or _WRITES.fullmatch(name):
            # A write must reach the tensor itself, so only the operands of a write to fp32 are widened.
            widen = bool(args) and getattr(args[0], "dtype", None) == torch.float32
        else:
            widen = kwargs.get("out") is None and not _UNTOUCHED.fullmatch(name)
        if widen:
            args, kwargs = cast_halves((args, kwargs), torch.float32)
        return func(*args, **kwargs)


class _FullPrecision:
    def __init__(self) -> None:
        self._entered: list[ExitStack] = []

    @never_compiled
    def __enter__(self) -> None:
        self._entered.append(stack := ExitStack())
        for device_type in AUTOCAST_DEVICE_TYPES:
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(true_fp32())
        stack.enter_context(_Widen())

    @never_compiled
    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()

    def __call__(self, function: F) -> F:
        @wraps(function)
        def in_fp32(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = cast_halves((args, kwargs), torch.float32)
            with _FullPrecision():
                return without_tf32(function, *args, **kwargs)

        return cast(F, in_fp32)


@overload
def full_precision(function: F) -> F: ...
@overload
def full_precision() -> _FullPrecision: ...
def full_precision(function: Callable[..., Any] | None = None) -> Any:
    """Compute in fp32: autocast and TF32 are off, and 16-bit operands, weights too, are widened. Results stay fp32.

    Use it as `@full_precision`, as `@full_precision()` or as `with full_precision():`. It cannot undo the rounding
    of a weight, which `keep_fp32` prevents.

    Args:
        function: The function to decorate.
    """
    return _FullPrecision() if function is None else _FullPrecision()(function)
