"""Finding a cast to a working copy's dtype that ruins values. See Note [Self-checks].

Under DDP `times.to(layer.weight.dtype)` changes nothing, and here it rounds to 8 or 11 bits. Before a matmul autocast
would do the same. So in the first batches the exact values are carried beside the rounded ones, through whatever is
computed from them, and the run stops only if the two part.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mixedprec.compat.autograd import in_transform
from lightning_mixedprec.compat.modules import map_tensors, without_torch_function
from lightning_mixedprec.compat.operations import without_dispatch_modes, without_top_mode
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.dtypes import HALF_DTYPES, dtype_name
from lightning_mixedprec.core.self_check import SelfCheckError, path_of

_CASTS = (Tensor.to, Tensor.type_as, Tensor.type)
_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]
_COARSE, _MASK = 2**-5, 6e4  # an error that a sine would show; values that stand for infinity
_MOST_ELEMENTS = 2**24
_LIMIT = 0.05


class CastCheck(TorchFunctionMode):
    def __init__(self, narrowed: set[torch.dtype]) -> None:
        """`narrowed` are the dtypes of the working copies that are narrower than their weights arrived."""
        self._narrowed = narrowed
        self._read: set[torch.dtype] = set()  # from weights, in this step
        self._exact: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return result
        if func == _DTYPE and isinstance(args[0], nn.Parameter):
            if result in self._narrowed - self._read and _is_users_call():
                self._read.add(result)
        elif type(result) is Tensor and not in_transform():
            with without_dispatch_modes(), without_torch_function(), torch.no_grad():
                self._follow(func, args, kwargs, result)
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        operands = tensors_in((args, kwargs))
        if not 0 < result.numel() <= _MOST_ELEMENTS or result.layout != torch.strided or result.is_meta:
            return
        if sources := [self._exact[tensor][1] for tensor in operands if tensor in self._exact]:
            self._compare(func, args, kwargs, result, sources[0])
        elif result.dtype in self._narrowed and not result.requires_grad:
            exact = self._without_rounding(func, args, kwargs, result)
            if exact is not None and exact.shape == result.shape and _error(result, exact).any():
                self._exact[result] = exact, (_running_module(), result.dtype)

    def _without_rounding(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> Tensor | None:
        """What the call gives under DDP, if it has the result's dtype from a weight."""
        name, is_read = getattr(func, "__name__", ""), result.dtype in self._read
        like_weight = any(isinstance(value, nn.Parameter) for value in args)
        if func in _CASTS or func is Tensor.copy_:
            source = args[func is Tensor.copy_]
            is_wide = type(source) is Tensor and source.dtype not in HALF_DTYPES and not source.is_complex()
            return source.to(result.device, torch.float32, copy=True) if is_wide and (is_read or like_weight) else None
        if is_new := like_weight and name.startswith("new_") and "dtype" not in kwargs:
            self._read.add(result.dtype)
        asks = is_new or (is_read and kwargs.get("dtype") == result.dtype)
        if not asks or "empty" in name or "out" in kwargs:
            return None
        return _repeatable(func, args, {**kwargs, "dtype": torch.float32}, result)

    def _compare(self, func: Any, args: Any, kwargs: Any, result: Tensor, cast: tuple[str, torch.dtype]) -> None:
        name = getattr(func, "__name__", "")
        if (name.endswith("_") and not name.endswith("__")) or name.startswith("__i") or "out" in kwargs:
            self._exact.pop(result, None)
            return

        def widened(tensor: Tensor) -> Tensor:
            return (
                self._exact[tensor][0]
                if tensor in self._exact
                else tensor.float()
                if tensor.dtype in HALF_DTYPES
                else tensor
            )

        wide_args, wide_kwargs = map_tensors(widened, (args, kwargs))
        exact = _repeatable(func, wide_args, wide_kwargs, result)
        if exact is None:
            return
        error = _error(result, exact)
        is_real = result.is_floating_point() or result.is_complex()
        is_coarse = is_real and bool((error > _COARSE).any())
        if is_coarse and (gap := float(error.norm() / exact.masked_fill(exact.abs() > _MASK, 0).norm())) > _LIMIT:
            path, dtype = cast
            fix = f'Pass FSDP2Strategy(keep_fp32="{path}"), or cast' if path else "Cast"
            raise SelfCheckError(
                f"{path or 'The step'} casts values to a weight's dtype, which on shards is {dtype_name(dtype)}, and "
                f"under DDP stays fp32. Their {name} is then {gap:.0%} off. No update was made with it.\n"
                f"{fix} them to torch.float32 instead."
            )
        # Autocast would round a weight's operand too.
        meets_weight = any(isinstance(tensor, nn.Parameter) for tensor in tensors_in((args, kwargs)))
        if is_real and not result.requires_grad and (is_coarse or not meets_weight):
            self._exact[result] = exact, cast


def _repeatable(func: Any, args: Any, kwargs: Any, result: Tensor) -> Tensor | None:
    """The call's result in fp32, unless it is random or fails."""
    if "generator" in kwargs:
        return None
    with suppress(RuntimeError, TypeError), torch.random.fork_rng([] if result.is_cpu else [result.device]):
        exact, again = (_wide(func(*args, **kwargs)) for _ in range(2))
        if exact.shape == result.shape and torch.equal(exact, again):
            return exact
    return None


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_complex() else tensor.float()


def _error(result: Tensor, exact: Tensor) -> Tensor:
    return (_wide(result) - exact).abs().masked_fill_(exact.abs() > _MASK, 0)


def _is_users_call() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "lightning_mixedprec")


def _running_module() -> str:
    frame: Any = sys._getframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), nn.Module):
        frame = frame.f_back
    return "" if frame is None else path_of(frame.f_locals["self"])


@contextmanager
def without_cast_check() -> Iterator[None]:
    """For compiled code, which would be compiled once more for it."""
    with without_top_mode(CastCheck):
        yield
