"""Torch's chunked `F.linear_cross_entropy` returns its input's dtype: fp32 under DDP's autocast, and 16 bits here."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.dtypes import HALF_DTYPES

_STOCK: Any = getattr(F, "linear_cross_entropy", None)


def fused_loss_in_fp32() -> AbstractContextManager[None]:
    return nullcontext() if _STOCK is None else Patch(F, "linear_cross_entropy", _linear_cross_entropy)


def _linear_cross_entropy(input: Tensor, linear_weight: Tensor, target: Tensor, **options: Any) -> Tensor:
    """The tokens' losses are summed here. fp32 inputs would do too, at many times the cost of the matmuls."""
    reduction = options.get("reduction", "mean")
    chunked = options.get("options") is not None and torch.is_autocast_enabled(input.device.type)
    if not chunked or linear_weight.dtype not in HALF_DTYPES or reduction not in ("mean", "sum", "none"):
        return _STOCK(input, linear_weight, target, **options)
    losses = _STOCK(input.to(linear_weight.dtype), linear_weight, target, **{**options, "reduction": "none"}).float()
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if target.is_floating_point():
        return losses.mean()
    ignored, weights = options.get("ignore_index"), options.get("weight")
    counted = target != (-100 if ignored is None else ignored)
    return losses.sum() / (counted if weights is None else weights.float()[target * counted] * counted).sum()
