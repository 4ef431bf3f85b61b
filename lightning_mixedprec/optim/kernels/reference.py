"""The update in plain tensor operations: the oracle of the fused kernels, and their fallback."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_mixedprec.optim.formats import join, round_bf16, split
from lightning_mixedprec.optim.kernels.batch import NOISE_STRIDE, Batch, Rule, Slot

_WORD, _HALF_WORD = 0xFFFFFFFF, 0xFFFF


# Bounds the temporaries. On a CPU they then stay in cache, which makes a step several times faster.
_CPU_PIECE, _DEVICE_PIECE = 1 << 16, 1 << 24


def update(batch: Batch, rule: Rule) -> None:
    factor = rule.host_factor()
    if factor is None:
        return
    size = _CPU_PIECE * torch.get_num_threads() if batch.device.type == "cpu" else _DEVICE_PIECE
    for slot in batch.slots:
        step = int(slot.step.add_(1))
        for piece in _pieces(slot, size) if batch.addressable else [slot]:
            _update(piece, step, rule, factor)


def _pieces(slot: Slot, size: int) -> Iterator[Slot]:
    """Runs of at most `size` elements, in memory order."""
    count = slot.weight.numel()
    flat = {name: getattr(slot, name) for name in ("weight", "grad", "exp_avg", "exp_avg_sq", "master")}
    flat = {name: tensor.as_strided((count,), (1,)) for name, tensor in flat.items() if tensor is not None}
    for start in range(0, count, size):
        runs = {name: tensor[start : start + size] for name, tensor in flat.items()}
        yield slot._replace(offset=slot.offset + start, **runs)


def _update(slot: Slot, step: int, rule: Rule, factor: float) -> None:
    first, second = (1 - beta**step if rule.bias_correction else 1.0 for beta in (rule.beta1, rule.beta2))

    weight = slot.weight.float() if slot.master is None else join(slot.weight, slot.master)
    grad = slot.grad.float() * factor
    if rule.l2:
        grad += weight * rule.l2
    # An fp32 tensor is its own `float()`, so it is updated in place.
    exp_avg = slot.exp_avg.float().mul_(rule.beta1).add_(grad, alpha=1 - rule.beta1)
    exp_avg_sq = slot.exp_avg_sq.float().mul_(rule.beta2).addcmul_(grad, grad, value=1 - rule.beta2)
    denominator = exp_avg_sq.sqrt().div_(math.sqrt(second)).add_(rule.eps)
    weight.mul_(rule.decay).addcdiv_(exp_avg, denominator, value=-rule.lr / first)

    if slot.master is not None:
        weight, stored = split(weight, slot.weight.dtype, slot.master.dtype)
        slot.master.copy_(stored)
    noise = None
    for target, value in ((slot.weight, weight), (slot.exp_avg, exp_avg), (slot.exp_avg_sq, exp_avg_sq)):
        if target.dtype != value.dtype:
            noise = _noise(slot, step) if noise is None else noise
            value = round_bf16(value, noise)
        target.copy_(value)


def _noise(slot: Slot, step: int) -> Tensor:
    """See Note [Rounding noise]."""
    first = (slot.offset * NOISE_STRIDE + _mix(_mix(slot.position) + step)) & _HALF_WORD
    index = torch.arange(slot.weight.numel(), dtype=torch.int32, device=slot.weight.device)
    noise = index.mul_(NOISE_STRIDE).add_(first).bitwise_and_(_HALF_WORD)
    return noise.as_strided(slot.weight.shape, slot.weight.stride())


def _mix(word: int) -> int:
    """A bijective 32-bit hash with Hash Prospector's constants."""
    word = word & _WORD
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)
