"""Dtypes as people type them, and as we print them."""

from collections.abc import Iterable

import torch

HALF_DTYPES = (torch.bfloat16, torch.float16)

_SHORT = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_SPELLINGS = {
    spelling: dtype
    for dtype, spellings in {
        torch.float64: ("fp64", "float64", "double", "64"),
        torch.float32: ("fp32", "float32", "float", "32"),
        torch.bfloat16: ("bf16", "bfloat16"),
        torch.float16: ("fp16", "float16", "half", "16"),
    }.items()
    for spelling in spellings
}


def parse_dtype(value: object, argument: str) -> torch.dtype:
    """Read a floating-point dtype; `argument` names the setting in the error."""
    dtype = _SPELLINGS.get(str(value).strip().lower().removeprefix("torch."))
    if dtype is None:
        raise ValueError(
            f'{argument}={value!r} is not a floating-point dtype. Use "float32", "bfloat16", "float16" or "float64".'
        )
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    """The short name used in messages, such as `bf16`."""
    return _SHORT.get(dtype, str(dtype).removeprefix("torch."))


def widest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is also a value of `wide`."""
    return torch.promote_types(wide, narrow) == wide


def cpu_multiplies_bf16() -> bool:
    """Whether this machine's CPU has matmul units for it."""
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
