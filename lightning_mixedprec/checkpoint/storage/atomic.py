"""Replacing a checkpoint so that a crash at any moment leaves the old one or the new one.

Note [Atomic save]
~~~~~~~~~~~~~~~~~~
Data files carry the id of their save in their names, so a save never writes to a file that another one uses.
A folder's content is whatever its `.metadata` lists. That one file is replaced last, in one rename (one upload on an
object store), after everything it lists is on disk. Only then are the old data files deleted.

On a local disk a save is first built under a hidden name beside the target, so that `ckpt_path="last"` cannot find
it unfinished, and a new checkpoint appears by one rename. No rename swaps a file with a folder: when the format
changes, the old checkpoint waits at `<stem>.displaced<suffix>`, where loading and "last" both look.

An object store cannot rename, so a folder's data files are uploaded in place, and it counts only once it has its
`.metadata`. Meanwhile a hidden note beside it says what to delete if the save never ends.

Nothing here deletes a file that a save did not write, or gives a path to a call that takes patterns.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.storage.path import StoragePath

INDEX = ".metadata"
_DATA_FILE = re.compile(r"__\d+_\w+\.distcp")
_STOCK_REST = "meta.pt"
_DRAFT = re.compile(r"\.(?P<target>.+)\.(?P<id>[0-9a-f]{12})\.(?P<kind>partial|pending)")
# A draft of another name may belong to a running job that shares the folder.
_ABANDONED_SECONDS = 24 * 3600
_FLUSH_SECONDS = 0.02
_LONGEST_NAME = 255
_REQUESTS_AT_ONCE = 16
_SMALLEST_PART, _MOST_PARTS = 50 * 2**20, 9000  # S3 takes 10,000


def displaced(target: StoragePath) -> StoragePath:
    stem, suffix = os.path.splitext(target.name)
    if len(os.fsencode(f"{stem}.displaced{suffix}")) > _LONGEST_NAME:
        stem, suffix = _digest(target), ""
    return target.parent / f"{stem}.displaced{suffix}"


def draft(target: StoragePath, save_id: str) -> StoragePath:
    """Without the target's name, which may be of the greatest length, or one that Lightning searches for."""
    return target.parent / f".{_digest(target)}.{save_id}.partial"


def _note(target: StoragePath, save_id: str) -> StoragePath:
    return target.parent / f".{_digest(target)}.{save_id}.pending"


def _digest(target: StoragePath) -> str:
    return hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def is_whole(place: StoragePath) -> bool:
    """Whether a save to `place` has ended."""
    return place.is_file() or (place / INDEX).is_file()


def _own_names(folder: StoragePath) -> list[str]:
    """What saves have put in a folder, the index first."""
    names = folder.names()
    own = [name for name in names if _DATA_FILE.fullmatch(name)]
    if not own or INDEX not in names or not (folder / INDEX).is_file():
        return own
    # Lightning's own strategies number their data files, and keep the rest of the checkpoint beside them.
    is_stock = _STOCK_REST in names and "__0_0.distcp" in own
    return [INDEX, *own, _STOCK_REST] if is_stock else [INDEX, *own]


def begin(target: StoragePath, as_folder: bool) -> str:
    """Check that `target` may be replaced, clear what killed saves left behind, and return an id for this save."""
    own = _own_names(target)
    others = sorted(set(target.names()) - set(own))
    # A new folder's files join an old checkpoint's, so that whatever else is there stays.
    if others and not (INDEX in own and (as_folder or target.is_link())):
        raise CheckpointError(
            f"{target} is a folder that holds other files than a checkpoint, such as {others[0]!r}."
            " Save to another path."
        )
    target.fs.makedirs(target.parent.path, exist_ok=True)
    clear_drafts(target)
    return new_id()


