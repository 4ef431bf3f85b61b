"""The precision rules: the one place that decides a tensor's dtypes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.core.names import (
    buffer_aliases,
    lineage,
    modules_by_path,
    parameter_aliases,
)
from lightning_mixedprec.core.parsing import parse_bool, parse_count
from lightning_mixedprec.planning import module_kinds as kinds
from lightning_mixedprec.planning.blocks import find_blocks, group_of_each
from lightning_mixedprec.planning.fp8 import with_fp8
from lightning_mixedprec.planning.freeze import FreezeConfig, decide, is_quantized
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.optional_blocks import optional_blocks
from lightning_mixedprec.planning.plan import Plan, Quantized, Row
from lightning_mixedprec.planning.precisions import parse_precision
from lightning_mixedprec.planning.settings import (
    ARRIVED_FROZEN,
    BY_PRECISION,
    FROZEN_FOR_GOOD,
    SHARES_MEMORY,
    MeshShape,
    Part,
    Settings,
)
from lightning_mixedprec.planning.shared_memory import overlapping

T = TypeVar("T")
_LARGEST_WHOLE = 2**16
_LARGEST_TABLE = 2**20


def make_plan(
    model: nn.Module,
    precision: str | int = "32-true",
    *,
    ranks: int = 1,
    replicate_size: int = 1,
    freeze: FreezeConfig | Mapping[str, Any] | None = None,
    fp8_exclude: object = None,
    exchanges: bool = False,
    **settings: Any,
) -> Plan:
    """The plan that `FSDP2Strategy(**settings)` would apply to `model` on `ranks` ranks.

    The model is not changed and may be on the meta device. No process group is needed.

    Args:
        model: Any module. Names in the plan start at it.
        precision: One of Lightning's precision strings.
        ranks: How many processes the run will have in all.
        replicate_size: How many copies of the sharded model they hold.
        freeze: A `FreezeConfig`, or a mapping of its fields.
        fp8_exclude: Modules to keep out of FP8.
        exchanges: Whether gradients travel in their compute dtype, as on CPUs and under `preset="speed"` in one node.
        settings: The strategy's arguments that decide dtypes and blocks, such as `keep_fp32`.
    """
    ranks, replicas = parse_count(ranks, "ranks"), parse_count(replicate_size, "replicate_size")
    if ranks % replicas:
        raise ValueError(f"replicate_size={replicas} does not divide the {ranks} ranks.")
    decisions = decide(model, [FreezeConfig.parse(freeze)])
    mesh = MeshShape(ranks // replicas, replicas)
    plan = plan_for(model, parse_precision(precision), Settings.parse(**settings), mesh, decisions)
    plan = replace(plan, exchanges=parse_bool(exchanges, "exchanges") and mesh.shard > 1)
    exclude = Matcher.parse(fp8_exclude, "fp8_exclude")
    if plan.precision == "transformer-engine":
        return with_fp8(plan, model, exclude)
    if exclude.entries:
        raise ValueError('fp8_exclude needs precision="transformer-engine". Leave it out.')
    return plan


def plan_for(
    root: nn.Module,
    precision: str,
    settings: Settings,
    mesh: MeshShape,
    decisions: Mapping[str, bool],
    device: torch.device | None = None,
    resident: bool = False,
) -> Plan:
    """`decisions` is what the freeze rules decided, and `device` is where the model will run, if that is known."""
    rules = _Rules(root, precision, settings, mesh, decisions)
    blocks = find_blocks(rules.modules, settings.blocks)
    chooses = settings.blocks is None and not resident and mesh.shard * mesh.replicate > 1
    optional = optional_blocks(blocks, rules.modules) if chooses else {}
    grouped = [path for path in blocks if path not in optional]
    groups = group_of_each(rules.parameters.values(), grouped, rules.modules) if mesh.sharded else {}
    rows = [rules.parameter_row(tensor, names, groups.get(names[0])) for tensor, names in rules.parameters.items()]
    below: defaultdict[str, list[Row]] = defaultdict(list)
    for row in rows:
        for path in {path for alias in row.aliases for path in lineage(alias)[:-1]}:
            below[path].append(row)
    rows += [rules.buffer_row(tensor, names, below) for tensor, names in rules.buffers.items()]
    if mesh.sharded:
        rows = _keeping_shared_memory(rows, rules.modules, device)
    compute, autocast = rules.default.compute, settings.autocast(precision, mesh)
    protected = tuple(path for path in rules.modules if _nearest(rules.protected, [path]))
    plan = Plan(precision, mesh, compute, autocast, settings.policy, tuple(rows), blocks, rules.regions(), protected)
    return replace(plan, optional_blocks=tuple(optional.items()))


def _as_quantized(row: Row, quantized: Quantized | None) -> Row:
    """A row describes the tensor that is stored. See Note [Packed weights]."""
    if quantized is None:
        return row
    row = replace(row, quantized=quantized, rule=f"quantized: {quantized.kind}")
    if not quantized.packed or row.group is None:
        return row
    return replace(row, shape=(quantized.data_bytes,), arrived=torch.uint8, storage=torch.uint8, compute=torch.uint8)


def _keeping_shared_memory(rows: list[Row], modules: Mapping[str, nn.Module], device: torch.device | None) -> list[Row]:
    """A weight that trains in another tensor's memory stays whole. As in `module.to`, a move or a cast parts them."""
    by_name = {alias: row for row in rows for alias in row.aliases}
    shared: set[str] = set()
    for pair in overlapping(modules):
        planned = [by_name[name] for name in pair.values() if name in by_name]
        moves = device is not None and any(tensor.device.type != device.type for tensor in pair)
        may_change = len(planned) == 1 or any(row.trainable for row in planned)  # a kept view may be written to
        if may_change and not moves and all(row.storage == row.arrived for row in planned):
            shared.update(row.name for row in planned if row.group is not None)
    return [
        replace(row, group=None, compute=row.storage, rule=SHARES_MEMORY) if row.name in shared else row for row in rows
    ]


