"""Giving values to what was built on the meta device."""

import torch
from torch import Tensor, nn

from lightning_mixedprec.planning.names import buffer_aliases, some
from lightning_mixedprec.planning.plan import Plan


def fill_blanks(root: nn.Module, plan: Plan, device: torch.device, blank: set[str], seeds: dict[str, Tensor]) -> None:
    """`blank` names the parameters that are allocated but have no values. Buffers may still be on the meta device."""
    missing = [*sorted(blank), *(names[0] for buffer, names in buffer_aliases(root).items() if buffer.is_meta)]
    if missing:
        raise ValueError(f"Nothing gives values to {some(missing)}, which were built on the meta device.")
