"""The contexts in which forward passes run, and in which nothing else does."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def device_for(module: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.device:
    """Where a call computes. It is not known ahead: Lightning's teardown, or the user, moves a model that is whole."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and not value.is_cpu:
            return value.device
    held = None if module is None else next(chain(module.parameters(), module.buffers()), None)
    if held is None:
        return torch.device("cpu")
    return torch.device(held.device_mesh.device_type) if isinstance(held, DTensor) else held.device


def computing_in(dtype: torch.dtype | None, device_type: str) -> AbstractContextManager[Any]:
    if dtype is None:
        return nullcontext()
    if dtype == torch.float64:
        return _default_dtype(dtype)
    # The cache gives a layer that is called many times one 16-bit copy.
    return torch.autocast(device_type, dtype, cache_enabled=_cache_respects_no_grad())


@contextmanager
def without_autocast(device_type: str) -> Iterator[None]:
    """For backward passes and updates within a forward context. Cached casts would outlive the weights."""
    if not torch.is_autocast_enabled(device_type):
        yield
        return
    try:
        with torch.autocast(device_type, enabled=False):
            yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@cache
def _cache_respects_no_grad() -> bool:
    """Some releases of torch reuse a cast made under `no_grad`, which cuts the weight off from its gradient."""
    with torch.inference_mode(False), torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
        weight = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        with torch.no_grad():
            weight @ weight
        with torch.enable_grad():
            return (weight @ weight).requires_grad


@contextmanager
def without_cast_cache() -> Iterator[None]:
    """Autocast would hold each weight's 16-bit copy to the end of the step, and sum the gradients of its uses there."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
