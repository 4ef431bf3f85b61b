"""Rules that torch's autocast lacks. They sit in its dispatcher for a run, so they meet every spelling of a call."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mixedprec.compat.operations import autocast_rules, losses_in_fp32_on_cpu_only
from lightning_mixedprec.core.dtypes import HALF_DTYPES

# Up to this many indices CUDA's embedding adds gradients in 16 bits, as a CPU's always does. Beyond it, in fp32.
_FEW_INDICES = 3072


@contextmanager
def mended_autocast() -> Iterator[None]:
    rules = {("aten::embedding", device): partial(_embedding, device) for device in ("cpu", "cuda")}
    # Such as `cross_entropy`, which on CUDA would take its log-softmax in 16 bits.
    rules |= {(op.name(), "cuda"): partial(_in_fp32, op) for op in losses_in_fp32_on_cpu_only()}
    with autocast_rules(rules):
        yield


def _in_fp32(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*(a.float() if isinstance(a, Tensor) and a.dtype in HALF_DTYPES else a for a in args), **kwargs)


def _embedding(device: str, weight: Tensor, indices: Tensor, *options: Any) -> Tensor:
    """The gradients of a repeated index are summed in fp32 at one of its places, and the others get zeros."""
    rows = torch.embedding(weight, indices, *options)
    # A compiled graph sums in fp32 by itself.
    if type(rows) is not Tensor or not rows.requires_grad or rows.dtype not in HALF_DTYPES:
        return rows
    if device == "cuda" and indices.numel() > _FEW_INDICES:
        return rows
    ordered, places = indices.flatten().sort()
    chosen = places[torch.searchsorted(ordered, indices.contiguous())]
    return F.embedding(chosen, rows.reshape(len(places), weight.shape[1]).float()).to(rows.dtype)
