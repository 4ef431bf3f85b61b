"""Refusing a mounted bucket, which looks like a disk until a save ends with a rename."""

import contextlib
import os
from pathlib import Path

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath

_MOUNT_TABLE = "/proc/self/mounts"


def check_can_rename(folder: StoragePath, as_folder: bool) -> None:
    """Try what a save in `folder` will do, in the nearest folder that exists."""
    if not folder.is_local:
        return
    path = Path(folder.path)
    nearest = StoragePath.of(next(filter(Path.is_dir, (path, *path.parents))))
    first, second = (atomic.draft(nearest / "trial", atomic.new_id()) for _ in range(2))
    try:
        with contextlib.suppress(OSError):  # any other fault is for a save to report, if one comes
            if as_folder:
                os.mkdir(first.path)
            Path((first / "file" if as_folder else first).path).write_bytes(b"trial")
            try:
                os.replace(first.path, second.path)
            except OSError as error:
                raise CheckpointError(
                    f"Nothing can be renamed in {nearest} ({error.strerror}), so no checkpoint could be saved to"
                    f" {folder}. If that is a mounted bucket, save to the bucket itself: {_url_of(path)}"
                ) from error
    finally:
        for place in (first, second):
            with contextlib.suppress(OSError):
                atomic.delete(place)


def _url_of(path: Path) -> str:
    mount = next(filter(os.path.ismount, (path, *path.parents)))
    below = path.relative_to(mount).as_posix()
    with contextlib.suppress(OSError):
        for line in Path(_MOUNT_TABLE).read_text().splitlines():
            source, place, kind, *_ = line.split()
            if place == str(mount) and "gcsfuse" in kind:  # the others do not publish their bucket
                return f"gs://{source}/{below}"
    return f"s3://<bucket>/{below}"
