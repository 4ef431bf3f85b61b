"""Replacing a checkpoint so that a crash at any moment leaves the old one or the new one.

Note [Atomic save]
~~~~~~~~~~~~~~~~~~
Data files carry the id of their save in their names, so a save never writes to a file that another one uses.
A folder's content is whatever its `.metadata` lists. That one file is replaced last, in one rename (one upload on an
object store), after everything it lists is on disk. Only then are the old data files deleted.

On a local disk a save is first built under a hidden name beside the target, so that `ckpt_path="last"` cannot find
it unfinished, and a new checkpoint appears by one rename. No rename swaps a file with a folder: when the format
changes, the old checkpoint waits at `<stem>.displaced<suffix>`, where loading and "last" both look.
"""

import contextlib
import errno
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from typing import IO, Any

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.storage.path import StoragePath

INDEX = ".metadata"
_DATA_FILE = re.compile(r"__\d+_\w+\.distcp|meta\.pt")
_DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{12}\.partial")
# A draft of another name may belong to a running job that shares the folder.
_ABANDONED_SECONDS = 24 * 3600
_FLUSH_SECONDS = 0.02


def displaced(target: StoragePath) -> StoragePath:
    stem, suffix = os.path.splitext(target.name)
    return target.parent / f"{stem}.displaced{suffix}"


def draft(target: StoragePath, save_id: str) -> StoragePath:
    return target.parent / f".{target.name}.{save_id}.partial"


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def begin(target: StoragePath) -> str:
    """Check that `target` may be replaced, clear what killed saves left behind, and return an id for this save."""
    names = target.names()
    if INDEX not in names and not all(_DATA_FILE.fullmatch(name) for name in names):
        raise CheckpointError(f"{target} is a folder that holds other files than a checkpoint. Save to another path.")
    target.fs.makedirs(target.parent.path, exist_ok=True)
    if target.is_local:
        clear_drafts(target)
    return new_id()


def clear_drafts(target: StoragePath) -> None:
    for name in target.parent.names():
        if match := _DRAFT.fullmatch(name):
            found = target.parent / name
            with contextlib.suppress(OSError):
                if match[1] == target.name or time.time() - os.lstat(found.path).st_mtime > _ABANDONED_SECONDS:
                    delete(found)


@contextlib.contextmanager
def durable(file: StoragePath) -> Iterator[IO[bytes]]:
    """Open a new file that is on disk, whole, once the block ends."""
    if not file.is_local:
        with file.fs.open(file.path, "wb") as stream:
            yield stream
        return
    with open(file.path, "wb") as stream:
        with _flushing(stream.fileno()):
            yield stream
            stream.flush()
        os.fsync(stream.fileno())


@contextlib.contextmanager
def _flushing(descriptor: int) -> Iterator[None]:
    """Keep the disk busy while the file is still being written, so that the last fsync has little left to do."""
    done, errors = threading.Event(), []

    def flush() -> None:
        try:
            while not done.wait(_FLUSH_SECONDS):
                getattr(os, "fdatasync", os.fsync)(descriptor)
        except OSError as error:
            # The kernel reports a write error once, so a later fsync would not repeat it.
            errors.append(error)

    thread = threading.Thread(target=flush, name="checkpoint-flush")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if errors:
        raise errors[0]


def workspace(target: StoragePath, save_id: str) -> StoragePath:
    """The folder that a sharded save writes its data files to. Object stores cannot rename, so they get no draft."""
    return target if not target.is_local and not target.is_file() else draft(target, save_id)


def commit_folder(work: StoragePath, target: StoragePath, files: list[str], index: bytes) -> None:
    """Make `target` the checkpoint that `index` describes. See Note [Atomic save]."""
    if not target.is_local:
        work.fs.pipe_file((work / INDEX).path, index)
    else:
        with durable(work / INDEX) as stream:
            stream.write(index)
        sync_folder(work)
    if work != target:
        if not target.is_local or os.path.islink(target.path) or not (target / INDEX).is_file():
            swap_in(work, target)
            return
        for name in files:
            os.replace((work / name).path, (target / name).path)
        sync_folder(target)
        os.replace((work / INDEX).path, (target / INDEX).path)
        _confirm(target, target)
    # The save stands from here on. What cannot be deleted now goes with the next save.
    with contextlib.suppress(OSError):
        for name in target.names():
            if _DATA_FILE.fullmatch(name) and name not in files:
                delete(target / name)
        if work != target:
            delete(work)


def swap_in(new: StoragePath, target: StoragePath) -> None:
    """Move the finished file or folder `new` to `target`, whatever is there."""
    target.fs.invalidate_cache()
    is_link = target.is_local and os.path.islink(target.path)
    in_the_way = (target.is_folder() and not is_link) or (new.is_folder() and (is_link or target.is_file()))
    if in_the_way:
        remove(displaced(target))
        _rename(target, displaced(target))
    try:
        _rename(new, target)
    except OSError:
        if in_the_way:
            _rename(displaced(target), target)
        raise
    _confirm(target.parent, target)
    if in_the_way:
        with contextlib.suppress(OSError):
            remove(displaced(target))


def abandon(work: StoragePath, target: StoragePath, save_id: str) -> None:
    """Give back the space of a save that failed."""
    with contextlib.suppress(OSError):
        # A failure may come after the commit, and then the files are the checkpoint.
        if not (target / INDEX).is_file() or save_id.encode() not in (target / INDEX).read():
            for name in target.names():
                if save_id in name:
                    delete(target / name)
        if work != target:
            delete(work)


def remove(target: StoragePath) -> None:
    """Delete a checkpoint. A local folder is hidden first, so that no half of it is ever visible."""
    if target.is_local and target.is_folder() and not os.path.islink(target.path):
        hidden = draft(target, new_id())
        os.replace(target.path, hidden.path)
        target = hidden
    delete(target)


def delete(target: StoragePath) -> None:
    with contextlib.suppress(FileNotFoundError):
        if not target.is_local:
            target.fs.rm(target.path, recursive=True)
        elif target.is_folder() and not os.path.islink(target.path):
            shutil.rmtree(target.path)
        else:
            os.remove(target.path)


def sync_folder(folder: StoragePath) -> None:
    if not folder.is_local or os.name != "posix":
        return
    descriptor = os.open(folder.path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Any other error says only that this network or FUSE file system cannot sync a folder.
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
    finally:
        os.close(descriptor)


def _confirm(folder: StoragePath, target: StoragePath) -> None:
    """Sync the rename that committed `target`. If that fails, the old files must stay."""
    try:
        sync_folder(folder)
    except OSError as error:
        raise CheckpointError(f"{target} was written, but the disk did not confirm it: {error}") from error


def _rename(source: StoragePath, target: StoragePath) -> None:
    if source.is_local:
        os.replace(source.path, target.path)
    else:
        source.fs.mv(source.path, target.path, recursive=source.is_folder())


class Sink:
    """A stream for `torch.save`, which would turn a failed write into an error about positions in a zip file."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.error: Exception | None = None

    def write(self, data: Any) -> int:
        if self.error is None:
            try:
                self.take(data)
            except Exception as error:
                self.error = error
        return len(data)

    def take(self, data: Any) -> None:
        self.stream.write(data)

    def flush(self) -> None:
        """Raise the first failure. `durable` does the flushing."""
        if self.error is not None:
            raise self.error
