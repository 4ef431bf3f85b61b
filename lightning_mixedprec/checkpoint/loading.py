"""Opening a checkpoint of either format. Everything is read and checked before the caller changes a weight."""

import os
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec.checkpoint.errors import CheckpointNotFoundError, checkpoint_ranks
from lightning_mixedprec.checkpoint.format import full, sharded, tree
from lightning_mixedprec.checkpoint.format.chunks import Stored
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.core.names import canonical
from lightning_mixedprec.distributed.rank_group import RankGroup


def find(path: str | os.PathLike[str]) -> StoragePath:
    """The checkpoint at `path`, or the one that a crash left beside it (Note [Atomic save])."""
    place = StoragePath.of(path)
    place.fs.invalidate_cache()
    for candidate in (place, atomic.displaced(place)):
        if candidate.is_file() or candidate.is_folder():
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
    if rank_group.on_first(failed, place.is_folder):
        folder = rank_group.on_each(failed, lambda: sharded.Folder(place, weights_only))
        layouts = layouts_of(prepare()) if prepare is not None else lambda path, stored: None
        return rank_group.on_each(failed, lambda: folder.load(layouts, with_optimizers))

    def read() -> dict[str, Any]:
        with full.on_disk(place) as file:
            # One reader vouches for a file on shared storage; a download is each rank's own.
            if not place.is_local:
                full.verify(file, str(place))
            return _let_go(full.read(file, str(place), weights_only, mmap=True), rank_group.size > 1)

    if place.is_local:
        rank_group.on_first(failed, lambda: full.verify(place.path, str(place)))
    return rank_group.on_each(failed, read)


def consolidate(
    checkpoint: str | os.PathLike[str], out: str | os.PathLike[str], weights_only: bool | None = None
) -> str:
    """Copy a checkpoint to the single file `out`, for `load_from_checkpoint` or stock Lightning, and return its path.

    Call this in one process, which needs memory for the whole checkpoint.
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
