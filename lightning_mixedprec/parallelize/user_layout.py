"""What a module did to its own layout in `configure_model`: `parallelize_module` and `fully_shard`.

Note [Own layouts]
    A module that shards itself has chosen its groups before any freeze rule or dtype could act. So its `fully_shard`
    calls are read and undone, and become settings of an ordinary set-up, which gathers and shards again one group at
    a time. Tensor and expert parallelism stay as the module made them.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.core.names import canonical, lineage, modules_by_path, parameter_names, some
from lightning_mixedprec.core.overrides import override_forward
from lightning_mixedprec.distributed.mesh import Meshes, spans
from lightning_mixedprec.parallelize.user_sharding import UserCall, stand_for_root, undo_sharding
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.settings import Part, Settings

Split = tuple[DeviceMesh, tuple[Placement, ...]]

# A later run finds our layout on the model, no longer the module's own.
_READ: "WeakKeyDictionary[nn.Module, UserLayout]" = WeakKeyDictionary()


@dataclass(frozen=True)
class UserGroup:
    path: str
    names: tuple[str, ...]
    elements: int
    call: UserCall  # without its modules and tensors
    kind: type


@dataclass(frozen=True, eq=False)
class UserLayout:
    """Empty for a module that leaves all to the strategy."""

    groups: tuple[UserGroup, ...] = ()
    splits: dict[str, Split] = field(default_factory=dict)  # each weight's tensor- or expert-parallel layout
    shard_dims: dict[str, int] = field(default_factory=dict)  # where a weight is not sharded by rows
    local_experts: frozenset[str] = frozenset()  # split by us: their modules want plain tensors

    @property
    def offload(self) -> bool:
        return any(group.call.offload for group in self.groups)

    @property
    def prefetch(self) -> int:
        return max((group.call.prefetch for group in self.groups), default=0)

    @property
    def reshard_after_forward(self) -> dict[str, bool | int]:
        return {g.path: g.call.reshard_after_forward for g in self.groups if g.call.reshard_after_forward is not None}

    def settings(self, given: Settings, precision: str) -> Settings:
        """`given`, with what it leaves open taken from the module's own calls."""
        groups = [group for group in self.groups if group.names]
        if not groups:
            return given
        if given.blocks is None:
            given = replace(given, blocks=Matcher("fully_shard", _any_of(self._blocks())))
        reduces = {group.call.policy.reduce_dtype for group in groups} - {None}
        if reduces and given.policy.reduce_dtype is None:
            widest = max(reduces, key=lambda dtype: dtype.itemsize)  # type: ignore[union-attr]
            given = replace(given, policy=replace(given.policy, reduce_dtype=widest))
        if precision != "32-true" or given.policy.param_dtype is not None:
            return given
        computes = {group.path: group.call.policy.param_dtype or torch.float32 for group in groups}
        elements: Counter[torch.dtype] = Counter()
        for group in groups:
            elements[computes[group.path]] += group.elements
        usual = elements.most_common(1)[0][0]
        # An outer group with no policy holds what its blocks left over, and follows them.
        outer = {up for path in computes for up in lineage(path)[:-1]}
        unset = {group.path for group in groups if group.call.policy.param_dtype is None}
        odd = {path: dtype for path, dtype in computes.items() if dtype != usual and path not in outer & unset}
        inside = {path: dtype for path, dtype in computes.items() if not odd.keys().isdisjoint(lineage(path))}
        parts = [
            Part(Matcher("fully_shard", _any_of({path for path in inside if inside[path] == dtype})), None, dtype)
            for dtype in dict.fromkeys(inside.values())
        ]
        return replace(given, policy=replace(given.policy, param_dtype=usual), parts=(*parts, *given.parts))

    def _blocks(self) -> set[str]:
        """The groups, but for those that are outermost and hold others or everything: they are the root."""
        paths = {group.path for group in self.groups}
        outer = {up for path in paths for up in lineage(path)[:-1]}
        outermost = {path for path in paths if paths.isdisjoint(lineage(path)[:-1])}
        return paths - (outermost & outer) if len(paths) > 1 else set()

    def completed(self, plan: Plan) -> Plan:
        """`plan`, told of the tensor-parallel weights."""
        self._check(plan)
        counts = {
            name: mesh.shape[-1]
            for name, (mesh, placements) in self.splits.items()
            if spans(mesh, "tensor") and not placements[-1].is_replicate()
        }
        if plan.mesh.tensor > 1 and not counts:
            raise ValueError(
                f"The mesh has {plan.mesh.tensor} tensor-parallel ranks, but no weight is split over them, so each "
                "would get rank 0's values. Call parallelize_module in configure_model, or drop that dimension."
            )
        rows = (replace(row, split=counts[row.name]) if row.name in counts else row for row in plan.rows)
        return replace(plan, rows=tuple(rows))

    def _check(self, plan: Plan) -> None:
        """Refuse a plan that goes against the module's own calls."""
        for group in self.groups:
            policy = group.call.policy
            for row in (plan[name] for name in group.names if name in plan):
                # A rule that widens a weight does not take anything from the module.
                narrower = policy.param_dtype and row.compute != policy.param_dtype and row.compute.itemsize < 4
                widened = policy.param_dtype and row.compute == plan.compute != policy.param_dtype
                if row.compute.is_floating_point and (narrower or widened):
                    assert policy.param_dtype is not None
                    raise ValueError(
                        f"configure_model shards {group.path or 'the module'} to compute in "
                        f"{dtype_name(policy.param_dtype)}, but under precision={plan.precision!r} the plan computes "
                        f"{row.name} in {dtype_name(row.compute)}. Leave out the Trainer's precision or that "
                        "mp_policy, or name the module in FSDP2Strategy(keep_fp32=...) or parts=."
                    )
                if policy.reduce_dtype and row.reduce.itemsize < policy.reduce_dtype.itemsize:
                    raise ValueError(
                        f"configure_model reduces {row.name} in {dtype_name(policy.reduce_dtype)}, but the strategy's "
                        f"mp_policy says {dtype_name(row.reduce)}. Leave one of them out."
                    )

    def finish(self, root: nn.Module) -> None:
        """Restore what the module's own calls gave it beyond the groups. The model must be sharded."""
        modules = modules_by_path(root)
        groups = [group for group in self.groups if group.path in modules]
        for group in groups:
            if group.call.policy.output_dtype is not None:
                override_forward(modules[group.path], _with_outputs_in, group.call.policy.output_dtype)
        stand_for_root(root, [(modules[g.path], g.kind) for g in groups if issubclass(g.kind, type(modules[g.path]))])


