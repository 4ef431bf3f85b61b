"""Sharding each block and then the root, in storage dtypes, from rank 0's values."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from lightning_mixedprec.compat import bitsandbytes
from lightning_mixedprec.compat.fsdp2 import allow_any_bases, fsdp_version, reshard_over, sharding_integers
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.process_groups import broadcast_tensors
from lightning_mixedprec.core.dropped_bits import DROPPED, DroppedBits
from lightning_mixedprec.core.dtensors import whole
from lightning_mixedprec.core.dtypes import widest
from lightning_mixedprec.core.names import buffer_aliases, lineage, modules_by_path, parameter_aliases
from lightning_mixedprec.core.overrides import override_forward
from lightning_mixedprec.core.packing import PACKING, is_quantized_wrapper, packed, packing_of
from lightning_mixedprec.distributed.mesh import Meshes
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp.parameter_class import as_noted_class, note_class
from lightning_mixedprec.fsdp.shard_edits import list_of
from lightning_mixedprec.fsdp.shard_tensor import ShardTensor
from lightning_mixedprec.parallelize.expert_parallel import expert_owners
from lightning_mixedprec.parallelize.options import ParallelOptions
from lightning_mixedprec.parallelize.rebind import supersede
from lightning_mixedprec.planning.plan import Plan, Row
from lightning_mixedprec.planning.settings import SHARES_MEMORY
from lightning_mixedprec.precision.master_seeds import MasterSeeds, needs_seed
from lightning_mixedprec.precision.storage import to_storage
from lightning_mixedprec.weights.lazy_tensor import is_blank
from lightning_mixedprec.weights.meta_writes import Writes


@dataclass
class Placed:
    """What placing a model's parameters leaves for the later steps of set-up."""

    seeds: MasterSeeds = field(default_factory=MasterSeeds)
    blank: set[str] = field(default_factory=set)  # came from the meta device: allocated, with no values yet
    writes: dict[str, Writes] = field(default_factory=dict)  # what was done to each of those there


def check_same_model(plan: Plan, rank_group: RankGroup) -> None:
    if rank_group.size == 1:
        return
    rows = plan.to_dict()["rows"]
    digests = rank_group.all_gather(hashlib.sha256(json.dumps(rows).encode()).digest())
    if (other := next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)) is None:
        return
    tables = [{row["name"]: row for row in rank_group.broadcast(rows, source)} for source in (0, other)]
    name = next((name for name in (*tables[0], *tables[1]) if tables[0].get(name) != tables[1].get(name)), "the order")
    raise ValueError(
        f"Ranks 0 and {other} built different models: they differ in {name} ({tables[0].get(name)} against "
        f"{tables[1].get(name)}). Build the same modules, with the same shapes, dtypes and freezes, on every rank."
    )


def blank_names(root: nn.Module, rank_group: RankGroup) -> set[str]:
    """The parameters that have no values on rank 0."""
    names = {aliases[0] for parameter, aliases in parameter_aliases(root).items() if is_blank(parameter)}
    return rank_group.broadcast(names)


def place_whole(root: nn.Module, plan: Plan, device: torch.device, placed: Placed) -> None:
    """On one device. Only parameters from the meta device change identity."""
    modules, parameters = modules_by_path(root), _by_name(root, placed)
    for row in plan.parameters:
        _keep_whole(modules, row, parameters[row.name], device, placed)


