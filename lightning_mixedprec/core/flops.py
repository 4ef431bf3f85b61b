"""Counting the FLOPs of a step's matmuls, convolutions, recurrences and attention, forward and backward."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from lightning_mixedprec.compat.autograd import in_backward, in_recomputation

_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "_addmm_activation", "_scaled_mm", "_scaled_mm_v2", "_int_mm"}


class FlopCounter(TorchDispatchMode):
    """What is recomputed does not count. Compiled code stays compiled, and counts by the kernels that it calls."""

    supports_higher_order_operators = True
    _weight = 1.0

    def __init__(self, length: int) -> None:
        """`length` is that of the batch's sequences, by which plain attention's matmuls are known."""
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._length, self.is_on, self.saw_backward = length, True, False
        self.linear = self.attention = 0.0  # the first grows with a sequence's length, the second with its square

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    @contextmanager
    def standing_for(cls, times: float) -> Iterator[None]:
        """Surrounds a shortcut, which counts as the work that it replaces."""
        outer, cls._weight = cls._weight, times
        try:
            yield
        finally:
            cls._weight = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # it comes back with this rank's parts
        result = func(*args, **(kwargs or {}))
        if self.is_on and not in_recomputation():
            name = func.__name__.partition(".")[0]
            self.saw_backward |= in_backward()
            if (found := _attention(name, args)) is not None:
                self.attention += found
            elif name in ("bmm", "baddbmm") and [*result.shape[1:], args[-1].shape[1]].count(self._length) > 1:
                self.attention += _linear(name, func, args, {}, result)
            else:
                self.linear += self._weight * _linear(name, func, args, kwargs or {}, result)
        return result


def is_costly(name: str) -> bool:
    """Whether an operator of torch's is a matmul, a convolution or attention."""
    return name in _MATMULS or name.endswith(("grouped_mm", "convolution")) or name.startswith("_scaled_dot_product")


def _attention(name: str, args: Any) -> float | None:
    """Two matmuls forward and four backward, over the whole square also where it is causal, as is the custom."""
    if not name.startswith(("_scaled_dot_product", "flex_attention")):
        return None
    backward = name.endswith("backward")
    query, key, value = args[backward and not name.startswith("flex") :][:3]
    if query.is_nested:
        return None
    return 2 * (1 + backward) * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _linear(name: str, func: Any, args: Any, kwargs: Any, result: Any) -> float:
    if (name := name.removesuffix("_")) in _MATMULS or name.endswith("grouped_mm"):
        left, right = args["add" in name :][:2]
        # Each row or column of a grouped matmul meets one expert.
        groups = len(left) if left.ndim > right.ndim else 1
        return 2 * left.numel() * right.shape[-1] / groups
    if name in ("convolution", "_convolution"):
        return _convolution(args[0] if args[6] else result, args[1])
    if name == "convolution_backward":
        return _convolution(args[1] if args[7] else args[0], args[2]) * sum(args[10][:2])
    if name.removesuffix("_backward") in ("mkldnn_rnn_layer", "_cudnn_rnn"):
        weights = sum(weight.numel() for weight in (args[1] if "cudnn" in name else args[1:3]) if weight.ndim == 2)
        return (4 if name.endswith("backward") else 2) * math.prod(args[0].shape[:-1]) * weights
    formula = flop_registry.get(getattr(func, "overloadpacket", None))  # other libraries register theirs
    return 0 if formula is None else formula(*args, **kwargs, out_val=result)


def _convolution(positions: Tensor, weight: Tensor) -> float:
    """`positions` is the output, or the input of a transposed one."""
    return 2 * positions.numel() * weight.numel() / max(len(weight), 1)


def peak_flops(device: torch.device) -> float | None:
    """Dense and in 16 bits, from the makers' data sheets."""
    if device.type != "cuda":
        return None
    words = set(torch.cuda.get_device_name(device).upper().replace("-", " ").split())
    if "MIG" in words:  # a slice of one
        return None
    return next((1e12 * peak for name, peak in _PEAKS.items() if words.issuperset(name.split())), None)


# Variants come before the name that they contain.
_PEAKS = {
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "GH200": 989,
    "H200": 989,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "V100": 125,
    "T4": 65,
    "MI300X": 1307,
}
