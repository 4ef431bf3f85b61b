"""The folders that a Trainer's checkpoint callbacks save to: checking them, and finding the last checkpoint there."""

import os

from lightning_mixedprec.checkpoint.resume import search
from lightning_mixedprec.checkpoint.storage.mounts import check_can_rename
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.compat.checkpoint_lookup import find_checkpoints_with, folder_of
from lightning_mixedprec.compat.lightning import (
    ModelCheckpoint,
    OnExceptionCheckpoint,
    SLURMEnvironment,
    Trainer,
    rank_zero_info,
)
from lightning_mixedprec.core.names import some


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def take_over_search(strategy: type) -> None:
    find_checkpoints_with(strategy, _last_on_a_store, search.highest_number)


def _last_on_a_store(trainer: Trainer) -> str | None:
    """Lightning drops the protocol from what it finds, and asks for a folder's time, which a store does not keep."""
    folders = {saver: folder_of(saver, trainer) for saver in model_checkpoints(trainer)}
    urls = [saver.ckpt_path for saver in trainer.checkpoint_callbacks if isinstance(saver, OnExceptionCheckpoint)]
    if all(StoragePath.of(url).is_local for url in (*folders.values(), *urls)):
        return None
    for saver, folder in folders.items():
        urls += search.named(folder, saver.CHECKPOINT_NAME_LAST, saver.FILE_EXTENSION)
    return search.newest(urls)


def check_folders(trainer: Trainer, checkpoint_format: str) -> None:
    """On rank 0, before training."""
    savers = [saver for saver in model_checkpoints(trainer) if saver.save_top_k or saver.save_last]
    folders = [folder_of(saver, trainer) for saver in savers]
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
        folders.append(trainer.default_root_dir)
    for folder in dict.fromkeys(folders):
        check_can_rename(StoragePath.of(folder), as_folder=checkpoint_format == "sharded")
    if trainer.ckpt_path is not None:
        _name_forgotten(trainer, savers)


def _name_forgotten(trainer: Trainer, savers: list[ModelCheckpoint]) -> None:
    """A kill between two saves leaves one that the resumed callback never heard of. It may be the best, so it stays."""
    known = [trainer.ckpt_path, *(path for saver in savers for path in (saver.best_model_path, *saver.best_k_models))]
    names = {os.path.basename(path) for path in known if path}
    if any(saver.save_top_k < 0 for saver in savers):
        return
    for saver in savers:
        folder = folder_of(saver, trainer)
        found = map(os.path.basename, search.named(folder, "", saver.FILE_EXTENSION))
        forgotten = [name for name in found if name not in names and not name.startswith(saver.CHECKPOINT_NAME_LAST)]
        if forgotten and saver.save_top_k:
            rank_zero_info(
                f"save_top_k does not count, and will never delete, {len(forgotten)} checkpoint(s) in {folder} that"
                f" the resumed run does not know: {some(sorted(forgotten))}."
            )
