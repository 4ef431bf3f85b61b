"""How an fp32 value is kept beside a 16-bit weight.

Note [Remainder format]
    The bits of a master are `(weight bits << 16) + remainder`, with the remainder a signed 16-bit integer. So the
    weight is the master rounded to nearest with ties away from zero; ties to even would need 65,537 remainders.
    This is Transformer Engine's format. Every NaN is stored as the default NaN, since the carry would turn some
    into -0.0.

Note [Outside edits]
    The visible weight wins over the optimizer's state. A stale remainder is less than the new weight's rounding
    error, so it may stay, except that a negative one under a zero weight would borrow from the sign bit and is
    dropped. A full master is dropped wherever the weight is no longer a nearest 16-bit value to it.
"""

import torch
from torch import Tensor

MASTER = "master_param"
MOMENTS = ("exp_avg", "exp_avg_sq")

_HALF_STEP = 0x8000


def round_bf16(value: Tensor, carry: Tensor | int = _HALF_STEP) -> Tensor:
    """Add `carry` to the low 16 bits and cut them off. Uniform noise as `carry` rounds stochastically."""
    return ((_bits(value) + carry) >> 16).to(torch.int16).view(torch.bfloat16)


def split(master: Tensor, dtype: torch.dtype, stored_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The visible weight in `dtype`, and what to store beside it: an int16 remainder or the master itself."""
    weight = round_bf16(master) if dtype == torch.bfloat16 else master.to(dtype)
    return weight, _bits(master).to(torch.int16) if stored_dtype == torch.int16 else master


def join(weight: Tensor, stored: Tensor) -> Tensor:
    """The master, from a 16-bit weight and its remainder or full master. See Note [Outside edits]."""
    widened = weight.float()
    if stored.dtype == torch.int16:
        bits, remainder = widened.view(torch.int32), stored.int()
        master = bits + remainder
        borrowed_from_sign = (master ^ bits) >> 31
        return master.sub_(remainder & borrowed_from_sign).view(torch.float32)
    if weight.dtype == torch.float16:
        return torch.where(stored.half() == weight, stored, widened)
    distance = stored.view(torch.int32) - widened.view(torch.int32)
    return torch.where((distance >= -_HALF_STEP) & (distance <= _HALF_STEP), stored, widened)


def _bits(value: Tensor) -> Tensor:
    return value.nan_to_num(torch.nan, torch.inf, -torch.inf).view(torch.int32)
