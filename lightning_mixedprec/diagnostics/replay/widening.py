"""One operation in fp32, or with the random numbers that it would draw in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.operations import Operation
from lightning_mixedprec.core.dtypes import HALF_DTYPES

_DRAWS = ("rand", "randn", "rand_like", "randn_like", "normal", "uniform", "bernoulli", "exponential")
# The arguments that turn a kernel's dropout off.
_NO_DROPOUT = {"native_dropout": {"p": 0.0, "train": False}, "native_dropout_backward": {"scale": 1.0}}
_NO_FUSED_DROPOUT = {"dropout_p": 0.0, "dropout": 0.0}


def is_half(value: Any) -> bool:
    """Whether `value` is a 16-bit tensor or dtype."""
    dtype = value.dtype if isinstance(value, Tensor) else value
    return isinstance(dtype, torch.dtype) and dtype in HALF_DTYPES


def _float(tensor: Tensor) -> Tensor:
    return tensor.float() if is_half(tensor) else tensor


def in_fp32(operation: Operation, widen_tensor: Callable[[Tensor], Tensor] = _float) -> Operation:
    def widen(value: Any) -> Any:
        if isinstance(value, Tensor):
            return widen_tensor(value)
        return torch.float32 if is_half(value) else value

    return operation.mapped(widen).with_arguments({"half_to_float": False})


def with_common_noise(operation: Operation) -> Operation:
    """CUDA's fused kernels draw another dropout mask for each dtype, and move the generator on by another step.

    So they draw none.
    """
    return operation.with_arguments(_NO_DROPOUT.get(operation.name, _NO_FUSED_DROPOUT))


def run_with_fp32_draws(operation: Operation) -> Any:
    """16-bit random numbers are those of fp32, rounded."""
    if operation.name.rstrip("_") not in _DRAWS:
        return operation.run()
    dtypes = [operand.dtype for operand in operation.operands if isinstance(operand, Tensor)]
    dtype = operation.kwargs.get("dtype") or next(iter(dtypes), None)
    if not is_half(dtype):
        return operation.run()
    drawn = in_fp32(operation).run()
    return operation.written[0].copy_(drawn) if operation.written else drawn.to(dtype)
