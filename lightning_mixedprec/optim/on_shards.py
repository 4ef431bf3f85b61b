"""Torch's fused optimizers, run on this rank's shards directly."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

_FUSED = {torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_}


def on_shards(optimizer: Optimizer) -> AbstractContextManager[Any]:
    """Surrounds a step. These kernels act on each element alone, yet DTensor works out every tensor's layout."""
    is_torchs = isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD))
    return _OnShards() if is_torchs and all(group.get("fused") for group in optimizer.param_groups) else nullcontext()


class _OnShards(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FUSED and all(map(_alike, args[0], args[1])):
            args = [[t._local_tensor if isinstance(t, DTensor) else t for t in tensors] for tensors in args]
        return func(*args, **(kwargs or {}))


def _alike(parameter: Any, gradient: Any) -> bool:
    return getattr(parameter, "placements", None) == getattr(gradient, "placements", None)