def shard(root: nn.Module, plan: Plan, options: ParallelOptions, placed: Placed) -> None:
    """One group at a time, so that the device never holds more than one whole group."""
    assert options.meshes is not None
    modules, device, own = modules_by_path(root), options.device, options.user_layout
    originals = _by_name(root, placed)
    sharder = _Sharder(modules, options.meshes, options)
    unsharded = [row for row in plan.parameters if row.group is None]
    for path, rows in [(None, unsharded), *plan.groups.items()]:
        values = {row.name: _value(originals[row.name], row, device, row.name in placed.blank) for row in rows}
        broadcast_tensors([value for name, value in values.items() if name not in placed.blank])
        for name in filter(own.splits.__contains__, values):
            values[name] = distribute_tensor(values[name], *own.splits[name], src_data_rank=None)
        if path is None:
            kept = (_keep_whole(modules, row, originals[row.name], device, placed, values[row.name]) for row in rows)
            sharder.ignored.update(kept)
            continue
        staged = {row.name: _stage(modules, row, originals[row.name], values[row.name], placed) for row in rows}
        with sharding_integers():
            sharder.shard_group(path, rows, staged)
        for row in rows:
            owner, _, leaf = row.name.rpartition(".")
            old, new = originals[row.name], getattr(modules[owner], leaf)
            new.__class__ = ShardTensor
            if row.lowered:
                vars(new)[DROPPED] = DroppedBits(row.arrived, row.storage)
                placed.seeds.lowered.add(id(new))
            if row.name not in placed.blank and needs_seed(row, row.arrived):
                placed.seeds.keep(row.name, new, values[row.name])
            note_class(old, new)
            if packing := packing_of(old):
                vars(new)[PACKING] = packing
            supersede(old, new)


def _by_name(root: nn.Module, placed: Placed) -> dict[str, Tensor]:
    parameters = {names[0]: parameter for parameter, names in parameter_aliases(root).items()}
    modules = modules_by_path(root)
    for tensor, (name, *_) in (parameter_aliases(root) | buffer_aliases(root)).items():
        if tensor.is_meta:
            placed.writes[name] = Writes(tensor, modules[name.rpartition(".")[0]])
    return parameters


def _keep_whole(
    modules: dict[str, nn.Module],
    row: Row,
    parameter: Any,
    device: torch.device,
    placed: Placed,
    value: Tensor | None = None,
) -> nn.Parameter:
    """The user's own object, in its own memory, wherever it can hold `value`. That is by default its own."""
    if value is None and is_quantized_wrapper(parameter):
        return parameter  # its module's `to` moves it
    if value is None:
        value = _value(parameter, row, device, blank=True) if is_blank(parameter) else parameter.detach()
    blank = row.name in placed.blank
    packing = packing_of(parameter)
    if packing is not None:
        value = packing.unpack(value, copy=True)
    stored = value if blank or packing else to_storage(value, row).to(device)
    if packing or is_blank(parameter) or isinstance(parameter, DTensor) or isinstance(value, DTensor):
        new = _install(modules, row, as_noted_class(stored, parameter))
        supersede(parameter, new)
        parameter = new
    else:
        parameter.grad, parameter.data = None, stored
    if not blank and needs_seed(row, value.dtype):
        placed.seeds.keep(row.name, parameter, value)
    return parameter


class _Sharder:
    """The calls of `fully_shard`."""

    def __init__(self, modules: dict[str, nn.Module], meshes: Meshes, options: ParallelOptions) -> None:
        self.ignored: set[nn.Parameter] = set()
        self._modules, self._meshes, self._options = modules, meshes, options
        self._experts = expert_owners(modules, options.user_layout)
        self._own_reshard = options.user_layout.reshard_after_forward

    def shard_group(self, path: str, rows: list[Row], parameters: dict[str, nn.Parameter]) -> None:
        options, meshes = self._options, self._meshes
        reshard = self._own_reshard.get(path, options.reshard_after_forward) if path else False
        reduce = widest(row.reduce for row in rows) if rows else torch.float32
        dims = {
            parameters[name]: Shard(dim) for name, dim in options.user_layout.shard_dims.items() if name in parameters
        }
        pinned = options.device.type == "cuda"
        arguments: dict[str, Any] = {
            "reshard_after_forward": bool(reshard),
            "mp_policy": fsdp_version.policy({parameters[row.name]: row.compute for row in rows}, reduce),
            "offload_policy": CPUOffloadPolicy(pin_memory=pinned) if options.cpu_offload else OffloadPolicy(),
            "shard_placement_fn": dims.get if dims else None,
            "ignored_params": self.ignored,
        }
        allow_any_bases(type(self._modules[path]))
        for owner in dict.fromkeys(lineage(name)[-2] for name in parameters):
            if owner in self._experts:
                allow_any_bases(type(self._modules[owner]))
                fully_shard(self._modules[owner], mesh=meshes.expert_data, **arguments)
        if path not in self._experts:
            fully_shard(self._modules[path], mesh=meshes.data, **arguments)
            if not isinstance(reshard, (bool, str)) and 1 < reshard < meshes.data.shape[-1]:
                reshard_over(self._modules[path], meshes.after_forward(reshard))


