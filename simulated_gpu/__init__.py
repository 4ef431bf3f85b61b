"""A simulated GPU: torch's real CUDA build over a stand-in driver, with values from the CPU. `run` starts it.

`driver/` answers for the CUDA runtime, cuBLAS and NCCL, and runs no kernel. The modules here fill in the values:
`operators` those of torch's kernels, `triton_kernels` those of our own, and `compiled` those of Inductor's.
"""

import ctypes
import os
from functools import cache
from typing import NamedTuple

ACTIVE = "SIMULATED_GPU" in os.environ
# Tensors with more elements get no values, so that real sizes take no time and no memory. 0 is no limit.
LARGEST = int(os.environ.get("SIMULATED_GPU_LARGEST") or 0)


class Counts(NamedTuple):
    """Since the process began, but for `pinned_bytes`, which is what is pinned now."""

    launches: int
    launches_with_gil: int
    waits: int
    pinned_bytes: int


@cache
def driver() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.launches_of_thread.restype = ctypes.c_size_t
    return library


def counter(name: str) -> ctypes.c_size_t:
    return ctypes.c_size_t.in_dll(driver(), name)


def counts() -> Counts:
    return Counts(*(counter(name).value for name in Counts._fields))
