"""Activation checkpointing that leaves names, buffers, key-value caches and containers as they would be without it."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_mixedprec.compat.modules import non_persistent
from lightning_mixedprec.core import tf32
from lightning_mixedprec.core.autocast import device_for
from lightning_mixedprec.core.names import modules_by_path
from lightning_mixedprec.core.overrides import override_forward
from lightning_mixedprec.planning.blocks import find_blocks
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.plan import Plan

Slots = list[tuple[nn.Module, str]]


def checkpoint_targets(root: nn.Module, plan: Plan, which: bool | Matcher) -> list[nn.Module]:
    """`which` is False for nothing, True for every block, or a choice of modules."""
    if which is False:
        return []
    modules = modules_by_path(root)
    paths = (plan.blocks or find_blocks(modules, None)) if which is True else find_blocks(modules, which)
    if not paths:
        raise ValueError(
            "activation_checkpointing=True found no blocks in this model. "
            'Name the modules, such as activation_checkpointing=["EncoderLayer"].'
        )
    return list(dict.fromkeys(modules[path] for path in paths))


def apply_activation_checkpointing(targets: list[nn.Module], recompute: Callable[..., Any]) -> None:
    for module in targets:
        slots = [
            (owner, name)
            for owner in module.modules()
            for name, _ in owner.named_buffers(recurse=False)
            if name not in non_persistent(owner)
        ]
        override_forward(module, _recomputed, module, slots, recompute)


def _checkpointed(
    forward: Callable[..., Any], slots: Slots, recompute: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Older pickles name this."""
    return _recomputed(forward, None, slots, recompute, *args, **kwargs)


def _recomputed(
    forward: Callable[..., Any],
    module: nn.Module | None,
    slots: Slots,
    recompute: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Torch saves the generators and autocast state only of the devices that it finds among positional inputs.
    on_device = torch.empty(0, device=device_for(module, args, kwargs))
    if torch.compiler.is_compiling():
        return checkpoint(lambda _, *args: forward(*args, **kwargs), on_device, *args, use_reentrant=False)
    # The second run must see the state that the first saw, and leave no trace.
    buffers = [(owner, name, getattr(owner, name).clone()) for owner, name in slots if owner.training]
    snapshots = {id(value): _fork(value) for value in (*args, *kwargs.values()) if _is_mutable(value)}
    runs, tf32_as_before = 0, tf32.as_now()

    def run(*inputs: Any) -> Any:
        nonlocal runs
        args = inputs[:-1]
        runs += 1
        if runs == 1:
            return forward(*args, **kwargs)
        forks = {key: _fork(snapshot) for key, snapshot in snapshots.items()}
        with _lent(buffers), tf32_as_before():
            return forward(*(forks.get(id(v), v) for v in args), **{k: forks.get(id(v), v) for k, v in kwargs.items()})

    return recompute(run, *args, on_device)


@contextmanager
def _lent(buffers: list[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    real = [getattr(owner, name) for owner, name, _ in buffers]
    for owner, name, earlier in buffers:
        setattr(owner, name, earlier.clone())
    try:
        yield
    finally:
        for (owner, name, _), buffer in zip(buffers, real, strict=True):
            setattr(owner, name, buffer)


def is_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")


def _is_mutable(value: object) -> bool:
    is_record = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    return is_cache(value) or is_record or isinstance(value, (list, deque, dict))


def _fork(value: Any) -> Any:
    """The same tensors in containers of their own."""
    if not _is_mutable(value):
        return value
    twin = copy.copy(value)
    if isinstance(value, (list, deque, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = _fork(item)
    else:
        vars(twin).update(_fork(vars(value)))
    return twin
