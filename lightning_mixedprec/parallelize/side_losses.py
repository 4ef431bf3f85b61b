"""Stopping a loss that reads what is only this rank's: its heads and features, or the tokens sent to its experts.

Such a term, kept by a block or by a hook, is no part of the block's output, so the check of blocks cannot see it. It
may also begin at any step. Whatever makes such a value whole again is a custom `Function`. So the loss has read one if
its graph leads there by plain operations.

A compiled block is one node, which hides that. So each block runs plainly in one of the first batches. And once a loss
has read more of a compiled block than its output, a block that is drawn anew does so in every batch.
"""

import random
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from lightning_mixedprec.compat.autograd import in_backward
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.core.self_check import SelfCheckError, is_due
from lightning_mixedprec.distributed.cuts import moves_rows
from lightning_mixedprec.parallelize.compile import uncompiled

_OWN, _OUTPUT = "mixedprec_own", "mixedprec_output"  # keys in a node's metadata


def mark_as_own(tensor: Tensor, found: str, fix: str) -> Tensor:
    if not torch.compiler.is_compiling() and tensor.grad_fn is not None:
        tensor.grad_fn.metadata[_OWN] = found, fix  # type: ignore[index]
    return tensor


class SideLosses:
    """For one model."""

    def __init__(self) -> None:
        self._blocks: list[nn.Module] = []  # those that are compiled
        self._plain: dict[nn.Module, bool] = {}  # in its latest forward pass, which a second run must repeat
        self._drawn: nn.Module | None = None
        self._random = random.Random(0)  # so that the ranks draw alike

    def show_inside_compiled(self, blocks: Iterable[nn.Module]) -> None:
        self._blocks = list(blocks)
        for turn, block in enumerate(self._blocks):
            override_forward(block, _plainly_in_turn, self, block, turn)

    def runs_plainly(self, block: nn.Module, turn: int) -> bool:
        if not in_backward():
            has_turn = is_due("up to its turn", block, turn + 1) > is_due("before its turn", block, turn)
            self._plain[block] = has_turn or block is self._drawn
        return self._plain.get(block, False)

    def backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any) -> Any:
        stack: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
        seen, may_have_hidden = set(stack), self._drawn is not None
        draws = may_have_hidden
        while stack:
            if complaint := (node := stack.pop()).metadata.get(_OWN):
                updates = (
                    "Compilation may have hidden that before." if may_have_hidden else "No update was made from it."
                )
                raise SelfCheckError(f"{complaint[0]} {updates}\n{complaint[1]}")
            if not isinstance(node, FunctionCtx) or moves_rows(node):
                edges = [edge for edge in node.next_functions if edge[0] is not None]
                draws = draws or (bool(self._blocks) and any(map(_is_side_output, edges)))
                stack += (new := {earlier for earlier, _ in edges} - seen)
                seen |= new
        self._drawn = self._random.choice(self._blocks) if draws else None
        return backward(loss, *args)


def _is_side_output(edge: tuple[Any, int]) -> bool:
    node, number = edge
    return node.name() == "CompiledFunctionBackward" and node.metadata.get(_OUTPUT) != number


def _plainly_in_turn(
    forward: Forward, losses: SideLosses, block: nn.Module, turn: int, /, *args: Any, **kwargs: Any
) -> Any:
    with uncompiled() if losses.runs_plainly(block, turn) else nullcontext():
        output = forward(*args, **kwargs)
    for tensor in tensors_in(output)[:1]:
        if tensor.grad_fn is not None:
            tensor.grad_fn.metadata[_OUTPUT] = tensor.output_nr  # type: ignore[index]
    return output
