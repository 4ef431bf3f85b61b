"""The update in plain tensor operations: the oracle of the fused kernels, and their fallback."""

import math

import torch
from torch import Tensor

from lightning_mixedprec.optim.formats import join, round_bf16, split
from lightning_mixedprec.optim.kernels.batch import NOISE_STRIDE, Batch, Rule, Slot

_WORD, _HALF_WORD = 0xFFFFFFFF, 0xFFFF


def update(batch: Batch, rule: Rule) -> None:
    factor = rule.host_factor()
    if factor is not None:
        for slot in batch.slots:
            _update(slot, rule, factor)


def _update(slot: Slot, rule: Rule, factor: float) -> None:
    step = int(slot.step.add_(1))
    first, second = (1 - beta**step if rule.bias_correction else 1.0 for beta in (rule.beta1, rule.beta2))

    weight = slot.weight.float() if slot.master is None else join(slot.weight, slot.master)
    grad = slot.grad.float() * factor
    if rule.l2:
        grad += weight * rule.l2
    exp_avg = slot.exp_avg.float() * rule.beta1 + grad * (1 - rule.beta1)
    exp_avg_sq = slot.exp_avg_sq.float() * rule.beta2 + grad * (1 - rule.beta2) * grad
    denominator = exp_avg_sq.sqrt() / math.sqrt(second) + rule.eps
    weight = weight * rule.decay - exp_avg / denominator * (rule.lr / first)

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
    index = torch.arange(slot.offset, slot.offset + slot.weight.numel(), device=slot.weight.device)
    noise = (index * NOISE_STRIDE + _mix(_mix(slot.position) + step)) & _HALF_WORD
    return noise.int().as_strided(slot.weight.shape, slot.weight.stride())


def _mix(word: int) -> int:
    """A bijective 32-bit hash with Hash Prospector's constants."""
    word = word & _WORD
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)
