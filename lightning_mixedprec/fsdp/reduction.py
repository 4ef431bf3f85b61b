"""A group's reduce-scatter, for `set_custom_reduce_scatter`.

Note [Exchanging gradients]
    A reduce-scatter adds on the way, so its sums are as narrow as what it sends. In an exchange each rank sends every
    other rank that one's part as autograd made it, in 16 bits, and adds what it receives in fp32. That moves half the
    bytes for the same sums. Gradients that have been summed over micro-batches are fp32 already, and travel so.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_mixedprec.compat.versions import NEWEST_TESTED
from lightning_mixedprec.core.dtypes import dtype_name

_IN_CACHE = 2**17  # elements for each thread of a CPU, which widens into copies


class Reduction:
    """It takes only buffers of the planned `dtype`. With `exchanges`, see Note [Exchanging gradients]."""

    def __init__(self, stock: Any, path: str, dtype: torch.dtype, exchanges: bool) -> None:
        self._stock, self._path, self.dtype, self.exchanges = stock, path or "the root group", dtype, exchanges
        self.sent: torch.dtype | None = None  # of the next buffer, which is the input's

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if dtype != self.dtype:
            refuse_dtype(f"was about to reduce {self._path}", dtype, self.dtype)
        sent, self.sent = self.sent, None
        return self._stock.allocate(size, dtype=sent or dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False) -> Any:
        if output_tensor.dtype != self.dtype:
            refuse_dtype(f"was about to sum {self._path}", output_tensor.dtype, self.dtype)
        if not self.exchanges or async_op or op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            return self._stock(output_tensor, input_tensor.to(self.dtype), group, op, async_op)
        received = torch.empty_like(input_tensor)
        dist.all_to_all_single(received, input_tensor, group=group)
        _sum_rows(received.view(group.size(), -1), output_tensor, group.size() if op == dist.ReduceOp.AVG else 1)
        return None


def _sum_rows(rows: Tensor, total: Tensor, divisor: int) -> None:
    wide = torch.promote_types(total.dtype, torch.float32)
    size = _IN_CACHE * torch.get_num_threads() if rows.is_cpu else max(len(total), 1)
    for columns, part in zip(rows.split(size, 1), total.split(size), strict=True):
        torch.div(columns.sum(0, dtype=wide), divisor, out=part)


def refuse_dtype(deed: str, found: torch.dtype, planned: torch.dtype) -> NoReturn:
    raise RuntimeError(
        f"FSDP2 of torch {torch.__version__} {deed} in {dtype_name(found)}, but the plan says {dtype_name(planned)}. "
        "No update was made.\n"
        f'Upgrade lightning-mixedprec, or pip install "torch=={NEWEST_TESTED["torch"]}.*".'
    )
