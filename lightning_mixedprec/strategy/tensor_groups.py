"""The ranks of a tensor-parallel group compute one model on one batch. This sees to it that they do.

Where their sampler gives them the same samples, they get the first rank's batch if theirs differ, as they do after a
random augmentation. Any other difference may be one of samples, of which none may be dropped, so it stops the run.
"""

import zlib
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DistributedSampler

from lightning_mixedprec.compat.modules import without_torch_function
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.core.names import parameter_names, some
from lightning_mixedprec.core.self_check import SelfCheckError, Sketch, difference
from lightning_mixedprec.distributed.mesh import ROLES, Meshes
from lightning_mixedprec.distributed.rank_group import RankGroup

_LIMIT = 0.02  # the ranks do the same sums, though some kernels do them in another order each time


def one_batch(batch: Any, loaders: list[Any], meshes: Meshes, peers: RankGroup) -> Any:
    """`batch` is still on the host, where `peers` compare it."""
    if len(set(peers.all_gather(_checksum(batch)))) == 1:
        return batch
    if all(peers.all_gather(_gives_same_samples(loaders, meshes))):
        return peers.broadcast(batch)
    raise RuntimeError(
        "The ranks of a tensor-parallel group got different batches, so their activations would be mixed. No update "
        "was made with them.\nLeave the sampler to Lightning, or split the data by "
        "trainer.strategy.distributed_sampler_kwargs, whose `rank` and `num_replicas` count groups, and not by "
        "global_rank and world_size. In a stream, seed whatever is random by that rank too."
    )


def _checksum(batch: Any) -> int:
    """Of its arrays, or of its text where it has none. A name beside them may well differ."""
    arrays: list[Any] = []
    texts: list[str] = []
    apply_to_collection(batch, (Tensor, np.ndarray), arrays.append, allow_frozen=True)
    apply_to_collection(batch, (str, int, float), lambda value: texts.append(repr(value)), allow_frozen=True)
    total = 0 if arrays else zlib.crc32(" ".join(texts).encode())
    for array in arrays:
        if isinstance(array, np.ndarray):
            total = zlib.crc32(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes(), total)
        elif type(array) is Tensor and array.layout == torch.strided and not array.is_nested:
            flat = array.detach().cpu().resolve_conj().flatten().contiguous()
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total) if flat.numel() else total
    return total


def _gives_same_samples(loaders: list[Any], meshes: Meshes) -> bool:
    def is_groups(sampler: Any) -> bool:
        if isinstance(sampler, DistributedSampler):
            return (sampler.rank, sampler.num_replicas) == (meshes.data_rank, meshes.data.size())
        return sampler is not None and is_groups(getattr(sampler, "sampler", None))

    return bool(loaders) and all(
        is_groups(loader) or is_groups(getattr(loader, "batch_sampler", None)) for loader in loaders
    )


def check_whole_gradients(root: nn.Module, peers: RankGroup, hosts: RankGroup) -> None:
    """Each of `peers` updates its own copy of a weight that is not split, so they must have one gradient for it."""
    with without_torch_function():
        gradients = {name: p.grad for p, name in parameter_names(root).items() if p.grad is not None}
        own = {name: Sketch.of(gradient) for name, gradient in gradients.items() if _is_whole(gradient)}
        flags = [local(gradient).isfinite().all() for gradient in gradients.values()]
    if not all(hosts.all_gather(all(map(bool, flags)))):
        return  # the step will be skipped
    own = {name: sketch._replace(values=sketch.values.cpu()) for name, sketch in own.items()}
    first = peers.broadcast(own)
    mine = [n for n in {**own, **first} if n not in own or n not in first or difference([own[n]], [first[n]]) > _LIMIT]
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
