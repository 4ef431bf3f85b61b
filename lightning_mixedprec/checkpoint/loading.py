"""Opening a checkpoint of either format. Everything is read and checked before the caller changes a weight."""

import io
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec.checkpoint.errors import CheckpointError, CheckpointNotFoundError, checkpoint_ranks
from lightning_mixedprec.checkpoint.format import full, index, sharded, tree
from lightning_mixedprec.checkpoint.format.chunks import Stored
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.core.names import canonical, some
from lightning_mixedprec.distributed.rank_group import RankGroup


def find(path: str | os.PathLike[str]) -> StoragePath:
    """The checkpoint at `path`, or the one that a crash left beside it (Note [Atomic save])."""
    place = StoragePath.of(path)
    place.fs.invalidate_cache()
    candidates = (place, atomic.displaced(place))
    for is_there in (atomic.is_whole, StoragePath.is_folder):
        for candidate in filter(is_there, candidates):
            return candidate
    raise CheckpointNotFoundError(f"There is no checkpoint at {place}.")


def load(
    path: str | os.PathLike[str],
    rank_group: RankGroup,
    weights_only: bool | None,
    prepare: Callable[[], nn.Module] | None = None,
    with_optimizers: bool = True,
) -> dict[str, Any]:
    """Read a checkpoint on every rank. Tensors of a sharded one take the layouts of the module that `prepare` gives."""
    failed = f"Reading {path} failed, and nothing was loaded"
    # Rank 0 decides, so that "last" cannot mean two things.
    path = rank_group.on_first(failed, lambda: os.fspath(path))
    place = rank_group.on_each(failed, lambda: find(path))
    if not rank_group.on_first(failed, place.is_file):
        folder = rank_group.on_each(failed, lambda: sharded.Folder(place, weights_only, hold=rank_group.size == 1))
        _check_same(place, folder.checksum, rank_group)
        layouts = layouts_of(prepare()) if prepare is not None else lambda path, stored: None
        return rank_group.on_each(failed, lambda: folder.load(layouts, with_optimizers))

    def read() -> tuple[int, dict[str, Any]]:
        with full.on_disk(place) as file:
            checksum = full.verify(file, str(place))
            checkpoint = full.read(file, str(place), weights_only, mmap=not full.is_legacy(file))
            return checksum, _let_go(checkpoint, rank_group.size > 1)

    checksum, checkpoint = rank_group.on_each(failed, read)
    _check_same(place, checksum, rank_group)
    return checkpoint


def _check_same(place: StoragePath, checksum: int, rank_group: RankGroup) -> None:
    checksums = rank_group.all_gather(checksum)
    if others := [str(rank) for rank, found in enumerate(checksums) if found != checksums[0]]:
        raise CheckpointError(
            f"Rank {some(others)} found another checkpoint at {place} than rank 0 did, so nothing was loaded."
            " Copy rank 0's to every node, or resume from storage that all ranks share."
        )


def load_if_our_folder(path: str, map_location: Any, weights_only: bool | None) -> dict[str, Any] | None:
    """The whole checkpoint, for `load_from_checkpoint`."""
    place = StoragePath.of(path)
    place.fs.invalidate_cache()
    file = place / atomic.INDEX
    if not file.is_file() or not index.is_ours(index.read(file)):
        return None
    checkpoint = load(path, checkpoint_ranks(), weights_only)
    # `map_location` has four forms, and torch knows what each means for a tensor that was saved from the CPU.
    probe = io.BytesIO(tree.pickled(torch.zeros(1, device="cpu")))
    device = torch.load(probe, map_location=map_location, weights_only=True).device
    return tree.rebuild(checkpoint, (), lambda _, value: value.to(device) if isinstance(value, Tensor) else value)


def consolidate(
    checkpoint: str | os.PathLike[str], out: str | os.PathLike[str], weights_only: bool | None = None
) -> str:
    """Copy a checkpoint to the single file `out`, which stock Lightning opens, and return its path.

    Call this in one process, which needs memory for the whole checkpoint.

    Args:
        checkpoint: A sharded folder or a single file, by path or URL.
        out: The file to write.
        weights_only: As for `torch.load`.
    """
    target = StoragePath.of(out)
    full.Snapshot(load(checkpoint, checkpoint_ranks(), weights_only)).write(target, checkpoint_ranks())
    return str(target)


def _let_go(checkpoint: dict[str, Any], will_be_cut: bool) -> dict[str, Any]:
    """Copy what the run will keep out of the mapped file, which may be deleted or overwritten while it goes on."""

    def copied(path: tree.Path, value: Any) -> Any:
        if type(value) is not Tensor or path[0] == "state_dict":
            return value
        if will_be_cut and path[0] in tree.MODEL_KEYS and value.nbytes >= tree.LARGE_BYTES:
            return value
        return value.clone()

    return tree.rebuild(checkpoint, (), copied)


def layouts_of(module: nn.Module) -> sharded.Layouts:
    by_name = {canonical(name): tensor for name, tensor in module.named_parameters(remove_duplicate=False)}
    by_shape = {tuple(tensor.shape): tensor for tensor in by_name.values() if isinstance(tensor, DTensor)}

    def layout(path: tree.Path, stored: Stored) -> Tensor | None:
        # A callback that saved whole tensors expects whole tensors back.
        if not stored.was_sharded and path[0] not in tree.MODEL_KEYS:
            return None
        named = next((by_name[name] for step in path if (name := canonical(str(step))) in by_name), None)
        if named is not None and tuple(named.shape) == stored.shape:
            return named if isinstance(named, DTensor) else None
        # A weight that on_load_checkpoint will rename, or a callback's copy of one, is still read in shards.
        return by_shape.get(stored.shape) if stored.was_sharded else None

    return layout