def _value(parameter: Tensor, row: Row, device: torch.device, blank: bool) -> Tensor:
    """The whole tensor, whatever layout the module gave it."""
    if packing := packing_of(parameter):
        if blank or is_blank(parameter):
            return torch.zeros(packing.nbytes, dtype=torch.uint8, device=device)
        return packed(parameter).to(device)
    if isinstance(parameter, DTensor):
        if blank or is_blank(parameter):
            return torch.empty(row.shape, dtype=row.storage if blank else row.arrived, device=device)
        return whole(parameter).clone(memory_format=torch.contiguous_format)
    if blank or is_blank(parameter):
        return torch.empty_like(
            parameter.detach(), dtype=row.storage if blank else row.arrived, device=device
        ).contiguous()
    value = parameter.detach().to(device)
    return value if row.rule == SHARES_MEMORY else value.contiguous()


def _stage(modules: dict[str, nn.Module], row: Row, old: Tensor, value: Tensor, placed: Placed) -> nn.Parameter:
    """What `fully_shard` is to find in the model."""
    stored = value if row.name in placed.blank else to_storage(value, row)
    return _install(modules, row, nn.Parameter(stored, requires_grad=old.requires_grad))


def _install(modules: dict[str, nn.Module], row: Row, parameter: nn.Parameter) -> nn.Parameter:
    for alias in row.aliases:
        owner, _, leaf = alias.rpartition(".")
        setattr(modules[owner], leaf, parameter)
    return parameter


# Gathering blocks before they are needed, in the order in which the model defines them.


def apply_prefetch(root: nn.Module, plan: Plan, depth: int) -> None:
    """With no depth FSDP2 looks one block ahead in backward, and relies on the host running ahead in forward."""
    modules = modules_by_path(root)
    paths = {modules[path]: path for path in reversed(plan.blocks)}
    blocks = [block for block in dict.fromkeys(modules[path] for path in plan.blocks) if isinstance(block, FSDPModule)]
    if not depth:
        return
    for index, block in enumerate(blocks):
        # Not into another list of blocks, whose weights the step may edit first. See Note [Edits of shards].
        own_list = list_of(paths[block], modules)
        ahead = [other for other in blocks[index + 1 : index + 1 + depth] if list_of(paths[other], modules) == own_list]
        block.set_modules_to_forward_prefetch(ahead)  # type: ignore[arg-type]
        # For one block FSDP2's own guess is better: it follows the order in which the blocks ran.
        if depth > 1:
            block.set_modules_to_backward_prefetch(blocks[max(index - depth, 0) : index][::-1])  # type: ignore[arg-type]


# Making bitsandbytes' layers fit for shards. Other quantized weights need nothing but Note [Packed weights].


def prepare_quantized_layers(root: nn.Module, device: torch.device) -> ExitStack:
    """Returns what undoes it. The codes will be rank 0's, so the scales must be too."""
    patches, scales = ExitStack(), []
    for _, layer in bitsandbytes.quantized_layers(root):
        scales += bitsandbytes.prepare_for_shards(layer, device)
        if bitsandbytes.holds_own_codes(layer):
            override_forward(layer, bitsandbytes.with_gathered_codes, layer)
        else:
            # In eval mode on such a CPU it would rearrange the working copy, and note that in the shard's scales.
            patches.enter_context(Patch(layer, "support_avx512bf16_for_cpu", False))
    broadcast_tensors(scales)
    return patches
