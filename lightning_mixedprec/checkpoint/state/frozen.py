"""Leaving untouched frozen weights out of a checkpoint, and checking on a resume that they are still the same."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.format.shards import is_owner
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.core.names import parameter_aliases, some
from lightning_mixedprec.core.packing import packed
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.planning.plan import Plan

_BLOCK = 1 << 22
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprints(
    tensors: Mapping[str, Tensor], rank_group: RankGroup, dtypes: Mapping[str, torch.dtype]
) -> dict[str, int]:
    """The sum of each tensor's bit patterns in the given dtype, which does not depend on how it is sharded."""

    def total(name: str, tensor: Tensor) -> int:
        tensor = packed(tensor)
        dtype = dtypes.get(name, tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        blocks = local(tensor).detach().flatten().split(_BLOCK)
        return sum(int(block.to(dtype).view(_INTEGERS[dtype.itemsize]).sum(dtype=torch.int64)) for block in blocks)

    parts = rank_group.all_gather({name: total(name, t) for name, t in tensors.items() if is_owner(t, rank_group.rank)})
    return {name: sum(part.get(name, 0) for part in parts) % (1 << 63) for name in tensors}


def baseline(module: nn.Module, rank_group: RankGroup) -> dict[str, int]:
    """Fingerprints of the weights as the user's code built them."""
    return fingerprints({names[0]: parameter for parameter, names in parameter_aliases(module).items()}, rank_group, {})


def omissions(
    module: nn.Module, built: Mapping[str, int], plan: Plan | None, rank_group: RankGroup
) -> dict[str, dict[str, Any]]:
    """The frozen parameters that a new run will build again. One that was trained, averaged or loaded is not."""
    aliases = parameter_aliases(module)
    frozen = {names[0]: parameter for parameter, names in aliases.items() if not parameter.requires_grad}
    frozen = {
        name: frozen[name] for name, now in fingerprints(frozen, rank_group, {}).items() if built.get(name) == now
    }
    # At another world size a frozen weight may be stored in the compute dtype, so that is the one to compare in.
    compute = {row.name: row.compute for row in (plan.rows if plan is not None else ())}
    dtypes = {name: (p.is_floating_point() and compute.get(name)) or p.dtype for name, p in frozen.items()}
    return {
        name: {"names": list(aliases[frozen[name]]), "dtype": str(dtypes[name]).removeprefix("torch."), "sum": total}
        for name, total in fingerprints(frozen, rank_group, dtypes).items()
    }


def without(state: dict[str, Any], omitted: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    kept = copy.copy(state)
    for entry in omitted.values():
        for name in entry["names"]:
            kept.pop(name, None)
    return kept


def check_omitted(live: Mapping[str, Tensor], omitted: Mapping[str, Mapping[str, Any]], rank_group: RankGroup) -> None:
    present = {name: live[name] for name in omitted if name in live}
    found = fingerprints(present, rank_group, {name: getattr(torch, omitted[name]["dtype"]) for name in present})
    if different := [name for name in present if found[name] != omitted[name]["sum"]]:
        raise CheckpointError(
            f"The checkpoint leaves out its frozen weights, and {len(different)} of this model's differ from those that"
            f" it was trained with ({some(different)}). Build the model from the same base weights, with the same"
            " precision, as in the saved run."
        )