def clear_drafts(target: StoragePath) -> None:
    for name in target.parent.names():
        match, found = _DRAFT.fullmatch(name), target.parent / name
        if match is None:
            continue
        with contextlib.suppress(OSError, NotImplementedError):  # not every store knows a file's age
            if match["target"] not in (_digest(target), target.name) and _age(found) < _ABANDONED_SECONDS:
                continue
            if match["kind"] == "pending":
                _take_back(target.parent / os.path.basename(found.read().decode()), match["id"])
            delete(found)


def _age(place: StoragePath) -> float:
    """A folder on an object store has no time of its own."""
    files = [place] if place.is_local or place.is_file() else [place / name for name in place.files()]
    return time.time() - max((file.modified() for file in files), default=time.time())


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


def open_workspace(target: StoragePath, save_id: str) -> StoragePath:
    """Make the folder that a sharded save writes its data files to."""
    work = draft(target, save_id)
    if not target.is_local and not target.is_file():
        target.fs.pipe_file(_note(target, save_id).path, target.name.encode())
        work = target
    work.fs.makedirs(work.path, exist_ok=True)
    return work


def commit_folder(work: StoragePath, target: StoragePath, save_id: str, files: list[str], index: bytes) -> None:
    """Make `target` the checkpoint that `index` describes. See Note [Atomic save]."""
    old = [name for name in _own_names(target) if name != INDEX and name not in files]
    if not target.is_local:
        work.fs.pipe_file((work / INDEX).path, index)
    else:
        with durable(work / INDEX) as stream:
            stream.write(index)
        sync_folder(work)
    if work != target:
        if target.is_link() or not target.is_local or not (target / INDEX).is_file():
            swap_in(work, target)
            return
        for name in files:
            os.replace((work / name).path, (target / name).path)
        sync_folder(target)
        os.replace((work / INDEX).path, (target / INDEX).path)
        _confirm(target, target)
    # The save stands from here on. What cannot be deleted now goes with the next save.
    with contextlib.suppress(OSError):
        _delete_files(target, old)
        delete(_note(target, save_id) if work == target else work)


def swap_in(new: StoragePath, target: StoragePath) -> None:
    """Move the finished file or folder `new` to `target`, where a checkpoint may be."""
    target.fs.invalidate_cache()
    is_folder = target.is_folder() and not target.is_link()
    in_the_way = is_folder or (new.is_folder() and (target.is_link() or target.is_file()))
    if in_the_way:
        remove(displaced(target))
    _replace(new, target, displaced(target) if in_the_way else None)
    if in_the_way:
        with contextlib.suppress(OSError):
            remove(displaced(target))


def replace_folder(new: StoragePath, target: StoragePath) -> None:
    """Move the finished folder `new` to `target`, and delete all that was there."""
    target.fs.invalidate_cache()
    aside = draft(target, new_id())
    _replace(new, target, aside if target.is_folder() else None)
    with contextlib.suppress(OSError):
        delete(aside)


def _replace(new: StoragePath, target: StoragePath, aside: StoragePath | None) -> None:
    moved_aside = False
    try:
        if aside is not None:
            _copy_or_rename(target, aside)
            moved_aside = True
            _drop_source(target)
        _copy_or_rename(new, target)
    except OSError as error:
        if aside is not None and moved_aside:
            _put_back(aside, target, error)
        raise
    with contextlib.suppress(OSError):  # the new one stands
        _drop_source(new)
    _confirm(target.parent, target)


def _put_back(aside: StoragePath, target: StoragePath, cause: OSError) -> None:
    try:
        if not target.is_local:
            delete(target)  # what has arrived of the new one
        _copy_or_rename(aside, target)
    except OSError as error:
        raise CheckpointError(f"Replacing {target} failed: {cause}. What was there is whole, at {aside}.") from error
    with contextlib.suppress(OSError):
        _drop_source(aside)


