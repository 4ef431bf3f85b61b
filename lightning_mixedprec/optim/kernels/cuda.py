"""The Triton kernel: one launch for all tensors of a batch, and nothing that waits for the device."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_mixedprec.core.transfers import upload
from lightning_mixedprec.optim.kernels.batch import ROW, SCALARS, Batch, Rule, Slot

BLOCK = 2048
_WARPS = 8
_SLOTS_PER_PROGRAM = 128
_FUSING = {"enable_fp_fusion": True}  # Triton is changing its default, which would change the last bits


def load(device: str = "cuda") -> Callable[[Batch, Rule], None]:
    """Tries the kernel once, since Triton can be there and yet lack a C compiler or support for the device."""
    weight, grad, exp_avg, exp_avg_sq = (
        torch.full((BLOCK + 1,), value, dtype=torch.float32, device=device) for value in (1, 2, 0, 0)
    )
    slot = Slot(weight, grad, exp_avg, exp_avg_sq, None, weight.new_zeros(()), position=0, offset=0)
    rule = Rule(
        lr=0.25, beta1=0.5, beta2=0.75, eps=0.0, decay=1.0, l2=0.0, factor=1.0,
        bias_correction=True, grad_scale=None, found_inf=None,
    )  # fmt: skip
    batch = Batch(weight.device, addressable=True)
    batch.add(slot)
    try:
        update(batch, rule)
    except Exception as error:
        raise ImportError(f"Triton cannot run ({error}). Install `triton` and a C compiler") from error
    if not torch.allclose(weight, weight.new_tensor(0.75)):
        raise ImportError("the Triton kernel gave a wrong result in its trial run. Try another version of `triton`")
    return update


class _Table(NamedTuple):
    """What one launch works on. triton_adamw.py has the layout."""

    entries: Tensor
    scalars: Tensor
    slots: int
    blocks: int
    aligned: bool


def update(batch: Batch, rule: Rule) -> None:
    device, on_gpu = batch.device, batch.device.type == "cuda"
    with torch.cuda.device(device) if on_gpu else nullcontext():
        # A table's memory belongs to the stream that it was made on.
        key = batch.rows.tobytes(), torch.cuda.current_stream().cuda_stream if on_gpu else None
        if batch.tables is None or batch.tables[0] != key:
            batch.tables = key, _make_tables(batch)
        # log(0) is refused, and any large negative number gives beta^t = 0, which is also "no bias correction".
        logs = [math.log(beta) if beta and rule.bias_correction else -1e3 for beta in (rule.beta1, rule.beta2)]
        reals = upload([rule.lr, *logs, rule.factor], torch.float64, device)
        for table in batch.tables[1]:
            _launch(batch, table, reals, rule)


def _make_tables(batch: Batch) -> list[_Table]:
    # FSDP2's gradients are views at any offset into one buffer; only aligned tensors can use 16-byte accesses.
    by_alignment: dict[bool, list[Sequence[int]]] = {}
    for start in range(0, len(batch.rows), ROW):
        row = batch.rows[start : start + ROW]
        aligned = (row[0] | row[1] | row[2] | row[3] | row[4]) % 16 == 0
        by_alignment.setdefault(aligned, []).append(row)
    tables = []
    for aligned, rows in by_alignment.items():
        ends = list(accumulate(-(-row[-1] // BLOCK) for row in rows))
        entries = upload([*ends, *chain.from_iterable(rows)], torch.int64, batch.device)
        scalars = torch.empty(len(rows), SCALARS, dtype=torch.float32, device=batch.device)
        tables.append(_Table(entries, scalars, len(rows), ends[-1], aligned))
    return tables


def _launch(batch: Batch, table: _Table, reals: Tensor, rule: Rule) -> None:
    from lightning_mixedprec.optim.kernels import triton_adamw

    grad_scale, found_inf = (
        None if flag is None else flag.to(batch.device, torch.float32, non_blocking=batch.device.type != "cpu")
        for flag in (rule.grad_scale, rule.found_inf)
    )
    triton_adamw.prepare[(-(-table.slots // _SLOTS_PER_PROGRAM),)](
        table.entries, reals, table.scalars, grad_scale, found_inf, table.slots, SLOTS=_SLOTS_PER_PROGRAM, **_FUSING
    )
    if table.blocks:
        triton_adamw.update[(table.blocks,)](
            *(table.entries, table.scalars, table.slots, table.slots.bit_length()),
            *(rule.beta1, 1 - rule.beta1, rule.beta2, 1 - rule.beta2, rule.eps, rule.decay, rule.l2),
            *(None if dtype is None else triton_adamw.DTYPES[dtype] for dtype in batch.dtypes),
            L2=rule.l2 != 0,
            ALIGNED=table.aligned,
            BLOCK=BLOCK,
            num_warps=_WARPS,
            **_FUSING,
        )
