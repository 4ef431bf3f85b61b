# mypy: ignore-errors
"""The device side of `cuda.py`. `Rule` in batch.py gives the formula, and formats.py the number formats.

`table` holds, for `count` slots, the running total of their blocks and then each `Slot.row`. bf16 is moved as uint16
and rounded by hand, since none of its roundings here is the hardware's.
"""

import torch
import triton
import triton.language as tl

from lightning_mixedprec.optim.kernels import batch

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.uint16, torch.int16: tl.int16}
ROW = tl.constexpr(batch.ROW)
SCALARS = tl.constexpr(batch.SCALARS)
NOISE_STRIDE = tl.constexpr(batch.NOISE_STRIDE)


@triton.jit(do_not_specialize=["count"])
def prepare(table, reals, scalars, grad_scale, found_inf, count, SLOTS: tl.constexpr):
    """Advance each slot's step count, and work out in fp64 the scalars that depend on it."""
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    live = slot < count
    row = table + count + slot * ROW
    applied = tl.full([SLOTS], 1.0, tl.float32)
    if found_inf is not None:
        applied = tl.where(tl.load(found_inf) == 0, applied, 0.0)
    factor = tl.load(reals + 3)
    if grad_scale is not None:
        factor = factor / tl.load(grad_scale).to(tl.float64)

    counter = tl.load(row + 5, live, other=0).to(tl.pointer_type(tl.float32))
    step = tl.load(counter, live, other=0.0) + applied
    tl.store(counter, step, live)
    exponent = tl.maximum(step, 1.0).to(tl.float64)
    first = 1 - tl.exp(exponent * tl.load(reals + 1))
    second = 1 - tl.exp(exponent * tl.load(reals + 2))
    # See Note [Rounding noise].
    key = _mix(_mix(tl.load(row + 6, live, other=0).to(tl.uint32)) + step.to(tl.uint32))
    noise = (key + tl.load(row + 7, live, other=0).to(tl.uint32) * NOISE_STRIDE) & 0xFFFF

    out = scalars + slot * SCALARS
    tl.store(out, applied, live)
    tl.store(out + 1, applied * factor.to(tl.float32), live)
    tl.store(out + 2, (tl.load(reals) / first).to(tl.float32), live)
    tl.store(out + 3, (1 / tl.sqrt(second)).to(tl.float32), live)
    tl.store(out + 4, noise.to(tl.float32), live)


@triton.jit(do_not_specialize=["count", "depth"])
def update(
    table, scalars, count, depth, beta1, gain1, beta2, gain2, eps, decay, l2,
    WEIGHT: tl.constexpr, GRAD: tl.constexpr, EXP_AVG: tl.constexpr, EXP_AVG_SQ: tl.constexpr, MASTER: tl.constexpr,
    L2: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Bisect for the slot that owns this block: the number of slots that end at or before it.
    block = tl.program_id(0)
    slot = block * 0
    while depth > 0:
        depth -= 1
        probe = slot + (1 << depth)
        slot = tl.where(tl.load(table + tl.minimum(probe, count) - 1) <= block, probe, slot)
    row = table + count + slot * ROW
    start = (block - tl.load(table + slot - 1, slot > 0, other=0)) * BLOCK
    remaining = tl.load(row + 8) - start
    own = scalars + slot * SCALARS

    if tl.load(own) != 0:
        lanes = tl.arange(0, BLOCK)
        # A mask would rule out vector accesses, so only a slot's last block has one.
        if remaining >= BLOCK:
            _update_block(
                row, own, start, lanes, None, beta1, gain1, beta2, gain2, eps, decay, l2,
                WEIGHT, GRAD, EXP_AVG, EXP_AVG_SQ, MASTER, L2, ALIGNED,
            )  # fmt: skip
        else:
            _update_block(
                row, own, start, lanes, lanes < remaining, beta1, gain1, beta2, gain2, eps, decay, l2,
                WEIGHT, GRAD, EXP_AVG, EXP_AVG_SQ, MASTER, L2, ALIGNED,
            )  # fmt: skip


@triton.jit
def _update_block(
    row, scalars, start, lanes, mask, beta1, gain1, beta2, gain2, eps, decay, l2,
    WEIGHT: tl.constexpr, GRAD: tl.constexpr, EXP_AVG: tl.constexpr, EXP_AVG_SQ: tl.constexpr, MASTER: tl.constexpr,
    L2: tl.constexpr, ALIGNED: tl.constexpr,
):  # fmt: skip
    weights = _array(row, start, WEIGHT, ALIGNED) + lanes
    exp_avgs = _array(row + 2, start, EXP_AVG, ALIGNED) + lanes
    exp_avg_sqs = _array(row + 3, start, EXP_AVG_SQ, ALIGNED) + lanes
    w = _load(weights, mask)
    if MASTER is not None:
        masters = _array(row + 4, start, MASTER, ALIGNED) + lanes
        w = _join(w, tl.load(masters, mask), WEIGHT)

    g = _load(_array(row + 1, start, GRAD, ALIGNED) + lanes, mask) * tl.load(scalars + 1)
    if L2:
        g += w * l2
    m = _load(exp_avgs, mask) * beta1 + g * gain1
    v = _load(exp_avg_sqs, mask) * beta2 + g * gain2 * g
    w = w * decay - tl.div_rn(m, tl.sqrt_rn(v) * tl.load(scalars + 3) + eps) * tl.load(scalars + 2)

    noise = (tl.load(scalars + 4).to(tl.uint32) + (start.to(tl.uint32) + lanes.to(tl.uint32)) * NOISE_STRIDE) & 0xFFFF
    _store(exp_avgs, m, noise, mask)
    _store(exp_avg_sqs, v, noise, mask)
    if MASTER is None:
        _store(weights, w, noise, mask)
    else:
        _store(weights, w, 0x8000, mask)
        if tl.int16 == MASTER:
            tl.store(masters, _bits(w).to(tl.uint16).to(tl.int16, bitcast=True), mask)
        else:
            tl.store(masters, w, mask)


@triton.jit
def _array(entry, start, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(entry).to(tl.pointer_type(DTYPE)) + start
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _load(pointers, mask):
    value = tl.load(pointers, mask)
    if value.dtype == tl.uint16:
        value = (value.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value.to(tl.float32)


@triton.jit
def _store(pointers, value, carry, mask):
    if pointers.dtype.element_ty == tl.uint16:
        tl.store(pointers, ((_bits(value) + carry) >> 16).to(tl.uint16), mask)
    else:
        tl.store(pointers, value.to(pointers.dtype.element_ty), mask)


@triton.jit
def _bits(value):
    return tl.where(value != value, 0x7FC00000, value.to(tl.int32, bitcast=True)).to(tl.uint32, bitcast=True)


@triton.jit
def _join(weight, stored, WEIGHT: tl.constexpr):
    """See Note [Outside edits]."""
    bits = weight.to(tl.int32, bitcast=True)
    if stored.dtype == tl.int16:
        stale = ((bits << 1) == 0) & (stored < 0)
        master = (bits + tl.where(stale, 0, stored.to(tl.int32))).to(tl.float32, bitcast=True)
    elif tl.float16 == WEIGHT:
        master = tl.where(stored.to(tl.float16).to(tl.float32) == weight, stored, weight)
    else:
        distance = stored.to(tl.int32, bitcast=True) - bits
        master = tl.where((distance >= -0x8000) & (distance <= 0x8000), stored, weight)
    return master


@triton.jit
def _mix(word):
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)
