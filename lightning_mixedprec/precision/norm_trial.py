"""Finding out whether a norm takes its statistics in 16 bits, by running it once on the meta device."""

import copy
import inspect
import traceback
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.operations import Interception, Operation
from lightning_mixedprec.core.dtypes import HALF_DTYPES

_STATISTICS = {"mean", "sum", "var", "var_mean", "std", "std_mean", "pow", "norm", "linalg_vector_norm"}
_FOUND: WeakKeyDictionary[type, bool] = WeakKeyDictionary()


class _SumsIn16Bits(BaseException):
    """Ends the trial, past any `except Exception` of the norm's."""


def sums_in_16_bits(norm: nn.Module) -> bool:
    """True where the trial cannot tell, since an fp32 input is then the safe choice."""
    kind = type(norm)
    if kind not in _FOUND:
        _FOUND[kind] = not kind.forward.__module__.startswith("torch.") and _try(norm)
    return _FOUND[kind]


def _try(norm: nn.Module) -> bool:
    held = [*norm.parameters(), *norm.buffers()]
    widths = dict.fromkeys([*(size for tensor in held for size in tensor.shape), 8])
    for shape in [shape for width in widths for shape in ((2, 2, width), (2, width, 2, 2), (2, width))]:
        try:
            twin = copy.deepcopy(norm, {id(tensor): _on_meta(tensor) for tensor in held})
            inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta")] * _required_arguments(twin)
            with torch.no_grad(), Interception(_watch):
                type(twin).forward(twin, *inputs)
        except _SumsIn16Bits:
            return True
        except Exception as error:
            if _came_from_own_kernel(error):
                return False
        else:
            return False
    return True


def _on_meta(tensor: Tensor) -> Tensor:
    dtype = torch.bfloat16 if tensor.is_floating_point() else tensor.dtype
    blank = torch.empty(tensor.shape, dtype=dtype, device="meta")
    return nn.Parameter(blank, requires_grad=False) if isinstance(tensor, nn.Parameter) else blank


def _required_arguments(norm: nn.Module) -> int:
    parameters = list(inspect.signature(type(norm).forward).parameters.values())[1:]
    return max(1, sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters))


def _watch(operation: Operation) -> Any:
    result = operation.run()
    first = result[0] if isinstance(result, tuple) else result
    if operation.name in _STATISTICS and first.dtype in HALF_DTYPES:
        raise _SumsIn16Bits
    return result


def _came_from_own_kernel(error: Exception) -> bool:
    """A fused kernel cannot run on the meta device. It sums in fp32, and may refuse an fp32 input."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__") == torch.autograd.Function.__module__ for frame in frames)