NO_LAYOUT = UserLayout()


def read_layout(root: nn.Module, meshes: Meshes | None, is_ours: bool) -> UserLayout:
    """`is_ours` says that an earlier run laid the model out. See Note [Own layouts]."""
    if is_ours:
        return _READ.get(root, NO_LAYOUT)
    calls, classes = undo_sharding(root)
    names = parameter_names(root)
    if not calls and not any(isinstance(parameter, DTensor) for parameter in names):
        return _READ.get(root, NO_LAYOUT)
    if meshes is None:
        raise ValueError("This model holds sharded weights. On one device use FSDP2Strategy(shard_single_device=True).")
    paths = {module: canonical(path) for path, module in root.named_modules()}
    groups = []
    for call in calls:
        _check_call(call, calls, meshes)
        for module in call.modules:
            held = [p for p in module.parameters() if p in call.mesh_dims]
            bare, elements = replace(call, modules=(), mesh_dims={}, shard_dims={}), sum(p.numel() for p in held)
            groups.append(UserGroup(paths[module], tuple(names[p] for p in held), elements, bare, classes[module]))
    added = {parameter: count for call in calls for parameter, count in call.mesh_dims.items()}
    splits = {
        name: _split_of(parameter, name, added.get(parameter, 0), meshes)
        for parameter, name in names.items()
        if isinstance(parameter, DTensor) and parameter.device_mesh.ndim > added.get(parameter, 0)
    }
    shard_dims = {names[p]: dim for call in calls for p, dim in call.shard_dims.items() if dim}
    return remember(root, UserLayout(tuple(groups), splits, shard_dims))


def has_user_layout(root: nn.Module) -> bool:
    return root in _READ


def remember(root: nn.Module, layout: UserLayout) -> UserLayout:
    _READ[root] = layout
    return layout


def _check_call(call: UserCall, calls: list[UserCall], meshes: Meshes) -> None:
    if call.divide_factor not in (None, meshes.data.size()):
        raise ValueError(
            f"configure_model sets a gradient divide factor of {call.divide_factor:g}, but FSDP2Strategy averages over "
            f"the {meshes.data.size()} ranks that see different batches. Remove the call and scale the loss instead."
        )
    if call.mesh_dims and not call.offload and any(other.offload for other in calls):
        raise ValueError(
            "configure_model offloads some groups to the CPU and not others, but FSDP2Strategy keeps all shards in one "
            "place. Pass the same offload_policy to every fully_shard call."
        )


def _split_of(parameter: DTensor, name: str, skipped: int, meshes: Meshes) -> Split:
    dims = (parameter.device_mesh.mesh_dim_names or ())[skipped:]
    if dims and set(dims) <= set(meshes.whole.mesh_dim_names or ()):
        mesh = meshes.whole[dims]
        if (
            not (spans(mesh, "shard") or spans(mesh, "replicate"))
            and mesh.shape == parameter.device_mesh.shape[skipped:]
        ):
            return mesh, tuple(parameter.placements[skipped:])
    raise ValueError(
        f"{name} is distributed over {parameter.device_mesh}, which is not the tensor- or expert-parallel dimension of "
        f"the strategy's mesh ({some(meshes.whole.mesh_dim_names or ['unnamed'])}), so its ranks would see different "
        'batches. Set FSDP2Strategy(tensor_parallel_size=...) and use self.device_mesh["tensor_parallel"].'
    )


@dataclass(frozen=True)
class _Among:
    """A module predicate that compares by value, so that a second run finds its settings unchanged."""

    paths: frozenset[str]

    def __call__(self, path: str, module: nn.Module) -> bool:
        return path in self.paths


def _any_of(paths: set[str]) -> tuple[_Among, ...]:
    return (_Among(frozenset(paths)),) if paths else ()


def _with_outputs_in(forward: Callable[..., Any], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and tensor.ndim else tensor  # never a loss

    return map_tensors(cast, forward(*args, **kwargs))
