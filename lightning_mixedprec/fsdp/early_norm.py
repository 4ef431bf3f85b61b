"""Summing a group's squared gradients as soon as they are reduced: on a GPU beside the rest of the backward pass."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class EarlyNorm:
    def __init__(self) -> None:
        self._measure: Callable[[list[Tensor]], Tensor] | None = None
        self._sums: dict[Any, tuple[Tensor, list[weakref.ref[Tensor]]]] = {}

    def begin(self, measure: Callable[[list[Tensor]], Tensor] | None) -> None:
        """Before each backward pass. Give None unless nothing can edit the gradients before `take`."""
        self.take(())
        self._measure = measure

    @torch.no_grad()
    def after_reduction(self, group: Any) -> None:
        # Offloaded gradients are still on their way to the host.
        if self._measure is None or not group.reduce_grads or group.fsdp_params[0].offload_to_cpu:
            return
        gradients = [p.sharded_param.grad for p in group.fsdp_params if p.sharded_param.grad is not None]
        if not gradients:
            return
        stream = group.comm_ctx.all_reduce_stream
        stream.wait_stream(group.comm_ctx.reduce_scatter_stream)
        with group.device_handle.stream(stream):
            total = self._measure(gradients)
        self._sums[group] = total, [weakref.ref(gradient) for gradient in gradients]

    def take(self, parameters: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        """The sums that cover only gradients which `parameters` still have, and the parameters that are left."""
        found, self._sums, self._measure = self._sums, {}, None
        if not found:
            return [], parameters
        group = next(iter(found))
        group.device_handle.current_stream().wait_stream(group.comm_ctx.all_reduce_stream)
        sums, left = [], {id(p.grad): p for p in parameters if p.grad is not None}
        for total, references in found.values():
            keys = {id(reference()) for reference in references}
            if keys <= left.keys():
                sums.append(total)
                for key in keys:
                    del left[key]
        return sums, list(left.values())
