"""A budget in bytes on this device, what holds a GPU to it, and what to say where it cannot be met."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from lightning_mixedprec.compat.allocator import expandable_segments
from lightning_mixedprec.core.device_memory import memory_of
from lightning_mixedprec.planning.memory_limit import MemoryLimit
from lightning_mixedprec.planning.plan import format_bytes

_MARGIN = 0.01  # for what varies from step to step
_PAGES = 40 * 2**20  # the allocator maps up to two more than it is asked for
_ON_GPU = 2 * _PAGES  # for the ends of its pages
_OUTSIDE = 2**29  # for kernels and NCCL's buffers, which are loaded on first use


class MemoryBudgetError(RuntimeError):
    """No layout fits."""


@dataclass(frozen=True)
class Limit:
    """In bytes. A step may take `total`, and is planned for `planned`."""

    total: int
    on_gpu: bool
    has_host: bool  # beside the device: a GPU's, or that of a run that stands for one on a GPU

    @classmethod
    def on(cls, device: torch.device, given: MemoryLimit, ranks_in_node: int) -> "Limit":
        memory = memory_of(device, ranks_in_node)
        total = given.bytes_of(memory)
        if device.type != "cuda":
            return cls(total, False, False)
        if total > memory:
            raise ValueError(
                f"memory_budget is {format_bytes(total)}, but {torch.cuda.get_device_name(device)} has "
                f"{format_bytes(memory)}. Give less, or a share such as 0.9."
            )
        if torch.cuda.get_allocator_backend() != "native":
            raise ValueError("memory_budget needs torch's own allocator. Take `backend` out of PYTORCH_ALLOC_CONF.")
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return cls(min(total, free - _OUTSIDE), True, True)

    @property
    def planned(self) -> float:
        return self.total * (1 - _MARGIN) - (_PAGES + _ON_GPU) * self.on_gpu

    def enough_for(self, need: float) -> str:
        """A budget under which `need` bytes fit, as it is typed."""
        total = (need + (_PAGES + _ON_GPU) * self.on_gpu) / (1 - 2 * _MARGIN)
        unit, name = next(
            (unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if total > unit
        )
        return f"{math.ceil(10 * total / unit) / 10:g}{name}"

    @contextmanager
    def enforced(self, device: torch.device) -> Iterator[None]:
        """A GPU's allocator gives its cache back sooner than pass the limit, and raises if that does not do."""
        if not self.on_gpu:
            yield
            return
        before = torch.cuda.get_per_process_memory_fraction(device)
        torch.cuda.empty_cache()
        with expandable_segments():
            share = max(self.total - _PAGES, 0) / memory_of(device, 1)
            torch.cuda.set_per_process_memory_fraction(min(share, before), device)
            try:
                yield
            finally:
                torch.cuda.set_per_process_memory_fraction(before, device)

    def shortfall(self, what: str, need: float, is_exact: bool, fixes: list[str]) -> MemoryBudgetError:
        """`what` opens the message. Unless `is_exact`, the need may be larger."""
        least, enough = "" if is_exact else "at least ", self.enough_for(need)
        budget = f'memory_budget="{enough}"' if is_exact else f"a memory_budget above {enough}"
        return MemoryBudgetError(
            f"{what} needs {least}{format_bytes(need)}, which is {format_bytes(max(need - self.total, 1))} over the "
            f"memory_budget of {format_bytes(self.total)}.\nTo close that, use {', or '.join([*fixes, budget])}."
        )
