"""Summing a group's squared gradients as soon as they are reduced: on a GPU beside the rest of the backward pass."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lightning_mixedprec.compat.modules import without_torch_function


class EarlyNorm:
    def __init__(self) -> None:
        self._measure: Callable[[list[Tensor]], Tensor] | None = None
        self._sums: dict[Any, tuple[Tensor, list[weakref.ref[Tensor]]]] = {}

    def begin(self, measure: Callable[[list[Tensor]], Tensor] | None) -> None:
        """Before each backward pass. Give None unless nothing can edit the gradients before `take`."""
        self.take(())
        self._measure = measure

    def after_reduction(self, group: Any) -> None:
        # Offloaded gradients are still on their way to the host.
        if self._measure is None or not group.reduce_grads or group.fsdp_params[0].offload_to_cpu:
            return
        with without_torch_function():
            gradients = [gradient for p in group.fsdp_params if (gradient := p.sharded_param.grad) is not None]
        if not gradients:
            return
        stream = group.comm_ctx.all_reduce_stream
        stream.wait_stream(group.comm_ctx.reduce_scatter_stream)
        with group.device_handle.stream(stream):
            total = self._measure(gradients)
        self._sums[group] = total, list(map(weakref.ref, gradients))

    def take(self, gradients: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        """The sums that cover nothing but some of `gradients`, and the gradients that are left."""
        found, self._sums, self._measure = self._sums, {}, None
        if not found:
            return [], gradients
        group = next(iter(found))
        group.device_handle.current_stream().wait_stream(group.comm_ctx.all_reduce_stream)
        sums, left = [], set(map(id, gradients))
        for total, references in found.values():
            keys = {id(reference()) for reference in references}
            if keys <= left:
                sums.append(total)
                left -= keys
        return sums, [gradient for gradient in gradients if id(gradient) in left] if left else []
