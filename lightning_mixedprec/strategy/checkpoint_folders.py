"""The folders that a Trainer's checkpoint callbacks save to: checking them, and finding the last checkpoint there."""

import os

from lightning_mixedprec.checkpoint.resume import search
from lightning_mixedprec.checkpoint.storage import links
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


def path_for_last(trainer: Trainer, cause: str) -> str | None:
    """One that `ckpt_path="last"` finds, if the run has a `ModelCheckpoint`."""
    savers = model_checkpoints(trainer)
    if not savers:
        return None
    saver = next((saver for saver in savers if saver.save_last), savers[0])
    return f"{folder_of(saver, trainer)}/{saver.CHECKPOINT_NAME_LAST}-{cause}{saver.FILE_EXTENSION}"


def link_requeue_save(trainer: Trainer) -> None:
    """On rank 0. "last" does not search `default_root_dir`, and must not: other runs may have saved there."""
    root, path = trainer.default_root_dir, path_for_last(trainer, "requeue")
    number = search.highest_number(root, "hpc_ckpt_")
    if path is None or number is None:
        return
    link, saved = StoragePath.of(path), StoragePath.of(root) / f"hpc_ckpt_{number}.ckpt"
    if link.is_local and saved.is_local:
        links.point(link, saved)
    else:
        link.fs.makedirs(link.parent.path, exist_ok=True)
        link.fs.pipe_file(f"{link.path}.note", str(saved).encode())


def take_over_search(strategy: type) -> None:
    find_checkpoints_with(strategy, _newest_save, search.highest_number)


def _newest_save(trainer: Trainer, asked_for: str | None) -> str | None:
    """For "last", and for a job that SLURM has started again. Lightning would take some kinds of save over newer ones.

    On an object store it also drops the protocol from what it finds, and asks for a folder's time, which is not kept.
    """
    root, under_slurm = trainer.default_root_dir, SLURMEnvironment.detect()
    number = search.highest_number(root, "hpc_ckpt_") if under_slurm else None
    if asked_for is None and number is None and not (under_slurm and os.environ.get("SLURM_RESTART_COUNT")):
        return None
    folders = {saver: folder_of(saver, trainer) for saver in model_checkpoints(trainer)}
    urls = [saver.ckpt_path for saver in trainer.checkpoint_callbacks if isinstance(saver, OnExceptionCheckpoint)]
    for saver, folder in folders.items():
        urls += search.named(folder, saver.CHECKPOINT_NAME_LAST, saver.FILE_EXTENSION)
    # "last" must not find another run's save in `default_root_dir`, so it needs a link to it, or a note on a store.
    if number is not None and (asked_for is None or _has_requeue_note(trainer)):
        urls.append(f"{root.rstrip('/')}/hpc_ckpt_{number}.ckpt")
    newest = search.newest(urls)
    after_a_stop = newest is not None and any(
        cause in os.path.basename(newest) for cause in ("-sigterm", "-requeue", "hpc_ckpt_")
    )
    if asked_for is None or after_a_stop:  # the run may have gone on from there, and saved under other names
        for saver, folder in folders.items():
            urls += [] if saver.save_weights_only else search.named(folder, "", saver.FILE_EXTENSION)
    return search.newest(urls)


def _has_requeue_note(trainer: Trainer) -> bool:
    path = path_for_last(trainer, "requeue")
    return path is not None and StoragePath.of(f"{path}.note").is_file()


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
