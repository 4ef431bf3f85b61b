"""Two places where Lightning looks at a checkpoint's path before any strategy does. Both wrappers are process-wide."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from lightning_mixedprec.compat.lightning import ModelCheckpoint, _CheckpointConnector, saving
from lightning_mixedprec.compat.patch import Patch, replace_inherited
from lightning_mixedprec.compat.versions import require, require_parameters

_HIGHEST_NUMBER = "_CheckpointConnector__max_ckpt_version_in_folder"


def load_folders_with(load: Callable[[str, Any, bool | None], dict[str, Any] | None]) -> None:
    """Make `load_from_checkpoint` ask `load` first, for whatever may be a folder. None leaves it to Lightning."""
    original = saving.pl_load

    @wraps(original)
    def load_folder_or_file(path: Any, map_location: Any = None, weights_only: bool | None = None) -> Any:
        url = os.fspath(path) if isinstance(path, (str, os.PathLike)) else ""
        may_be_folder = os.path.isdir(os.path.expanduser(url)) or ("://" in url and not url.startswith("http"))
        checkpoint = load(url, map_location, weights_only) if may_be_folder else None
        return checkpoint or original(path, map_location=map_location, weights_only=weights_only)

    Patch(saving, "pl_load", load_folder_or_file)


def find_checkpoints_with(
    strategy: type, find_last: Callable[[Any, str | None], str | None], highest_number: Callable[[str, str], int | None]
) -> None:
    """For Trainers with this `strategy`, ask `find_last` about "last" and None, and `highest_number` about SLURM's."""
    require(_CheckpointConnector, "_parse_ckpt_path", _HIGHEST_NUMBER)
    original = _CheckpointConnector._parse_ckpt_path
    require_parameters(original, "self", "state_fn", "ckpt_path")

    @wraps(original)
    def parse(self: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.trainer.strategy, strategy):
            return original(self, state_fn, ckpt_path, *args, **kwargs)
        if ckpt_path == "last" or (ckpt_path is None and state_fn == "fit"):
            ckpt_path = find_last(self.trainer, ckpt_path) or ckpt_path
        with Patch(self, _HIGHEST_NUMBER, highest_number):
            return original(self, state_fn, ckpt_path, *args, **kwargs)

    Patch(_CheckpointConnector, "_parse_ckpt_path", parse)


def folder_of(callback: Any, trainer: Any) -> str:
    """Where a `ModelCheckpoint` saves, even before its set-up."""
    return os.fspath(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))


def replace_linking(callback: Any, link: Callable[[Any, str, str], None]) -> Patch:
    """Make a `ModelCheckpoint` call `link(trainer, path, link_path)` for `save_last="link"`."""
    require(callback, "_link_checkpoint")
    return replace_inherited(callback, ModelCheckpoint, "_link_checkpoint", link)
