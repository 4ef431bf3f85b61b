"""What each `precision=` means."""

from dataclasses import dataclass

import torch
from torch import bfloat16, float16, float32, float64

from lightning_mixedprec.core.dtypes import cpu_multiplies_bf16


@dataclass(frozen=True)
class Dtypes:
    storage: torch.dtype
    compute: torch.dtype
    reduce: torch.dtype


PRECISIONS = {
    "32-true": Dtypes(float32, float32, float32),
    "bf16-mixed": Dtypes(float32, bfloat16, float32),
    "16-mixed": Dtypes(float32, float16, float32),
    "bf16-true": Dtypes(bfloat16, bfloat16, float32),
    "16-true": Dtypes(float16, float16, float32),
    "64-true": Dtypes(float64, float64, float64),
    "transformer-engine": Dtypes(float32, bfloat16, float32),
}
_ALIASES = {
    "64": "64-true",
    "32": "32-true",
    "16": "16-mixed",
    "bf16": "bf16-mixed",
    "fp64": "64-true",
    "fp32": "32-true",
    "fp16": "16-mixed",
    "fp16-mixed": "16-mixed",
    "fp16-true": "16-true",
}


def parse_precision(value: object, *, allow_auto: bool = False) -> str:
    text = str(value).strip().lower().replace("_", "-")
    text = _ALIASES.get(text, text)
    known = [*PRECISIONS, *(["auto"] if allow_auto else [])]
    if text not in known:
        raise ValueError(f"precision={value!r} is not supported. Use one of: {', '.join(known)}.")
    return text


def best_precision(device: torch.device) -> str:
    """The fastest safe precision that `device` has hardware for."""
    if device.type == "cuda":
        return "bf16-mixed" if torch.cuda.get_device_capability(device) >= (8, 0) else "16-mixed"
    return "bf16-mixed" if device.type == "cpu" and cpu_multiplies_bf16() else "32-true"
