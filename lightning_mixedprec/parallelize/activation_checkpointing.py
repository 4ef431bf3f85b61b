"""Activation checkpointing that leaves names, buffers, key-value caches and containers as they would be without it."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_mixedprec.compat.autograd import noting_saved
from lightning_mixedprec.core import tf32
from lightning_mixedprec.core.autocast import device_for
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.module_state import ModuleState
from lightning_mixedprec.core.names import modules_by_path
from lightning_mixedprec.core.overrides import override_forward
from lightning_mixedprec.core.self_check import SelfCheckError, Sketch, difference, is_due, path_of, rounding
from lightning_mixedprec.planning.blocks import find_blocks
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.plan import Plan

Slots = list[tuple[nn.Module, str]]
_ROUNDINGS, _LEAST = 4, 1e-4  # some kernels add in another order each time


def checkpoint_targets(root: nn.Module, plan: Plan, which: bool | Matcher) -> list[nn.Module]:
    """`which` is False for nothing, True for every block, or a choice of modules."""
    if which is False:
        return []
    if not (targets := blocks_of(root, plan, None if which is True else which)):
        raise ValueError(
            "activation_checkpointing=True found no blocks in this model. "
            'Name the modules, such as activation_checkpointing=["EncoderLayer"].'
        )
    return targets


def blocks_of(root: nn.Module, plan: Plan, which: Matcher | None = None) -> list[nn.Module]:
    modules = modules_by_path(root)
    paths = plan.blocks if plan.blocks and which is None else find_blocks(modules, which)
    return list(dict.fromkeys(modules[path] for path in paths))


def apply_activation_checkpointing(targets: list[nn.Module], recompute: Callable[..., Any]) -> None:
    for module in targets:
        override_forward(module, recomputed, module, [], recompute)


def _checkpointed(
    forward: Callable[..., Any], slots: Slots, recompute: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Older pickles name this."""
    return recomputed(forward, None, slots, recompute, *args, **kwargs)


def recomputed(
    forward: Callable[..., Any],
    module: nn.Module | None,
    slots: Slots,
    recompute: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`slots` are buffers, which only the oldest pickles have in place of `module`."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Torch saves the generators and autocast state only of the devices that it finds among positional inputs.
    on_device = torch.empty(0, device=device_for(module, args, kwargs))
    if torch.compiler.is_compiling():
        return checkpoint(lambda _, *args: forward(*args, **kwargs), on_device, *args, use_reentrant=False)
    owner = module or nn.ModuleList(dict.fromkeys(owner for owner, _ in slots))
    runs = _Runs(forward, owner, args, kwargs)
    # To compare outputs, the second run must reach its end.
    with set_checkpoint_early_stop(False) if runs.is_checked else nullcontext():
        return recompute(runs, *args, on_device)


_recomputed = recomputed  # older pickles name this


class _Runs:
    """The runs of one call. Later ones see the state that the first saw, and leave no trace."""

    def __init__(self, forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._forward, self._module, self._kwargs, self._path = forward, module, kwargs, path_of(module)
        self.is_checked = is_due("recomputation", module)
        arguments = (*args, *kwargs.values())
        self._state = ModuleState(module, arguments, thorough=self.is_checked)
        self._snapshots = {id(value): fork(value) for value in arguments if _is_mutable(value)}
        self._tf32_as_before, self._has_run, self._has_ended = tf32.as_now(), False, False
        self._first: list[Sketch] = []
        if self.is_checked:
            self._limit = max(_ROUNDINGS * rounding(device_for(module, args, kwargs).type, *tensors_in(args)), _LEAST)

    def __call__(self, *inputs: Any) -> Any:
        args, kwargs = inputs[:-1], self._kwargs
        if not self._has_run:
            self._has_run = True
            output = self._run(args, kwargs, self._first)
            self._state.drop_unchanged()
            self._has_ended = True  # a block that differentiates inside is recomputed before that
            return output
        if not self._state.is_whole:
            self._stop("has a large tensor that changed between its two runs")
        forks = {key: fork(snapshot) for key, snapshot in self._snapshots.items()}
        args, kwargs = [forks.get(id(v), v) for v in args], {k: forks.get(id(v), v) for k, v in kwargs.items()}  # type: ignore[assignment]
        buffers, second = self._buffers(), list[Sketch]()
        with self._state.restored(), self._tf32_as_before():
            output = self._run(args, kwargs, second)
        if self.is_checked and self._has_ended and (gap := difference(second, self._first)) > self._limit:
            self._stop(
                f"computes something else in its second run ({min(gap, 1):.0%} off), from state that is out of reach"
            )
        if self.is_checked and difference(self._buffers(), buffers):
            self._stop("changes a buffer again in its second run")
        return output

    def _run(self, args: Any, kwargs: dict[str, Any], sketches: list[Sketch]) -> Any:
        if not self.is_checked:
            return self._forward(*args, **kwargs)

        def note(tensor: Tensor) -> None:
            # Kernels also save workspaces, with parts that nothing has written.
            if tensor.grad_fn is not None:
                sketches.append(Sketch.of(tensor))

        with noting_saved(note):
            output = self._forward(*args, **kwargs)
        sketches += (Sketch.of(tensor) for tensor in tensors_in(output) if tensor.requires_grad)
        return output

    def _buffers(self) -> list[Sketch]:
        return list(map(Sketch.of, self._module.buffers())) if self.is_checked else []

    def _stop(self, found: str) -> None:
        raise SelfCheckError(
            f"Under activation checkpointing, {self._path} {found}. No update was made with it.\n"
            "Keep that state in a buffer or a plain attribute of the module, or pass "
            "FSDP2Strategy(activation_checkpointing=False), or name only other modules there."
        )


def is_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")


def _is_mutable(value: object) -> bool:
    is_record = dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
    return is_cache(value) or is_record or isinstance(value, (list, deque, dict))


def fork(value: Any) -> Any:
    """The same tensors in containers of their own."""
    if not _is_mutable(value):
        return value
    twin = copy.copy(value)
    if isinstance(value, (list, deque, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = fork(item)
    else:
        vars(twin).update(fork(vars(value)))
    return twin
