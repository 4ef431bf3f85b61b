"""Optimizer state on huge pages."""

import ctypes
import mmap
from functools import cache
from typing import Any

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def empty_state(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """An uninitialised tensor laid out as `weight` is.

    A step streams through all state, and on 4 KiB pages a good part of that time goes to address translation. Linux
    gives huge pages to memory that asks before its first use.
    """
    state = torch.empty_like(weight, dtype=dtype)
    if type(state) is Tensor and state.is_cpu and state.nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -state.data_ptr() % mmap.PAGESIZE
        length = (state.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise()(state.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)
    return state


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
