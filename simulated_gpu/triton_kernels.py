"""Values for hand-written Triton kernels. Each is compiled and launched as on a GPU, and then interpreted."""

from functools import cache
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from simulated_gpu import LARGEST
from simulated_gpu.host import on_host, unobserved, wants_values, without_values

_MOST_PROGRAMS = 4  # where large tensors have no values
_launch, _convert_float = JITFunction.run, interpreter._convert_float


def install() -> None:
    JITFunction.run = _run
    JITFunction.__call__ = lambda self, *args, **kwargs: _rewritten(self.fn)(*args, **kwargs)
    interpreter._convert_float = _convert_to_nearest


@cache
def _rewritten(function: Any) -> Any:
    return interpreter.InterpretedFunction(function).rewrite()


@torch._disable_dynamo
def _run(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    with without_values():
        compiled = _launch(self, *args, grid=grid, warmup=warmup, **kwargs)
    if not warmup and wants_values() and not (LARGEST and grid[0] > _MOST_PROGRAMS):
        patches = interpreter._patch_lang(tl.sigmoid.fn)  # for the functions that Triton writes in Triton
        try:
            with unobserved(), numpy.errstate(all="ignore"):
                interpreter.InterpretedFunction(self.fn).run(*map(on_host, args), grid=grid, warmup=False, **kwargs)
        finally:
            patches.restore()
    return compiled


def _convert_to_nearest(values: Any, source: Any, target: Any, rounding: Any) -> Any:
    """The interpreter cuts fp32 down to bf16, where a GPU rounds."""
    if (source, target) == (tl.float32, tl.bfloat16):
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    if (source, target) == (tl.bfloat16, tl.float32):
        return values.astype(numpy.uint32) << 16
    return _convert_float(values, source, target, rounding)
