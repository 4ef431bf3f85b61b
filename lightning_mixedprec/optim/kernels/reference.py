"""The update in plain tensor operations: the oracle of the fused kernels, and their fallback."""

import math

import torch
from torch import Tensor

from lightning_mixedprec.optim.formats import WeightFormat, join, round_bf16, split
from lightning_mixedprec.optim.kernels.batch import NOISE_STRIDE, Batch, Rule, Slot

_WORD, _HALF_WORD = 0xFFFFFFFF, 0xFFFF


def update(batch: Batch, rule: Rule) -> None:
    factor = rule.host_factor()
    if factor is not None:
        for slot in batch.slots:
            _update(slot, batch.format, rule, factor)


def _update(slot: Slot, form: WeightFormat, rule: Rule, factor: float) -> None:
    step = int(slot.step.add_(1))
    first, second = (1 - beta**step if rule.bias_correction else 1.0 for beta in (rule.beta1, rule.beta2))

    weight = slot.weight.float() if slot.master is None else join(slot.weight, slot.master)
    grad = slot.grad.float() * factor
    if rule.l2:
        grad += weight * rule.l2
    exp_avg = slot.exp_avg.float()
    exp_avg = exp_avg + (grad - exp_avg) * (1 - rule.beta1)
    exp_avg_sq = slot.exp_avg_sq.float() * rule.beta2 + grad * grad * (1 - rule.beta2)
    denominator = exp_avg_sq.sqrt() * (1 / math.sqrt(second)) + rule.eps
    weight = weight * rule.decay - exp_avg / denominator * (rule.lr / first)

    if form is WeightFormat.STOCHASTIC or torch.bfloat16 in (slot.exp_avg.dtype, slot.exp_avg_sq.dtype):
        # See Note [Rounding noise].
        key = _mix(_mix(slot.position) + step)
        ramp = torch.arange(slot.offset, slot.offset + weight.numel(), device=weight.device) * NOISE_STRIDE
        ramp = (ramp & _HALF_WORD).int().as_strided(weight.shape, slot.weight.stride())

        def rounded(value: Tensor, key: int) -> Tensor:
            return round_bf16(value, (ramp + (key & _HALF_WORD)) & _HALF_WORD)

        if slot.exp_avg.dtype == torch.bfloat16:
            exp_avg = rounded(exp_avg, key)
        if slot.exp_avg_sq.dtype == torch.bfloat16:
            exp_avg_sq = rounded(exp_avg_sq, key >> 16)
        if form is WeightFormat.STOCHASTIC:
            weight = rounded(weight, _mix(key))
    if slot.master is not None:
        weight, stored = split(weight, slot.weight.dtype, slot.master.dtype)
        slot.master.copy_(stored)
    slot.weight.copy_(weight)
    slot.exp_avg.copy_(exp_avg)
    slot.exp_avg_sq.copy_(exp_avg_sq)


def _mix(word: int) -> int:
    """A bijective 32-bit hash with Hash Prospector's constants."""
    word = word & _WORD
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)
