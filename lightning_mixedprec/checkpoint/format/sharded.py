"""The sharded format: a Distributed Checkpoint folder with one data file for each rank."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.checkpoint.errors import CheckpointError, CheckpointReplacedError, damaged
from lightning_mixedprec.checkpoint.format import foreign, index, stock, tree
from lightning_mixedprec.checkpoint.format.chunks import Chunk, Reader, Stored, crc32, write_bytes, write_tensor
from lightning_mixedprec.checkpoint.format.record import summarize
from lightning_mixedprec.checkpoint.format.shards import built_like, is_owner, offsets_of
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.memory import Staging, identity
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.compat.dtensor import layout_of
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.distributed.rank_group import RankGroup

SKELETON = "checkpoint"
_ATTEMPTS = 5
_MOST_OPEN_FILES = 256

# Gives the live tensor whose layout a stored one should take, or None to read it whole.
Layouts = Callable[[tree.Path, Stored], Tensor | None]


class _Piece(NamedTuple):
    path: tree.Path
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    values: Tensor
    is_shard: bool


@dataclass
class Snapshot:
    """This rank's share of a checkpoint. Rank 0 also has everything that is not a tensor."""

    pieces: dict[str, _Piece]
    skeleton: bytes
    summary: dict[str, Any]

    @classmethod
    def take(cls, checkpoint: dict[str, Any], rank_group: RankGroup, staging: Staging | None) -> "Snapshot":
        return rank_group.on_each(
            "The checkpoint could not be prepared", lambda: cls._take(checkpoint, rank_group.rank, staging)
        )

    @classmethod
    def _take(cls, checkpoint: dict[str, Any], rank: int, staging: Staging | None) -> "Snapshot":
        skeleton, tensors = tree.split(checkpoint)
        pieces: dict[str, _Piece] = {}
        seen: dict[object, Tensor] = {}
        for key, (path, tensor) in tensors.items():
            part = local(tensor).detach()
            # An empty shard adds nothing, but a tensor with no elements must still be listed.
            if not (is_owner(tensor, rank) and part.numel() if tensor.numel() else rank == 0):
                continue
            if identity(part) not in seen:
                seen[identity(part)] = part if staging is None else staging.copy(key, part)
            values, is_shard = seen[identity(part)], isinstance(tensor, DTensor)
            pieces[key] = _Piece(path, tuple(tensor.shape), offsets_of(tensor), values, is_shard)
        if staging is not None:
            staging.wait()
        return cls(pieces, tree.pickled(skeleton), summarize(checkpoint)) if rank == 0 else cls(pieces, b"", {})

    def write(self, target: StoragePath, rank_group: RankGroup) -> None:
        """See Note [Atomic save]."""
        failed = f"Saving {target} failed, and what was at that path is unchanged"

        def begin() -> tuple[str, str]:
            save_id = atomic.begin(target, as_folder=True)
            return save_id, atomic.open_workspace(target, save_id).path

        save_id, path = rank_group.on_first(failed, begin)
        work = StoragePath(target.fs, path)
        try:
            parts = rank_group.gather(
                rank_group.on_each(failed, lambda: self.write_file(work / f"__{rank_group.rank}_{save_id}.distcp"))
            )
            rank_group.on_first(failed, lambda: self._commit(parts, work, target, save_id))
        except CheckpointError:
            if rank_group.rank == 0:
                atomic.abandon(work, target, save_id)
            raise

    def write_file(self, file: StoragePath) -> index.Index:
        if file.is_local and not file.parent.is_folder():
            raise _not_shared(file.parent)
        items, paths = {}, {key: piece.path for key, piece in self.pieces.items()}
        written: dict[int, Chunk] = {}
        with atomic.durable(file) as stream:
            for key, piece in self.pieces.items():
                if id(piece.values) not in written:
                    written[id(piece.values)] = write_tensor(stream, file.name, piece.values, piece.offsets)
                chunk = written[id(piece.values)]._replace(offsets=piece.offsets)
                items[key] = Stored(piece.values.dtype, piece.shape, (chunk,), piece.is_shard)
            if self.skeleton:
                items[SKELETON] = Stored(None, (), (write_bytes(stream, file.name, self.skeleton),))
                paths[SKELETON] = (SKELETON,)
            return index.Index({}, {file.name: stream.tell()}, items, paths)

    def _commit(self, parts: list[index.Index], work: StoragePath, target: StoragePath, save_id: str) -> None:
        files = {name: size for part in parts for name, size in part.files.items()}
        work.fs.invalidate_cache()
        if any((work / name).size() != size for name, size in files.items()):
            raise _not_shared(target)
        paths = {key: path for part in parts for key, path in part.paths.items()}
        items = {key: _merged(key, [part.items[key] for part in parts if key in part.items]) for key in paths}
        encoded = index.encode(index.Index(self.summary, files, items, paths))
        atomic.commit_folder(work, target, save_id, list(files), encoded)


