"""The bridge to the C kernel in `adamw.c`."""

import ctypes
from collections.abc import Callable

import torch

from lightning_mixedprec.optim.kernels.batch import ROW, Batch, Rule
from lightning_mixedprec.optim.kernels.build import find_or_build

INSTRUCTION_SETS = ("portable", "AVX2", "AVX512")

_REALS = ("lr", "beta1", "beta2", "eps", "decay", "l2", "factor")
_TYPES = ("weight", "grad", "exp_avg", "exp_avg_sq", "master", "fp16", "adds_l2")
_INTEGERS = (*_TYPES, "bias_correction", "instructions", "threads")


class _Call(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_double) for name in _REALS),
        *((name, ctypes.c_void_p) for name in ("grad_scale", "found_inf")),
        *((name, ctypes.c_int32) for name in _INTEGERS),
    ]


def best_instruction_set() -> str:
    """The one that torch chose, so `ATEN_CPU_CAPABILITY` governs both."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in INSTRUCTION_SETS else "portable"


def load(instruction_set: str | None = None) -> Callable[[Batch, Rule], None]:
    try:
        function = ctypes.CDLL(str(find_or_build())).adamw_update
    except (OSError, RuntimeError) as error:
        raise ImportError(
            f"the CPU kernel was not built at install time and cannot be built now ({error}). Install GCC or Clang"
        ) from error
    function.argtypes, function.restype = (ctypes.POINTER(_Call), ctypes.c_void_p, ctypes.c_int64), None
    instructions = INSTRUCTION_SETS.index(instruction_set or best_instruction_set())

    def update(batch: Batch, rule: Rule) -> None:
        flags = [
            None if flag is None else flag.to(batch.device, torch.float32) for flag in (rule.grad_scale, rule.found_inf)
        ]
        call = _Call(
            *(rule.lr, rule.beta1, rule.beta2, rule.eps, rule.decay, rule.l2, rule.factor),
            *(None if flag is None else flag.data_ptr() for flag in flags),
            *(0 if dtype is None else dtype.itemsize for dtype in batch.dtypes),
            *(batch.dtypes[0] == torch.float16, rule.l2 != 0),
            *(rule.bias_correction, instructions, torch.get_num_threads()),
        )
        function(call, batch.rows.buffer_info()[0], len(batch.rows) // ROW)

    return update
