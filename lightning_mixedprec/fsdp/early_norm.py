"""Summing a group's squared gradients as soon as they are reduced: on a GPU beside the rest of the backward pass."""

import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor


class EarlyNorm:
    def __init__(self) -> None:
        self._measure: Callable[[list[Tensor]], Tensor] | None = None
        self._sums: dict[Any, tuple[Tensor, dict[Tensor, weakref.ref[Tensor]]]] = {}

    def begin(self, measure: Callable[[list[Tensor]], Tensor] | None) -> None:
        """Before each backward pass. Give None unless nothing can edit the gradients before `take`."""
        self.take(())
        self._measure = measure

    @torch.no_grad()
    def after_reduction(self, group: Any) -> None:
        # Offloaded gradients are still on their way to the host.
        if self._measure is None or not group.reduce_grads or group.fsdp_params[0].offload_to_cpu:
            return
        shards = (p.sharded_param for p in group.fsdp_params)
        gradients = {shard: shard.grad for shard in shards if shard.grad is not None}
        if not gradients:
            return
        stream = group.comm_ctx.all_reduce_stream
        stream.wait_stream(group.comm_ctx.reduce_scatter_stream)
        with group.device_handle.stream(stream):
            total = self._measure(list(gradients.values()))
        self._sums[group] = total, {shard: weakref.ref(gradient) for shard, gradient in gradients.items()}

    def take(self, parameters: Collection[Tensor]) -> tuple[list[Tensor], set[Tensor]]:
        """The sums that cover only gradients which `parameters` still have, and the parameters that they cover."""
        found, self._sums, self._measure = self._sums, {}, None
        wanted, sums, covered = set(parameters if found else ()), [], set[Tensor]()
        if group := next(iter(found), None):
            group.device_handle.current_stream().wait_stream(group.comm_ctx.all_reduce_stream)
        for total, gradients in found.values():
            if all(p in wanted and p.grad is not None and p.grad is seen() for p, seen in gradients.items()):
                sums.append(total)
                covered.update(gradients)
        return sums, covered
