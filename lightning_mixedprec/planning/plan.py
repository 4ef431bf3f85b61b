"""The plan: one row for each parameter and buffer, with the dtypes in which it is stored, computed and reduced."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_mixedprec.compat.bitsandbytes import describe_weight
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.core.names import lineage, some
from lightning_mixedprec.core.packing import packing_of
from lightning_mixedprec.planning.budget import Budget, budget_for
from lightning_mixedprec.planning.settings import MeshShape, Policy
from lightning_mixedprec.stored import stored


@stored
@dataclass(frozen=True)
class Quantized:
    kind: str
    format: str
    count: int  # of the parameters that it stands for
    data_bytes: int  # what is sharded
    scale_bytes: int = 0  # what every rank holds whole
    packed: bool = False  # whether it is sharded as one row of bytes. See Note [Packed weights].

    @classmethod
    def of(cls, weight: Tensor) -> "Quantized | None":
        if packing := packing_of(weight):
            return cls(packing.kind.__name__, packing.format, packing.shape.numel(), packing.nbytes, packed=True)
        if described := describe_weight(weight):
            kind, count, scales = described
            return cls(kind, kind, count, weight.numel() * weight.itemsize, sum(scale.nbytes for scale in scales))
        return None


@stored
@dataclass(frozen=True)
class Row:
    name: str
    aliases: tuple[str, ...]  # every name of the tensor, `name` first
    kind: Literal["parameter", "buffer"]
    shape: tuple[int, ...]
    trainable: bool
    arrived: torch.dtype
    storage: torch.dtype
    compute: torch.dtype
    reduce: torch.dtype
    group: str | None  # a block's path, "" for the root, None for a tensor that every rank holds whole
    rule: str
    protected: bool = False
    lowered: bool = False  # frozen for good, and stored in fewer bits than it arrived in
    split: int = 1  # over how many ranks tensor parallelism has divided it, before sharding
    quantized: Quantized | None = None
    expert_split: int = 1  # over how many of the ranks that shard its experts are divided, before the rest shard it
    shard_dim: int = 0


@stored
@dataclass(frozen=True)
class Plan:
    precision: str
    mesh: MeshShape
    compute: torch.dtype  # of an ordinary weight
    autocast: torch.dtype | None
    policy: Policy
    rows: tuple[Row, ...]
    blocks: tuple[str, ...]
    regions: tuple[tuple[str, torch.dtype], ...]  # modules that compute in a dtype of their own, parents first
    protected_modules: tuple[str, ...] = ()  # those among them that are protected, and so use no TF32
    fp8: tuple[str, ...] = ()  # linear layers whose matmuls are in FP8
    fused_loss: tuple[str, ...] = ()  # language models whose head and loss run in pieces
    preset: str = ""  # what a preset chose, in words
    optional_blocks: tuple[tuple[str, str], ...] = ()  # that are in the root group, each with the reason
    exchanges: bool = False  # gradients travel in their compute dtype. See Note [Exchanging gradients].

    @cached_property
    def _by_alias(self) -> dict[str, Row]:
        return {alias: row for row in self.rows for alias in row.aliases}

    def __getitem__(self, name: str) -> Row:
        return self._by_alias[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_alias

    @property
    def parameters(self) -> list[Row]:
        return [row for row in self.rows if row.kind == "parameter"]

    @property
    def groups(self) -> dict[str, list[Row]]:
        """The rows of each group, in sharding order: blocks, then the root."""
        groups: dict[str, list[Row]] = {path: [] for path in (*self.blocks, "")}
        for row in self.rows:
            if row.group is not None:
                groups[row.group].append(row)
        return {path: rows for path, rows in groups.items() if rows or (not path and self.mesh.sharded)}

    @property
    def forward_dtype(self) -> torch.dtype | None:
        """The dtype of autocast, fp64 where that is the default dtype of a forward pass, or None for neither."""
        return self.autocast or (torch.float64 if self.compute == torch.float64 else None)

    @property
    def scaled(self) -> bool:
        """Whether gradients pass through fp16, so that the loss must be scaled."""
        return self.autocast == torch.float16 or any(
            row.trainable and torch.float16 in (row.storage, row.compute, row.reduce) for row in self.rows
        )

    def with_trainable(self, names: Collection[str]) -> "Plan":
        """The plan after a thaw or a freeze: the same storage and groups."""
        return replace(self, rows=tuple(replace(row, trainable=row.name in names) for row in self.rows))

    def elements_per_rank(self, row: Row) -> int:
        """How many elements of the tensor the first rank holds. No rank holds more."""
        if row.group is None:
            return math.prod(row.shape)
        shape = [row.shape[0] // row.expert_split, *row.shape[1:]]
        shape[row.shard_dim] = math.ceil(shape[row.shard_dim] / self.shards_of(row))
        return math.ceil(math.prod(shape) / row.split)

    def shards_of(self, row: Row) -> int:
        """From how many ranks a rank gathers the tensor, or its own experts of it."""
        return self.mesh.shard // row.expert_split

    @property
    def weight_bytes(self) -> int:
        """Of parameters and buffers, on the rank that holds most."""
        return sum(map(self._bytes_per_rank, self.rows))

    def _bytes_per_rank(self, row: Row) -> int:
        stored = self.elements_per_rank(row) * row.storage.itemsize
        if row.quantized is None:
            return stored
        return (row.quantized.data_bytes if row.group is None else stored) + row.quantized.scale_bytes

    def budget(
        self,
        optimizer: Any = "AdamW",
        *,
        accumulate_grad_batches: int = 1,
        reshard_after_forward: bool | int | str = True,
        reduce_every: str = "microbatch",
        prefetch: int = 0,
        **optimizer_options: Any,
    ) -> Budget:
        """The bytes per rank, the traffic per step, and whether the pattern is safe under `optimizer`.

        `optimizer` is a name, an import path, a class or an instance, and `optimizer_options` are its arguments.
        """
        settings = accumulate_grad_batches, reshard_after_forward, reduce_every, prefetch
        return budget_for(self, optimizer, optimizer_options, *settings)

    def summary(self) -> str:
        stored: Counter[str] = Counter()
        for row in self.parameters:
            if row.quantized is None:
                stored[dtype_name(row.storage)] += math.prod(row.shape)
            else:
                stored[row.quantized.kind] += row.quantized.count
        trainable = sum(math.prod(row.shape) for row in self.rows if row.trainable)
        where = f"{len(self.groups)} groups over {self.mesh.shard} ranks" if self.mesh.sharded else "not sharded"
        sizes = {"tensor": self.mesh.tensor, "expert": self.mesh.expert, "context": self.mesh.context}
        where += "".join(f", {name}_parallel_size={size}" for name, size in sizes.items() if size > 1)
        return (
            f"Precision plan ({self.precision}, {where}): "
            f"{', '.join(f'{count:,} {dtype}' for dtype, count in stored.items()) or 'no'} parameters, "
            f"{trainable:,} trainable; {format_bytes(self.weight_bytes)} of weights per rank."
            + (f" {len(self.fp8)} linear layers multiply in FP8." if self.fp8 else "")
            + (" The head and its loss run in pieces." if self.fused_loss else "")
            + self._describe_optional_blocks()
            + (f"\n{self.preset}" if self.preset else "")
        )

    def _describe_optional_blocks(self) -> str:
        if not self.optional_blocks:
            return ""
        reasons = dict(self.optional_blocks)
        rows = [row for row in self.parameters if not reasons.keys().isdisjoint(lineage(row.name))]
        size = format_bytes(sum(math.prod(row.shape) * row.compute.itemsize for row in rows))
        return (
            f"\nA rank may skip {len(reasons)} blocks ({some(reasons, 2)}), which are for "
            f"{' or '.join(dict.fromkeys(reasons.values()))}. So they stay gathered through a step: {size} a rank."
        )

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain JSON values."""
        return _plain(self)


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


def _plain(value: Any) -> Any:
    if isinstance(value, (Plan, Row, MeshShape, Policy, Quantized)):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