def _nearest(table: Mapping[str, T], names: Iterable[str]) -> T | None:
    """The entry for the name itself or for the nearest module above it."""
    return next((table[path] for name in names for path in reversed(lineage(name)) if path in table), None)


def _parts_by_path(parts: Iterable[Part], modules: Mapping[str, nn.Module]) -> dict[str, Part]:
    """A part inside another takes from it the dtype that it does not give."""
    named = {path: part for part in parts for path in part.modules.select(modules)}
    found: dict[str, Part] = {}
    for path in sorted(named):
        part = named[path]
        outer = _nearest(found, [path]) or part
        found[path] = Part(part.modules, part.storage or outer.storage, part.compute or outer.compute)
    return found


class _Rules:
    def __init__(
        self, root: nn.Module, precision: str, settings: Settings, mesh: MeshShape, decisions: Mapping[str, bool]
    ) -> None:
        self.settings, self.mesh, self.decisions = settings, mesh, decisions
        self.default = settings.dtypes(precision, mesh)
        self.wide = torch.promote_types(self.default.compute, torch.float32)
        self.modules = modules_by_path(root)
        self.parameters, self.buffers = parameter_aliases(root), buffer_aliases(root)
        self.peft = dict.fromkeys(kinds.peft_models(self.modules), True)
        self.parts = _parts_by_path(settings.parts, self.modules)
        names = [name for table in (self.parameters, self.buffers) for names in table.values() for name in names]
        compute = settings.autocast(precision, mesh) or self.default.compute
        in_fp16 = {path for path, part in self.parts.items() if part.compute == torch.float16}
        declared = kinds.declared_fp32(self.modules, names, compute)
        if in_fp16:
            under_fp16 = kinds.declared_fp32(self.modules, names, torch.float16)
            declared |= {name for name in under_fp16 if not in_fp16.isdisjoint(lineage(name))}
        self.protected = {
            **dict.fromkeys(declared, "declared by the model"),
            **dict.fromkeys(kinds.routers(self.modules), "router"),
            **dict.fromkeys(settings.keep_fp32.select(self.modules, tuple(names)), "keep_fp32"),
        }

    def regions(self) -> tuple[tuple[str, torch.dtype], ...]:
        regions = []
        for path in self.modules:
            part = _nearest(self.parts, [path])
            if _nearest(self.protected, [path]):
                regions.append((path, self.wide))
            elif part and part.compute:
                regions.append((path, part.compute))
        return tuple(regions)

    def parameter_row(self, tensor: Tensor, names: tuple[str, ...], group: str | None) -> Row:
        if isinstance(tensor, nn.UninitializedParameter):
            raise ValueError(
                f"{names[0]} belongs to a lazy module and has no shape yet. Run one batch through the model first."
            )
        trainable = self.decisions.get(names[0], tensor.requires_grad)
        part = _nearest(self.parts, names)
        compute = (part and part.compute) or self.default.compute
        protected = lowered = False
        if not trainable and any(kinds.is_metric(self.modules[path]) for path in lineage(names[0])[:-1]):
            # A metric's own network, such as FID's, runs on whichever rank and in whichever hook updates it.
            storage, compute, rule, group = tensor.dtype, tensor.dtype, kinds.METRIC_RULE, None
        elif is_quantized(tensor) or tensor.is_complex() or tensor.dtype == torch.float64 != self.wide:
            storage, compute, rule = tensor.dtype, tensor.dtype, "kept as it arrived"
        elif reason := _nearest(self.protected, names):
            storage, compute, rule, protected = self.wide, self.wide, f"protected: {reason}", True
        elif kinds.is_reparametrized(names[0], self.modules):
            storage, compute, rule = self.wide, self.wide, "reparametrized"
        else:
            storage, rule = self._storage(tensor.dtype, names, trainable, compute)
            lowered = rule == FROZEN_FOR_GOOD and storage != tensor.dtype
            if storage == torch.float32 != compute and not part and self._is_elementwise(tensor, names[0], rule):
                compute, rule = storage, f"{rule}; bare"
        if self._stays_whole(tensor, names[0]):
            storage, lowered = tensor.dtype if lowered else storage, False
            group, compute = None, storage
        reduce = torch.float64 if storage == torch.float64 else self.default.reduce
        row = Row(
            names[0], names, "parameter", tuple(tensor.shape), trainable, tensor.dtype,
            storage, compute, reduce, group, rule, protected, lowered,
        )  # fmt: skip
        return row if trainable else _as_quantized(row, Quantized.of(tensor))

    def _is_elementwise(self, tensor: Tensor, name: str, rule: str) -> bool:
        """A bare vector or constant table, such as a noise schedule, meets no matmul: autocast would not round it."""
        small = tensor.ndim == 1 or (rule == ARRIVED_FROZEN and tensor.numel() <= _LARGEST_TABLE)
        return small and rule != FROZEN_FOR_GOOD and kinds.is_bare(name, self.modules[name.rpartition(".")[0]])

    def _stays_whole(self, tensor: Tensor, name: str) -> bool:
        """The gradients of these ride in the step's one all-reduce."""
        if tensor.ndim == 0 or tensor.is_complex() or tensor.numel() == 0:
            return True
        # After `manual_backward` only a module call gathers weights again, and nothing calls a bare parameter.
        owner = name.rpartition(".")[0]
        bare = not owner or isinstance(self.modules[owner], (nn.ParameterList, nn.ParameterDict))
        manual = not getattr(self.modules[""], "automatic_optimization", True)
        return manual and bare and "." not in owner and tensor.numel() <= _LARGEST_WHOLE

    def _storage(
        self, arrived: torch.dtype, names: tuple[str, ...], trainable: bool, compute: torch.dtype
    ) -> tuple[torch.dtype, str]:
        part = _nearest(self.parts, names)
        adapter = kinds.is_adapter(names[0], self.modules)
        if adapter and trainable:
            return self.settings.lora_dtype or self.wide, "lora_dtype"
        if part and part.storage:
            return (arrived if part.storage == "auto" else part.storage), "parts"
        if not trainable and self.wide == torch.float64:
            return self.wide, BY_PRECISION
        # Frozen adapters and saved modules are not the base: they may be a moving average, or train later.
        of_base = not adapter and "modules_to_save" not in names[0].split(".")
        if not trainable and (names[0] in self.decisions or (of_base and _nearest(self.peft, names))):
            lower = self.mesh.sharded and self.settings.lower_frozen and compute.itemsize <= arrived.itemsize
            return (compute if lower else arrived), FROZEN_FOR_GOOD
        if given := self.settings.storage_dtype:
            return (arrived if given == "auto" else given), "storage_dtype"
        return (self.default.storage, BY_PRECISION) if trainable else (arrived, ARRIVED_FROZEN)

    def buffer_row(self, tensor: Tensor, names: tuple[str, ...], below: Mapping[str, list[Row]]) -> Row:
        """A buffer follows the parameters of the nearest module that has any."""
        storage, rule, protected = tensor.dtype, "kept as it arrived", False
        if tensor.is_floating_point() and not is_quantized(tensor):
            owner = self.modules[names[0].rpartition(".")[0]]
            beside = _nearest(below, names) or []
            reason = _nearest(self.protected, names)
            if reason or kinds.is_exact_buffer(names[0], owner):
                storage, protected = torch.promote_types(tensor.dtype, self.wide), True
                rule = f"protected: {reason or 'statistics or table'}"
            elif self.wide == torch.float64 or (
                tensor.dtype in HALF_DTYPES and any(row.storage.itemsize > row.arrived.itemsize for row in beside)
            ):
                storage, rule = self.wide, "fp32 with its module"
        return Row(
            names[0], names, "buffer", tuple(tensor.shape), False, tensor.dtype,
            storage, storage, storage, None, rule, protected,
        )  # fmt: skip
