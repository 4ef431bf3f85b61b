"""Stopping a loss that reads what is only this rank's: its heads and features, or the tokens sent to its experts.

Such a term, kept by a block or by a hook, is no part of the block's output, so the check of blocks cannot see it. It
may also begin at any step. Whatever makes such a value whole again is a custom `Function`. So the loss has read one if
its graph leads there by plain operations.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from lightning_mixedprec.compat.autograd import in_backward
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.core.self_check import SelfCheckError, is_due
from lightning_mixedprec.distributed.cuts import moves_rows
from lightning_mixedprec.parallelize.compile import uncompiled

_KEY = "mixedprec_own"


def mark_as_own(tensor: Tensor, complaint: str) -> Tensor:
    if not torch.compiler.is_compiling() and tensor.grad_fn is not None:
        tensor.grad_fn.metadata[_KEY] = complaint  # type: ignore[index]
    return tensor


def show_inside_compiled(blocks: Iterable[nn.Module]) -> None:
    """A compiled block is one node. So each runs plainly in one batch, in turn, which takes the memory of one."""
    for turn, block in enumerate(blocks):
        override_forward(block, _plainly_once, block, turn, SimpleNamespace(is_now=False))


def _plainly_once(forward: Forward, block: nn.Module, turn: int, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not in_backward():  # a second run is as the first
        state.is_now = is_due("up to its turn", block, turn + 1) > is_due("before its turn", block, turn)
    with uncompiled() if state.is_now else nullcontext():
        return forward(*args, **kwargs)


def refusing_side_losses(backward: Callable[..., Any], loss: Tensor, *args: Any) -> Any:
    stack: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(stack)
    while stack:
        if complaint := (node := stack.pop()).metadata.get(_KEY):
            raise SelfCheckError(complaint)
        if not isinstance(node, FunctionCtx) or moves_rows(node):
            stack += (new := {earlier for earlier, _ in node.next_functions if earlier is not None} - seen)
            seen |= new
    return backward(loss, *args)
