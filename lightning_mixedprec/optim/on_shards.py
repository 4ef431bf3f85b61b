"""Torch's fused optimizers, run on this rank's shards directly."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.dtensor import laid_out_alike, local_part
from lightning_mixedprec.compat.patch import Patch


def on_shards(optimizer: Optimizer) -> ExitStack:
    """Surrounds a step. These kernels act on each element alone, yet DTensor works out every tensor's layout.

    They are replaced by name: a function mode would also be called for each attribute that the step reads.
    """
    patches = ExitStack()
    is_torchs = isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD))
    if is_torchs and all(group.get("fused") for group in optimizer.param_groups):
        for name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_"):
            patches.enter_context(Patch(torch, name, partial(_on_local_tensors, getattr(torch, name))))
    return patches


def _on_local_tensors(kernel: Callable[..., None], *lists: list[Tensor], **settings: Any) -> None:
    parameters, gradients = lists[:2]
    if all(map(laid_out_alike, parameters, gradients)):
        lists = tuple(list(map(local_part, tensors)) for tensors in lists)
    kernel(*lists, **settings)
