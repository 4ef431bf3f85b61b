"""Recomputing a block in any of its ways, which a memory budget may choose anew for each call."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.compat.autograd import in_transform
from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.core.self_check import path_of
from lightning_mixedprec.parallelize.activation_checkpointing import recomputed
from lightning_mixedprec.parallelize.activation_offload import Offloader
from lightning_mixedprec.parallelize.selective import KeepingCostlyResults
from lightning_mixedprec.parallelize.tiling import Tiling
from lightning_mixedprec.planning.recomputation import Recomputation
from lightning_mixedprec.stored import stored


@stored
class Recomputer:
    """For one model. `how` is for a call that nothing steers, and None keeps its activations."""

    steer: Callable[[Forward, nn.Module, Any, dict[str, Any]], Any] | None = None

    def __init__(self, how: Recomputation | None, recompute: Callable[..., Any]) -> None:
        self.how, self._recompute = how, recompute
        self._by_hand = how is not None and how.tiled
        self.tiling, self._offloader = Tiling(recompute, may_draw=self._by_hand), Offloader()
        self._has_reported = not self._by_hand

    def __reduce__(self) -> tuple[Any, ...]:
        return Recomputer, (self.how, self._recompute)

    def install(self, blocks: Iterable[nn.Module]) -> "Recomputer":
        for block in blocks:
            override_forward(block, _call, self, block)
        return self

    def run(self, forward: Forward, block: nn.Module, how: Recomputation | None, args: Any, kwargs: Any) -> Any:
        if how is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        is_compiling = torch.compiler.is_compiling()
        if not is_compiling and in_transform():
            raise RuntimeError(
                f"{path_of(block)} runs under torch.func or forward-mode differentiation, where it cannot be "
                "recomputed. Name only other modules in FSDP2Strategy(activation_checkpointing=...)."
            )
        if how.tiled:
            forward = partial(self.tiling.run, block, forward)
        elif how.selective:
            forward = KeepingCostlyResults(forward)

        def recompute(function: Forward, /, *args: Any, **kwargs: Any) -> Any:
            return recomputed(function, block, [], self._recompute, *args, **kwargs)

        # Nobody has asked a budget to recompute this block, so it must cope with an input that is changed in place.
        if how.offload or (self.steer is not None and not is_compiling and self._offloader.may_edit(block)):
            output = self._offloader.call(recompute, forward, block, args, kwargs)
        else:
            output = recompute(forward, *args, **kwargs)
        if not self._has_reported and (report := self.tiling.describe()):
            self._has_reported = True
            rank_zero_info(report)
        return output


def _call(forward: Forward, recomputer: Recomputer, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or recomputer.steer is None:
        return recomputer.run(forward, block, recomputer.how, args, kwargs)
    return recomputer.steer(forward, block, args, kwargs)
