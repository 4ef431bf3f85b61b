"""A hash of a tensor's bits that each rank computes on its own shard, and that does not depend on the sharding.

It is a multilinear hash: each value is multiplied by a random odd key for its index along each axis, and all are
added modulo 2^64. So the shards' hashes add up, and values that change places change the result.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_mixedprec.checkpoint.format.shards import is_owner, offsets_of
from lightning_mixedprec.core.dtensors import exact, local
from lightning_mixedprec.core.packing import packed
from lightning_mixedprec.distributed.rank_group import RankGroup

_BLOCK = 1 << 22
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprint(NamedTuple):
    sum: int  # of the bit patterns, which is all that some checkpoints have
    hash: int


def fingerprints(
    tensors: Mapping[str, Tensor], rank_group: RankGroup, dtypes: Mapping[str, torch.dtype]
) -> dict[str, Fingerprint]:
    """Of each tensor in the given dtype, or else in its own."""
    own = {}
    for name, tensor in tensors.items():
        if is_owner(tensor, rank_group.rank):
            stored = packed(exact(tensor))
            dtype = dtypes.get(name, stored.dtype) if stored.is_floating_point() else stored.dtype
            own[name] = _of_shard(local(stored).detach(), offsets_of(stored), dtype)
    ranks = rank_group.all_gather(own)
    parts = {name: [rank[name] for rank in ranks if name in rank] for name in tensors}
    return {
        name: Fingerprint(sum(part.sum for part in shards) % (1 << 63), sum(part.hash for part in shards) % (1 << 64))
        for name, shards in parts.items()
    }


def _of_shard(shard: Tensor, offsets: Sequence[int], dtype: torch.dtype) -> Fingerprint:
    shard, offsets = (shard, offsets) if shard.ndim else (shard.reshape(1), (0,))
    rows = max(1, _BLOCK // max(1, math.prod(shard.shape[1:])))
    totals = torch.zeros(2, dtype=torch.int64, device=shard.device)
    for first in range(0, len(shard), rows):
        bits = shard[first : first + rows].to(dtype).view(_INTEGERS[dtype.itemsize]).long()
        totals[0] += bits.sum()
        if dtype.itemsize == 8:
            bits = bits ^ ((bits >> 32) & 0xFFFFFFFF)  # a product keeps too little of the highest bits
        for axis, start in reversed(list(enumerate((offsets[0] + first, *offsets[1:])))):
            bits = (bits * _keys(axis, start, bits.shape[-1]).to(bits.device)).sum(-1)
        totals[1] += bits
    return Fingerprint(*totals.tolist())


def _keys(axis: int, start: int, count: int) -> Tensor:
    """SplitMix64 of each index, made odd."""
    keys = (np.arange(start, start + count, dtype=np.uint64) + np.uint64((axis + 1) << 48)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy(((keys ^ (keys >> np.uint64(31))) | np.uint64(1)).view(np.int64))
