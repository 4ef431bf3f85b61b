"""torchao's 8-bit state on shards.

Note [Blocks of 8-bit state]
    torchao gives one scale to each block of a flattened tensor. Left alone it cuts each shard into blocks, so both the
    result and the saved state depend on the number of ranks. Here the blocks are those of the whole weight. A rank
    steps every block that its shard touches, and keeps its own elements. Where a shard ends inside a block, the ranks
    exchange that block's elements, and all of them hold the same state for it.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from lightning_mixedprec.compat.dtensor import own_slices
from lightning_mixedprec.core.dtensors import laid_out_as, like, local
from lightning_mixedprec.optim.layouts import Layout, gathered, over_shards
from lightning_mixedprec.planning.optimizer_kinds import is_quantized_by_torchao

_FIELDS = {"codes", "scale", "qmap", "signed"}


def is_cut_by_rows(parameter: DTensor) -> bool:
    """Whether each shard is one stretch of the flattened weight."""
    cuts = [placement for placement in parameter.placements if not placement.is_replicate()]
    return len(cuts) == 1 and type(cuts[0]) is Shard and cuts[0].dim == 0


class Blocks(Layout):
    """See Note [Blocks of 8-bit state]. State that torchao would not quantize has blocks of one element."""

    parameter: DTensor

    def __init__(self, parameter: DTensor, block_size: int) -> None:
        super().__init__(parameter)
        self._block = block = block_size if is_quantized_by_torchao(parameter.numel(), block_size) else 1
        rows, row = len(parameter), math.prod(parameter.shape[1:])
        start, elements = own_slices(parameter)[0].start * row, local(parameter).numel()
        self._blocks = range(start // block, math.ceil((start + elements) / block)) if elements else range(0)
        self._own = slice(start % block, start % block + elements)
        # An empty shard steps one block of zeros, since torchao's state cannot be empty.
        self._size = max(len(self._blocks), 1) * block
        ranks = parameter.device_mesh.size(parameter.placements.index(Shard(0)))
        edges = range(0, rows * row, max(math.ceil(rows / ranks) * row, 1))
        self._shared = sorted({edge // block for edge in edges if edge % block})

    def take(self, value: Tensor) -> Tensor:
        own = local(value).reshape(-1)
        if not self._shared and len(own):
            return own
        blocks = own.new_zeros(self._size)
        blocks[self._own] = own
        if self._shared:
            by_block = blocks.view(-1, self._block)
            places = {at: self._blocks.index(block) for at, block in enumerate(self._shared) if block in self._blocks}
            exchanged = own.new_zeros((len(self._shared), self._block), dtype=torch.float64)
            for at, place in places.items():
                exchanged[at] = by_block[place]
            # Each element is zero on all ranks but one, so the sum is exact.
            exchanged = over_shards(self.parameter, exchanged)
            for at, place in places.items():
                by_block[place] = exchanged[at]
        return blocks

    def part(self, taken: Tensor) -> Tensor:
        return taken[self._own].view(local(self.parameter).shape)

    def first_state(self, group: Mapping[str, Any], stand_in: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = {"step": torch.tensor(0.0)}
        for name in ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])):
            if self._block == 1:
                state[name] = torch.zeros_like(stand_in)
            else:
                signed = name == "exp_avg"
                state[name] = _state_class().zeros(stand_in.shape, signed, self._block, stand_in.device, stand_in.dtype)
        return state

    def saved(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, DTensor) or not value.ndim:
            return value
        if not isinstance(value, _state_class()):
            return like(self.parameter, self.part(value))
        scale = value.scale.new_zeros(self.parameter.numel() // self._block)
        scale[self._blocks.start : self._blocks.stop] = value.scale[: len(self._blocks)]
        return {
            "codes": like(self.parameter, self.part(value.codes)),
            "scale": over_shards(self.parameter, scale, "max"),
            "qmap": value.qmap,
            "signed": value.signed,
        }

    def loaded(self, value: Any) -> Any:
        if isinstance(value, _state_class()):
            value = {name: getattr(value, name) for name in _FIELDS}
        if isinstance(value, Tensor) and value.ndim:
            return self._take_saved(value)
        if not _is_packed(value):
            return value
        codes = self._take_saved(value["codes"])
        if (block := self.parameter.numel() // len(value["scale"])) != self._block:
            raise ValueError(f"The 8-bit state was saved with block_size={block}. Give the optimizer the same.")
        scale = codes.new_zeros(self._size // block, dtype=torch.float32)
        scale[: len(self._blocks)] = value["scale"][self._blocks.start : self._blocks.stop]
        return _state_class()(codes, scale, value["qmap"].to(codes.device, copy=True), value["signed"])

    def _take_saved(self, value: Tensor) -> Tensor:
        if value.shape != self.parameter.shape:
            raise ValueError(
                f"State of shape {tuple(value.shape)} does not fit a parameter of shape {tuple(self.parameter.shape)}. "
                "Give the optimizer the same parameters, in the same order, as in the saved run."
            )
        return self.take(laid_out_as(self.parameter, value))


def unpacked(value: Any) -> Any:
    """A field that `Blocks` saved, as torchao keeps it for a whole weight."""
    if not _is_packed(value):
        return value
    return _state_class()(*(gathered(value[name]) for name in ("codes", "scale", "qmap")), value["signed"])


def _is_packed(value: Any) -> bool:
    return type(value) is dict and value.keys() == _FIELDS


def _state_class() -> Any:
    from torchao.optim.subclass_8bit import OptimState8bit

    return OptimState8bit
