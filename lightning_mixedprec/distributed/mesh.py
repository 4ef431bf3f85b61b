"""The device mesh and the process groups that go with it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lightning_mixedprec.compat.dtensor import merged_mesh
from lightning_mixedprec.compat.process_groups import backend_for, new_host_group, new_host_subgroup
from lightning_mixedprec.core.parsing import is_unset, parse_count
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.planning.settings import MeshShape
from lightning_mixedprec.stored import stored

# What a dimension is for follows from its name. The first names are ModelParallelStrategy's, where it has one.
ROLES = {
    "replicate": ("replicate", "dp_replicate", "ddp"),
    "shard": ("data_parallel", "shard", "dp_shard", "dp", "fsdp"),
    "expert": ("expert_parallel", "ep"),
    "tensor": ("tensor_parallel", "tp"),
}
_ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
_REST = -1

# Groups are never freed, so Trainers that follow each other in one process share them.
_MADE: WeakKeyDictionary[dist.ProcessGroup, dict[Any, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Meshes:
    whole: DeviceMesh  # what `self.device_mesh` is in the module
    data: DeviceMesh  # what `fully_shard` gets: (shard) or (replicate, shard). Its ranks see different tokens.
    expert: DeviceMesh | None = None  # the expert-parallel dimension
    expert_data: DeviceMesh | None = None  # `data` without that dimension: what `fully_shard` gets for experts
    context: dist.ProcessGroup | None = None  # neighbours in `data` that share a batch, and divide its tokens
    _after_forward: dict[int, DeviceMesh] = field(default_factory=dict, compare=False)

    @property
    def tensor(self) -> DeviceMesh | None:
        """None also where its size is 1."""
        names = self.whole.mesh_dim_names or ()
        return self.whole[names[-1]] if spans(self.whole, "tensor") and self.whole.shape[-1] > 1 else None

    @property
    def batches(self) -> int:
        """How many different ones the ranks have at a time."""
        return self.data.size() // (self.context.size() if self.context else 1)

    @property
    def data_rank(self) -> int:
        """Which of them this rank has."""
        return self.data.mesh.flatten().tolist().index(dist.get_rank()) * self.batches // self.data.size()

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        meshes = self.whole, self.data, *self._after_forward.values()
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        return list(dict.fromkeys([*groups, *([self.context] if self.context else [])]))

    def after_forward(self, ranks: int) -> DeviceMesh:
        """`data` in rows of `ranks`, over which a block stays sharded between forward and backward."""
        if ranks not in self._after_forward:
            self._after_forward[ranks] = DeviceMesh(self.data.device_type, self.data.mesh.view(-1, ranks))
        return self._after_forward[ranks]


@stored
@dataclass(frozen=True)
class MeshRequest:
    """The dimensions that were asked for, outermost first. One size may be -1, for all the ranks that are left."""

    sizes: tuple[tuple[str, int], ...]
    given: DeviceMesh | None
    source: str  # the arguments as typed, for errors
    context: int = 1

    @classmethod
    def parse(cls, device_mesh: Any, replicate: int, tensor: int, expert: int = 1, context: int = 1) -> "MeshRequest":
        if is_unset(device_mesh):
            sizes = {"replicate": replicate} if replicate > 1 else {}
            sizes |= {"data_parallel": _REST, **({"expert_parallel": expert} if expert > 1 else {})}
            source = f"replicate_size={replicate} times tensor_parallel_size={tensor}"
            source += f" times expert_parallel_size={expert}" * (expert > 1)
            return cls((*sizes.items(), ("tensor_parallel", tensor)), None, source, context)
        if replicate * tensor * expert > 1:
            raise ValueError(
                "device_mesh sets every dimension. Leave out replicate_size, tensor_parallel_size and "
                "expert_parallel_size."
            )
        if isinstance(device_mesh, DeviceMesh):
            names = device_mesh.mesh_dim_names or ("data_parallel",) * device_mesh.ndim
            pairs, given = tuple(zip(names, device_mesh.shape, strict=True)), device_mesh
        elif isinstance(device_mesh, Mapping):
            pairs, given = (
                tuple((str(name).strip().lower(), _size(size, name)) for name, size in device_mesh.items()),
                None,
            )
        else:
            raise ValueError(
                f'device_mesh={device_mesh!r} must be a DeviceMesh or sizes such as {{"dp": -1, "tp": 2}}.'
            )
        roles = [_ROLE_OF.get(name) for name, _ in pairs]
        if "shard" not in roles or roles != [role for role in ROLES if role in roles]:
            known = "; ".join(f"{role}: {', '.join(names)}" for role, names in ROLES.items())
            found = getattr(device_mesh, "mesh_dim_names", tuple(name for name, _ in pairs))
            raise ValueError(
                f"device_mesh has the dimension names {found}. It needs one to shard over, if only of size 1, and at "
                f"most one of each other kind, in this order and under these names. {known}."
            )
        if sum(size == _REST for _, size in pairs) > 1:
            raise ValueError(f"device_mesh={dict(pairs)} leaves more than one size open. Give all but one.")
        return cls(pairs, given, f"device_mesh={dict(pairs)}", context)

    @property
    def is_explicit(self) -> bool:
        return self.source.startswith("device_mesh")

    def sizes_for(self, world: int) -> dict[str, int]:
        fixed = math.prod(size for _, size in self.sizes if size != _REST)
        sizes = {name: world // fixed if size == _REST else size for name, size in self.sizes}
        if math.prod(sizes.values()) != world:
            problem = "does not divide" if world % fixed else "does not cover"
            raise ValueError(f"{self.source} {problem} the {world} ranks. Change it, or devices and num_nodes.")
        return sizes

    def shape_for(self, world: int, shard_single_device: bool) -> MeshShape:
        sizes = dict.fromkeys(ROLES, 1) | {_ROLE_OF[name]: size for name, size in self.sizes_for(world).items()}
        single = world == 1 and (shard_single_device or self.is_explicit)
        if (ranks := world // sizes["tensor"]) % self.context:
            raise ValueError(
                f"context_parallel_size={self.context} does not divide the {ranks} ranks that tensor parallelism "
                f"leaves of {world}. Change it, or devices and num_nodes."
            )
        shard = sizes["shard"] * sizes["expert"]
        return MeshShape(shard, sizes["replicate"], sizes["tensor"], single, sizes["expert"], self.context)


def _size(value: object, name: str) -> int:
    return _REST if str(value).strip().lower() in ("-1", "auto") else parse_count(value, f"device_mesh[{name!r}]")


def make_meshes(request: MeshRequest, device_type: str) -> Meshes:
    meshes = _meshes_of_weights(request, device_type)
    if request.context == 1:
        return meshes
    tensor = meshes.whole.size() // meshes.data.size()
    members = meshes.whole.mesh.reshape(-1, request.context, tensor).mT.reshape(-1, request.context).tolist()
    if (key := f"context {members}") not in (made := _made()):
        made[key] = dist.new_subgroups_by_enumeration(members)[0]
    return replace(meshes, context=made[key])


def _meshes_of_weights(request: MeshRequest, device_type: str) -> Meshes:
    if request.given is not None:
        if request.given.device_type != device_type:
            raise ValueError(
                f"device_mesh is on {request.given.device_type}, but the Trainer runs on {device_type}. "
                f'Build it with init_device_mesh("{device_type}", ...), or change the accelerator.'
            )
        return _split_up(request.given)
    made, sizes = _made(), request.sizes_for(dist.get_world_size())
    if (key := (tuple(sizes.items()), device_type)) not in made:
        made[key] = _split_up(init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)))
    return made[key]


def _split_up(mesh: DeviceMesh) -> Meshes:
    if mesh.mesh_dim_names is None:
        return Meshes(mesh, mesh)
    names = {_ROLE_OF[name]: name for name in mesh.mesh_dim_names}
    data = mesh[tuple(names[role] for role in ("replicate", "shard") if role in names)]
    if "expert" not in names:
        return Meshes(mesh, data)
    dense = merged_mesh(mesh, names.get("replicate"), (names["shard"], names["expert"]))
    return Meshes(mesh, dense, mesh[names["expert"]], data)


def spans(mesh: DeviceMesh, role: str) -> bool:
    return any(name in ROLES[role] for name in mesh.mesh_dim_names or ())


def host_group(timeout: timedelta) -> dist.ProcessGroup:
    """A group over all ranks' hosts, for agreements that need not wait for the device."""
    made = _made()
    if "side" not in made:
        made["side"] = new_host_group(timeout)
    return made["side"]