def _merged(key: str, parts: list[Stored]) -> Stored:
    first, chunks = parts[0], tuple(chunk for part in parts for chunk in part.chunks)
    alike = all((part.dtype, part.shape) == (first.dtype, first.shape) for part in parts)
    if not alike or sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(first.shape):
        raise CheckpointError(
            f"The ranks' shards of {key} do not add up to one tensor, so nothing was saved."
            " on_save_checkpoint must make the same changes to sharded tensors on every rank."
        )
    return Stored(first.dtype, first.shape, chunks, first.was_sharded)


def _not_shared(folder: StoragePath) -> CheckpointError:
    return CheckpointError(
        f"The ranks do not all see the same {folder}, so nothing was saved. A sharded checkpoint needs storage that"
        ' every rank shares. Save there, or use checkpoint_format="full", which only rank 0 writes.'
    )


class Folder:
    """A sharded checkpoint, ours or stock Lightning's, whose files are all present at their full length.

    A running job may replace it at any time. With `hold`, local files are opened at once, and so stay readable.
    """

    def __init__(
        self, place: StoragePath, weights_only: bool | None, hold: bool = False, check_behind: bool = True
    ) -> None:
        self.place, self.weights_only = place, weights_only
        for attempts_left in reversed(range(_ATTEMPTS)):
            self.reader = Reader(place, check_behind)
            try:
                self._open(hold)
                return
            except CheckpointReplacedError:
                if not attempts_left:
                    raise

    def _open(self, hold: bool) -> None:
        file = self.place / atomic.INDEX
        self.place.fs.invalidate_cache()
        if not file.is_file():
            foreign.refuse_foreign(self.place)
            raise damaged(str(file), "is missing, so this folder is an unfinished save or not a checkpoint")
        data = index.read(file)
        self.checksum = crc32(data)
        ours = index.decode(data, str(file))
        self.is_stock = ours is None
        self.index = ours or stock.read_index(data, self.place, self.weights_only)
        with self._noticing_replacement(FileNotFoundError, CheckpointError), contextlib.ExitStack() as on_error:
            on_error.enter_context(self.reader)
            for name, expected in self.index.files.items():
                if (size := (self.place / name).size()) != expected:
                    how = "is missing" if size is None else f"has {size} bytes instead of {expected}"
                    raise damaged(str(self.place / name), how)
                if hold and self.place.is_local and len(self.index.files) <= _MOST_OPEN_FILES:
                    self.reader.stream(name)
            on_error.pop_all()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reader]:
        """For one use."""
        with self._noticing_replacement(FileNotFoundError), self.reader:
            yield self.reader

    @contextlib.contextmanager
    def _noticing_replacement(self, *errors: type[Exception]) -> Iterator[None]:
        try:
            yield
        except errors as error:
            self.place.fs.invalidate_cache()
            file = self.place / atomic.INDEX
            if not file.is_file() or crc32(index.read(file)) == self.checksum:
                raise
            raise CheckpointReplacedError(
                f"A newer save replaced {self.place} while it was being read. Nothing is damaged."
                " Try again, or read a checkpoint that the running job will not replace."
            ) from error

    def skeleton(self, reader: Reader) -> dict[str, Any]:
        if self.is_stock:
            return stock.read_skeleton(self.index, reader, self.weights_only)
        (chunk,) = self.index.items[SKELETON].chunks
        return tree.unpickled(reader.archive(chunk), str(self.place / chunk.file), self.weights_only)

    def load(self, layouts: Layouts, with_optimizers: bool = True) -> dict[str, Any]:
        """The checkpoint, with each tensor cut as `layouts` says. Tied tensors are read once."""
        done: dict[object, Tensor] = {}

        def tensor(key: str) -> Tensor:
            stored = self.index.items[key]
            reference = layouts(self.index.paths[key], stored)
            same = (stored, layout_of(reference))
            if same not in done:
                done[same] = (
                    reader.whole(stored)
                    if reference is None
                    else built_like(reference, lambda offsets, sizes: reader.box(stored, offsets, sizes))
                )
            return done[same]

        with self.reading() as reader, torch.no_grad():
            skeleton = self.skeleton(reader)
            if not with_optimizers:
                skeleton.pop("optimizer_states", None)
            return tree.join(skeleton, tensor)
