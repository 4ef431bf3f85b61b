"""The folder into which a callback writes."""

import os

from fsspec.core import url_to_fs

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.core.parsing import is_unset
from lightning_mixedprec.diagnostics.training import from_each_rank
from lightning_mixedprec.errors import SetupError


def parse_folder(value: object, argument: str) -> str | None:
    if is_unset(value):
        return None
    if not isinstance(value, (str, os.PathLike)):
        raise ValueError(f"{argument}={value!r} must be the path of a folder.")
    return os.path.expanduser(str(value).strip())


def create_folder(trainer: Trainer, folder: str, argument: str, *, writes: bool) -> None:
    """Raise on every rank, before any training, if a rank that `writes` cannot."""
    failure = None
    try:
        if writes:
            filesystem, path = url_to_fs(folder)
            filesystem.makedirs(path, exist_ok=True)
    except (ImportError, OSError, ValueError) as error:
        failure = f"{argument}={folder!r} cannot be created on rank {trainer.global_rank}: {error}. Choose another."
    if failures := [found for found in from_each_rank(trainer, failure) if found]:
        raise SetupError(failures[0])


def write_file(folder: str, name: str, content: bytes) -> str:
    filesystem, path = url_to_fs(folder)
    filesystem.makedirs(path, exist_ok=True)
    filesystem.pipe_file(f"{path}/{name}", content)
    return os.path.join(folder, name)