def peers_host_group(mesh: DeviceMesh, peers: int, timeout: timedelta) -> dist.ProcessGroup | None:
    """The same over this rank's run of `peers` neighbours in the mesh. None if it is alone."""
    if peers == 1 or backend_for("cpu") == "fake":
        return None
    made, members = _made(), mesh.mesh.reshape(-1, peers).tolist()
    if (key := str(members)) not in made:
        made[key] = new_host_subgroup(members, timeout)
    return made[key]


def _made() -> dict[Any, Any]:
    assert dist.group.WORLD is not None
    return _MADE.setdefault(dist.group.WORLD, {})


def share_random_state(peers: RankGroup, device: torch.device) -> None:
    """Ranks that share a batch each compute what is not split, so their dropout and their sampling must agree."""
    own = torch.get_rng_state(), torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    states = peers.broadcast(own)
    torch.set_rng_state(states[0])
    if states[1] is not None:
        torch.cuda.set_rng_state(states[1], device)


# The mesh that `configure_model` sees on one device, where only a module that uses it needs a process group.


class MeshOnDemand(DeviceMesh):
    """Has no fields. When one is first read it calls `make`, and becomes that mesh."""

    def __init__(self, make: Callable[[], DeviceMesh]) -> None:
        vars(self)["_make"] = make

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        mesh = vars(self).pop("_make")()
        vars(self).update(vars(mesh))
        self.__class__ = type(mesh)
        return getattr(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, such as a weight average, needs no mesh."""
        return type(None), ()
