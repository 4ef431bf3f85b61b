"""The device mesh and the process groups that go with it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from lightning_mixedprec.planning.settings import MeshShape

# Groups are never freed, so Trainers that follow each other in one process share them.
_MADE: WeakKeyDictionary[dist.ProcessGroup, dict[Any, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Meshes:
    shape: MeshShape
    whole: DeviceMesh  # what `self.device_mesh` is in the module
    data: DeviceMesh  # what `fully_shard` gets: (shard) or (replicate, shard)

    @property
    def data_rank(self) -> int:
        ranks = self.data.mesh.flatten().tolist()
        return ranks.index(dist.get_rank())


def shape_for(world: int, replicate_size: int, tensor_parallel_size: int, shard_single_device: bool) -> MeshShape:
    if world % (replicate_size * tensor_parallel_size):
        raise ValueError(
            f"replicate_size={replicate_size} times tensor_parallel_size={tensor_parallel_size} does not divide the "
            f"{world} ranks. Change one of them, or devices and num_nodes."
        )
    shard = world // (replicate_size * tensor_parallel_size)
    return MeshShape(shard, replicate_size, tensor_parallel_size, shard_single_device and world == 1)


def make_meshes(shape: MeshShape, device_type: str) -> Meshes:
    made = _MADE.setdefault(dist.group.WORLD, {})  # type: ignore[arg-type]
    if (shape, device_type) not in made:
        # The names are those of Lightning's ModelParallelStrategy, whose modules then run as they are.
        sizes = {"replicate": shape.replicate, "data_parallel": shape.shard, "tensor_parallel": shape.tensor}
        if shape.replicate == 1:
            del sizes["replicate"]
        whole = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        made[shape, device_type] = Meshes(shape, whole, whole[tuple(sizes)[:-1]])
    return made[shape, device_type]


def side_group(timeout: timedelta) -> dist.ProcessGroup:
    """A gloo group over all ranks, for agreements between hosts that need not wait for the device."""
    made = _MADE.setdefault(dist.group.WORLD, {})  # type: ignore[arg-type]
    if "side" not in made:
        made["side"] = dist.new_group(backend="gloo", timeout=timeout)
    return made["side"]
