"""The ranks of a tensor- or context-parallel group compute one model on one batch. This sees to it that they do.

Where their sampler gives them the same samples, they get the first rank's batch if theirs differ, as they do after a
random augmentation. Any other difference may be one of samples, of which none may be dropped, so it stops the run.
"""

import pickle
import zlib
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DistributedSampler

from lightning_mixedprec.compat.modules import without_torch_function
from lightning_mixedprec.compat.patch import MethodPatch, Patch
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.core.names import parameter_names, some
from lightning_mixedprec.core.self_check import BATCHES, SelfCheckError, Sketch, difference
from lightning_mixedprec.distributed.mesh import ROLES, Meshes
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.parallelize.parallelized import Parallelized
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin

_ROUNDINGS, _LEAST = 2, 1e-4  # the ranks do the same sums, though some kernels do them in another order each time


def one_batch(batch: Any, loaders: list[Any], meshes: Meshes, peers: RankGroup) -> Any:
    """`batch` is still on the host, where `peers` compare it."""
    if len(set(peers.all_gather(_checksum(batch)))) == 1:
        return batch
    if all(peers.all_gather(_gives_same_samples(loaders, meshes))):
        return peers.broadcast(batch)
    raise RuntimeError(
        "The ranks of a tensor- or context-parallel group got different batches, so their activations would be mixed. "
        "No update was made with them.\nLeave the sampler to Lightning, or split the data by "
        "trainer.strategy.distributed_sampler_kwargs, whose `rank` and `num_replicas` count groups, and not by "
        "global_rank and world_size. In a stream, seed whatever is random by that rank too."
    )


def _checksum(batch: Any) -> int:
    summing = _Summing()
    summing.pickler.dump(batch)
    return summing.total


class _Summing:
    """A file that keeps only a checksum, and a pickler for it whose output goes by values and not by identities."""

    def __init__(self) -> None:
        self.total, self._seen = 0, dict[int, Any]()
        self.pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": self._in_place_of})(self, 4)
        self.pickler.fast = True

    def write(self, data: Any) -> None:
        self.total = zlib.crc32(data, self.total)

    def _in_place_of(self, value: Any) -> str | None:
        if isinstance(value, (str, bytes, int, float, tuple, type(None))):
            return None
        if isinstance(value, (type, FunctionType)):
            return value.__name__
        if isinstance(value, (set, frozenset)):
            return str(sorted(map(_checksum, value)))
        if id(value) in self._seen:
            return "again"
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            return self._add_tensor(value)
        try:
            value.__reduce_ex__(4)
        except TypeError:  # such as a lock or an open file, which is no data
            return type(value).__name__
        return None

    def _add_tensor(self, tensor: Tensor) -> str:
        if isinstance(tensor, DTensor):
            return "laid out by the user"
        with without_torch_function():
            for part in tensor.unbind() if tensor.is_nested else [tensor]:
                if part.layout != torch.strided:
                    part = part.to_sparse_coo().coalesce()
                    self._add_tensor(part.indices())
                    part = part.values()
                flat = part.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
                self.write(flat.view(torch.uint8).numpy().data)
            return "nested" if tensor.is_nested else f"{tensor.shape} {tensor.dtype}"


def _gives_same_samples(loaders: list[Any], meshes: Meshes) -> bool:
    def is_groups(sampler: Any) -> bool:
        if isinstance(sampler, DistributedSampler):
            return (sampler.rank, sampler.num_replicas) == (meshes.data_rank, meshes.batches)
        return sampler is not None and is_groups(getattr(sampler, "sampler", None))

    return bool(loaders) and all(
        is_groups(loader) or is_groups(getattr(loader, "batch_sampler", None)) for loader in loaders
    )


def checking_whole_gradients(
    plugin: MixedPrecisionPlugin, model: Parallelized, peers: RankGroup, hosts: RankGroup
) -> Patch:
    """After each backward pass until the first updates are made: an adapter's gradient may be zero before one."""
    first: list[int] = []

    def then_check(post_backward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        loss, plan = post_backward(*args, **kwargs), model.applied.plan
        updates = plugin.counts.steps - plugin.counts.skipped_steps
        first[:] = first or [updates]
        if updates < first[0] + BATCHES:
            _check_whole_gradients(model.root, plan.autocast or plan.compute, peers, hosts)
        return loss

    return MethodPatch(plugin, "post_backward", then_check)


def _check_whole_gradients(root: nn.Module, compute: torch.dtype, peers: RankGroup, hosts: RankGroup) -> None:
    """Each of `peers` updates its own copy of a weight that is not split, so they must have one gradient for it."""
    with without_torch_function():
        gradients = {name: p.grad for p, name in parameter_names(root).items() if p.grad is not None}
        own = {name: Sketch.of(gradient) for name, gradient in gradients.items() if _is_whole(gradient)}
        flags = [local(gradient).isfinite().all() for gradient in gradients.values()]
    if not all(hosts.all_gather(all(map(bool, flags)))):
        return  # the step will be skipped
    own = {name: sketch._replace(values=sketch.values.cpu()) for name, sketch in own.items()}
    first, limit = peers.broadcast(own), max(_ROUNDINGS * torch.finfo(compute).eps, _LEAST)
    mine = [n for n in {**own, **first} if n not in own or n not in first or difference([own[n]], [first[n]]) > limit]
    if names := list(dict.fromkeys(name for found in hosts.all_gather(mine) for name in found)):
        raise SelfCheckError(
            f"The ranks of a tensor-parallel group have different gradients for weights that are not split: "
            f"{some(names)}. Their copies would drift apart. No update was made with them.\n"
            "If such a layer sees only this rank's heads or tokens, give it SequenceParallel(sequence_dim=...) with "
            "that dimension, and use_local_output=True, which sums its gradient. Otherwise draw whatever is random in "
            "the step from torch's own generator, which the group shares."
        )


def _is_whole(gradient: Tensor) -> bool:
    if not isinstance(gradient, DTensor):
        return False  # the step's all-reduce averages it over all ranks
    dimensions = zip(gradient.device_mesh.mesh_dim_names or (), gradient.placements, strict=False)
    return all(placement.is_replicate() for name, placement in dimensions if name in ROLES["tensor"])
