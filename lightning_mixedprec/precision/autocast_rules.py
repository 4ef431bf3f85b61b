"""Rules that torch's autocast lacks. They sit in its dispatcher for a run, so they meet every spelling of a call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mixedprec.compat.compiler import compiling_backward_without_autocast
from lightning_mixedprec.compat.operations import autocast_rules, losses_in_fp32_on_cpu_only
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.dtypes import HALF_DTYPES

# Up to this many indices CUDA's embedding adds gradients in 16 bits, as a CPU's always does. Beyond it, in fp32.
_FEW_INDICES = 3072


@contextmanager
def mended_autocast() -> Iterator[None]:
    rules = {("aten::embedding", device): partial(_embedding, device) for device in ("cpu", "cuda")}
    # Such as `cross_entropy`, which on CUDA would take its log-softmax in 16 bits.
    rules |= {(op.name(), "cuda"): partial(in_fp32, op) for op in losses_in_fp32_on_cpu_only()}
    with autocast_rules(rules), compiling_backward_without_autocast(), ExitStack() as patches:
        if stock := getattr(F, "linear_cross_entropy", None):  # from torch 2.13, and not an operator
            patches.enter_context(Patch(F, "linear_cross_entropy", wraps(stock)(partial(_linear_cross_entropy, stock))))
        yield


def in_fp32(op: Any, *args: Any, **kwargs: Any) -> Any:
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


def _linear_cross_entropy(
    stock: Any, /, input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any
) -> Tensor:
    """In chunks it returns its input's dtype: fp32 under DDP's autocast, and here 16 bits.

    So the tokens' losses are summed here. fp32 inputs would do too, at many times the cost of the matmuls.
    """
    reduction = options.get("reduction", "mean")
    chunked = options.get("options") is not None and torch.is_autocast_enabled(input.device.type)
    if not chunked or linear_weight.dtype not in HALF_DTYPES or reduction not in ("mean", "sum", "none"):
        return stock(input, linear_weight, target, **options)
    losses = stock(input.to(linear_weight.dtype), linear_weight, target, **{**options, "reduction": "none"}).float()
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if target.is_floating_point():
        return losses.mean()
    ignored, weights = options.get("ignore_index"), options.get("weight")
    counted = target != (-100 if ignored is None else ignored)
    return losses.sum() / (counted if weights is None else weights.float()[target * counted] * counted).sum()
