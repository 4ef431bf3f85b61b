"""The Triton kernel: one launch for all tensors of a batch, and nothing that waits for the device."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import accumulate, chain

import torch
from torch import Tensor

from lightning_mixedprec.optim.kernels.batch import Batch, Rule, Slot

BLOCK = 2048
_WARPS = 8
_SLOTS_PER_PROGRAM = 128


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
    try:
        update(Batch(weight.device, addressable=True, slots=[slot]), rule)
    except Exception as error:
        raise ImportError(f"Triton cannot run ({error}). Install `triton` and a C compiler") from error
    if not torch.allclose(weight, weight.new_tensor(0.75)):
        raise ImportError("the Triton kernel gave a wrong result in its trial run. Try another version of `triton`")
    return update


def update(batch: Batch, rule: Rule) -> None:
    # FSDP2's gradients are views at any offset into one buffer; only aligned tensors can use 16-byte accesses.
    rows: dict[bool, list[tuple[int, ...]]] = {}
    for slot in batch.slots:
        row = slot.row()
        aligned = (row[0] | row[1] | row[2] | row[3] | row[4]) % 16 == 0
        rows.setdefault(aligned, []).append(row)
    with torch.cuda.device(batch.device) if batch.device.type == "cuda" else nullcontext():
        for aligned in rows:
            _launch(batch.slots[0], rows[aligned], rule, aligned)


def _launch(first: Slot, rows: list[tuple[int, ...]], rule: Rule, aligned: bool) -> None:
    from lightning_mixedprec.optim.kernels import triton_adamw

    device, count = first.weight.device, len(rows)
    ends = list(accumulate(-(-row[-1] // BLOCK) for row in rows))
    table = _upload([*ends, *chain.from_iterable(rows)], torch.int64, device)
    # log(0) is refused, and any large negative number gives beta^t = 0, which is also "no bias correction".
    logs = [math.log(beta) if beta and rule.bias_correction else -1e3 for beta in (rule.beta1, rule.beta2)]
    reals = _upload([rule.lr, *logs, rule.factor], torch.float64, device)
    scalars = torch.empty(count, triton_adamw.SCALARS.value, dtype=torch.float32, device=device)
    grad_scale, found_inf = (
        None if flag is None else flag.to(device, torch.float32, non_blocking=device.type != "cpu")
        for flag in (rule.grad_scale, rule.found_inf)
    )
    triton_adamw.prepare[(-(-count // _SLOTS_PER_PROGRAM),)](
        table, reals, scalars, grad_scale, found_inf, count, SLOTS=_SLOTS_PER_PROGRAM
    )
    if ends[-1]:
        triton_adamw.update[(ends[-1],)](
            *(table, scalars, count, count.bit_length()),
            *(rule.beta1, 1 - rule.beta1, rule.beta2, 1 - rule.beta2, rule.eps, rule.decay, rule.l2),
            *(None if tensor is None else triton_adamw.DTYPES[tensor.dtype] for tensor in first[:5]),
            L2=rule.l2 != 0,
            ALIGNED=aligned,
            BLOCK=BLOCK,
            num_warps=_WARPS,
        )


def _upload(values: list, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the stream."""
    host = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)
