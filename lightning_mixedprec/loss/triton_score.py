"""A piece's losses and gradient in one kernel, which reads each logit twice and overwrites it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 16384


def score(logits: Tensor, classes: int, labels: Tensor, losses: Tensor, squash: Any, lift: float | None) -> None:
    """Loads and stores go by the padded width: a mask at any other place would make them scalar."""
    rows, width = logits.shape
    block = min(_BLOCK, triton.next_power_of_2(width))
    factors = float(squash.inner), float(squash.outer or 0), lift or 0.0
    with torch.cuda.device_of(logits):
        _score_row[(rows,)](
            logits,
            labels,
            losses,
            logits.stride(0),
            *factors,
            CLASSES=classes,
            WIDTH=width,
            CAPPED=squash.outer is not None,
            GRADIENT=lift is not None,
            BLOCK=block,
            num_warps=max(1, block // 512),
            enable_fp_fusion=True,  # Triton is changing its default
        )


@triton.jit
def _squashed(logits, inner, outer, CAPPED: tl.constexpr):  # type: ignore[no-untyped-def]
    """The values, and their derivative without its constant factors."""
    values = logits.to(tl.float32) * inner
    steepness = 1.0
    if CAPPED:
        bent = 2 * tl.sigmoid(2 * values) - 1
        values = outer * bent
        steepness = 1 - bent * bent
    return values, steepness


@triton.jit
def _score_row(  # type: ignore[no-untyped-def]
    logits,
    labels,
    losses,
    stride,
    inner,
    outer,
    lift,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
    CAPPED: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    label = tl.load(labels + row)
    picked, _ = _squashed(tl.load(logits + tl.maximum(label, 0)), inner, outer, CAPPED)

    # Finite, so that a block of classes that a bias of -inf rules out gives 0 and not NaN.
    largest = -3.0e38
    total = 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values, _flat = _squashed(tl.load(logits + columns, columns < WIDTH, 0.0), inner, outer, CAPPED)
        values = tl.where(columns < CLASSES, values, -float("inf"))
        larger = tl.maximum(largest, tl.max(values, 0))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(values - larger), 0)
        largest = larger
    tl.store(losses + row, tl.where(label >= 0, largest - picked + tl.log(total), 0.0))

    if GRADIENT:
        tl.debug_barrier()  # every thread has read the label's logit
        weight = tl.where(label >= 0, lift, 0.0)
        share = weight / total
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            values, steepness = _squashed(tl.load(logits + columns, columns < WIDTH, 0.0), inner, outer, CAPPED)
            gradient = (tl.exp(values - largest) * share - tl.where(columns == label, weight, 0.0)) * steepness
            gradient = tl.where(columns < CLASSES, gradient, 0.0)
            tl.store(logits + columns, gradient.to(logits.dtype.element_ty), columns < WIDTH)
