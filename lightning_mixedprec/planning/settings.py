"""The settings that a plan is made from, read once from whatever form they were typed in."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

import torch

from lightning_mixedprec.core.dtypes import HALF_DTYPES, dtype_name, parse_dtype
from lightning_mixedprec.core.parsing import is_auto, is_unset, parse_bool, parse_fields
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.precisions import PRECISIONS, Dtypes
from lightning_mixedprec.stored import stored

Storage = torch.dtype | Literal["auto"] | None

# The rules of a plan's rows that other code asks for. Their text is printed and saved.
SHARES_MEMORY = "whole: shares memory"
BY_PRECISION = "precision"
ARRIVED_FROZEN = "arrived frozen"
FROZEN_FOR_GOOD = "frozen for good"


@stored
@dataclass(frozen=True)
class Policy:
    """The four fields of torch's `MixedPrecisionPolicy`."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = False

    @classmethod
    def parse(cls, value: Any) -> "Policy":
        if is_unset(value):
            return cls()
        names = [field.name for field in fields(cls)]
        if is_dataclass(value):
            value = {name: getattr(value, name, None) for name in names}
        elif isinstance(value, Mapping) and "class_path" in value:
            value = value.get("init_args") or {}
        elif isinstance(value, Mapping):
            value = {key: item for key, item in value.items() if key != "_target_"}
        given = parse_fields(value, "mp_policy", names)
        cast = parse_bool(given.pop("cast_forward_inputs", True), "mp_policy.cast_forward_inputs")
        dtypes = {name: parse_dtype(item, f"mp_policy.{name}") for name, item in given.items()}
        return cls(**dtypes, cast_forward_inputs=cast)


@dataclass(frozen=True)
class Part:
    """A subtree with dtypes of its own."""

    modules: Matcher
    storage: Storage
    compute: torch.dtype | None


@stored
@dataclass(frozen=True)
class MeshShape:
    shard: int = 1
    replicate: int = 1
    tensor: int = 1
    shard_single_device: bool = False
    expert: int = 1  # how many of the `shard` ranks divide the experts among them
    context: int = 1  # how many of those and their replicas divide a batch's tokens

    @property
    def sharded(self) -> bool:
        return self.shard * self.replicate * self.tensor > 1 or self.shard_single_device


@stored
@dataclass(frozen=True)
class Settings:
    storage_dtype: Storage
    policy: Policy
    autocast_dtype: torch.dtype | None
    keep_fp32: Matcher
    lora_dtype: torch.dtype | None
    blocks: Matcher | None
    parts: tuple[Part, ...]
    lower_frozen: bool

    @classmethod
    def parse(
        cls,
        *,
        storage_dtype: object = None,
        mp_policy: object = None,
        autocast_dtype: object = None,
        keep_fp32: object = None,
        lora_dtype: object = None,
        blocks: object = None,
        parts: object = None,
        lower_frozen: object = True,
    ) -> "Settings":
        return cls(
            storage_dtype=_parse_storage(storage_dtype, "storage_dtype"),
            policy=Policy.parse(mp_policy),
            autocast_dtype=_parse_optional(autocast_dtype, "autocast_dtype"),
            keep_fp32=Matcher.parse(keep_fp32, "keep_fp32"),
            lora_dtype=_parse_optional(lora_dtype, "lora_dtype"),
            blocks=None if is_unset(blocks) or is_auto(blocks) else Matcher.parse(blocks, "blocks"),
            parts=_parse_parts(parts),
            lower_frozen=parse_bool(lower_frozen, "lower_frozen", default=True),
        )

    def dtypes(self, precision: str, mesh: MeshShape) -> Dtypes:
        """The dtypes of an ordinary trainable weight, before `storage_dtype`."""
        default = PRECISIONS[precision]
        compute = self.policy.param_dtype or default.compute
        if compute != default.compute and precision != "32-true":
            raise ValueError(
                f"mp_policy computes in {dtype_name(compute)}, but precision={precision!r} computes in "
                f"{dtype_name(default.compute)}. Leave one of them out, or make them agree. (On a CPU, Lightning "
                'turns "16-mixed" into "bf16-mixed"; plugins=MixedPrecisionPlugin("16-mixed") keeps fp16.)'
            )
        if self.autocast_dtype is not None and not mesh.sharded:
            compute = self.autocast_dtype
        elif self.autocast_dtype not in (None, compute) and compute != torch.float32:
            raise ValueError(
                f"autocast_dtype={self.autocast_dtype} differs from {dtype_name(compute)}, in which the shards are "
                "gathered. It overrides the compute dtype on one device only: leave it out, or change precision."
            )
        return Dtypes(default.storage, compute, self.policy.reduce_dtype or default.reduce)

    def autocast(self, precision: str, mesh: MeshShape) -> torch.dtype | None:
        """The dtype that autocast runs in, or None where it is off."""
        dtype = self.autocast_dtype or self.dtypes(precision, mesh).compute
        return dtype if dtype in HALF_DTYPES else None


def _parse_optional(value: object, argument: str) -> torch.dtype | None:
    return None if is_unset(value) else parse_dtype(value, argument)


def _parse_storage(value: object, argument: str) -> Storage:
    return "auto" if is_auto(value) else _parse_optional(value, argument)


def _parse_parts(value: object) -> tuple[Part, ...]:
    if is_unset(value):
        return ()
    if not isinstance(value, Mapping):
        raise ValueError(f'parts={value!r} must map modules to dtypes, such as {{"vae": "float32"}}.')
    parts = []
    for key, dtypes in value.items():
        argument = f"parts[{key!r}]"
        both = dtypes if isinstance(dtypes, Mapping) else {"storage_dtype": dtypes, "compute_dtype": dtypes}
        given = parse_fields(both, argument, ("storage_dtype", "compute_dtype"))
        storage = _parse_storage(given.get("storage_dtype"), f"{argument}.storage_dtype")
        compute = _parse_optional(given.get("compute_dtype"), f"{argument}.compute_dtype")
        parts.append(Part(Matcher.parse(key, "parts"), storage, compute))
    return tuple(parts)