@contextlib.contextmanager
def new_file(target: StoragePath, size: int) -> Iterator[IO[bytes]]:
    """Open a file of about `size` bytes that takes the place of `target` if the block succeeds."""
    save_id = begin(target, as_folder=False)
    if not target.fs.async_impl:
        work = draft(target, save_id)
        try:
            with durable(work) as stream:
                yield stream
            swap_in(work, target)
        finally:
            with contextlib.suppress(OSError):
                delete(work)
        return
    # An object store's upload in parts is atomic as it is.
    old, part = _own_names(target), max(_SMALLEST_PART, size // _MOST_PARTS)
    upload = target.fs.open(target.path, "wb", block_size=part, autocommit=False)
    try:
        yield upload
        upload.close()
    except BaseException:
        with contextlib.suppress(Exception):
            upload.discard()
        raise
    try:
        upload.commit()
    except OSError as error:
        raise CheckpointError(
            f"The store did not confirm {target}, which is the old save or the new: {error}"
        ) from error
    with contextlib.suppress(OSError):
        _delete_files(target, old)
    target.fs.invalidate_cache()


def abandon(work: StoragePath, target: StoragePath, save_id: str) -> None:
    """Give back the space of a save that failed."""
    with contextlib.suppress(OSError):
        _take_back(target, save_id)
        delete(_note(target, save_id) if work == target else work)


def _take_back(target: StoragePath, save_id: str) -> None:
    names = [name for name in target.names() if _DATA_FILE.fullmatch(name) and save_id in name]
    # A failure may come after the commit, and then the files are the checkpoint.
    if not (target / INDEX).is_file() or save_id.encode() not in (target / INDEX).read():
        _delete_files(target, names)


def remove(target: StoragePath) -> None:
    """Delete a checkpoint so that no half of it is ever visible. Other files in its folder stay."""
    target.fs.invalidate_cache()
    if target.is_link() or not target.is_folder():
        delete(target)
        return
    own = _own_names(target)
    if target.is_local and len(own) == len(target.names()):
        hidden = draft(target, new_id())
        os.replace(target.path, hidden.path)
        delete(hidden)
        return
    _delete_files(target, own[:1])
    _delete_files(target, own[1:])
    _drop_empty_folders(target)


def delete(target: StoragePath) -> None:
    """Delete a file, or a folder with all that it holds."""
    with contextlib.suppress(FileNotFoundError):
        if target.is_link() or not target.is_folder():
            _delete_files(target.parent, [target.name])
        elif target.is_local:
            shutil.rmtree(target.path)
        else:
            _delete_files(target, target.files())
            _drop_empty_folders(target)


def _delete_files(folder: StoragePath, names: list[str]) -> None:
    def delete_file(name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if folder.is_local:
                os.remove((folder / name).path)
            else:
                folder.fs.rm_file((folder / name).path)

    if not folder.is_local and folder.fs.async_impl and len(names) > 1:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(delete_file, names))
    else:
        for name in names:
            delete_file(name)


def _drop_empty_folders(folder: StoragePath) -> None:
    """For a remote file system that has real folders."""
    if folder.is_local or folder.files():
        return
    for name in folder.names():
        _drop_empty_folders(folder / name)
    with contextlib.suppress(OSError):
        if folder.is_folder():
            folder.fs.rmdir(folder.path)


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


def _copy_or_rename(source: StoragePath, target: StoragePath) -> None:
    """An object store cannot rename. `_drop_source` does the rest."""
    if source.is_local:
        os.replace(source.path, target.path)
    elif source.is_file():
        try:
            source.fs.cp_file(source.path, target.path)
        except NotImplementedError:  # such a file system renames
            source.fs.mv(source.path, target.path)
    else:
        for name in _files_in_order(source):
            target.fs.makedirs((target / name).parent.path, exist_ok=True)
            source.fs.cp_file((source / name).path, (target / name).path)
    source.fs.invalidate_cache()


def _drop_source(source: StoragePath) -> None:
    if not source.is_local:
        _delete_files(source, _files_in_order(source)[-1:] if source.is_folder() else [])
        delete(source)
        source.fs.invalidate_cache()


def _files_in_order(folder: StoragePath) -> list[str]:
    """What makes a folder a checkpoint or a model is the last to arrive, and the first to leave."""
    return sorted(folder.files(), key=lambda name: name == INDEX or name.endswith("config.json"))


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
