"""Resuming at the same batch with the same random numbers.

Lightning restores neither. After a mid-epoch save it starts the loader from the top, and it makes the loader's
iterator, which draws a seed, at another moment than an unbroken run does. So we note the generators' states when an
epoch's iterator is made and when its first batch is asked for, and go through the same motions on a resume.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

from lightning_mixedprec.checkpoint.resume import plateau, randomness
from lightning_mixedprec.compat import fit_loop
from lightning_mixedprec.compat.lightning import Trainer, rank_zero_info, rank_zero_warn
from lightning_mixedprec.distributed.rank_group import RankGroup

# Workers have generators of their own, which only loading the same batches again can bring to the same state.
_MOST_BATCHES_RELOADED = 1000
_FIXED_ORDERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.DistributedSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


class Position:
    """Follows one rank through `fit`."""

    def __init__(self) -> None:
        self._new_loaders: list[Any] = []
        self._at_iter: dict[str, Any] | None = None
        self._epoch: dict[str, Any] | None = None
        self._resuming: dict[str, Any] | None = None
        self._plateau: dict[str, Any] | None = None
        self._undo: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Position, ()

    def saw_loader(self, loader: Any, device: torch.device) -> None:
        """Lightning is about to make the first iterator of a training loader."""
        self._new_loaders.append(loader)
        self._at_iter = randomness.capture(device, self._new_loaders)

    def capture(self, trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """This rank's own state. Lightning would keep only rank 0's for the loaders and the data module."""
        if self._resuming is not None:
            return {**self._resuming, "plateau": self._plateau}
        loaders, device = fit_loop.train_loaders(trainer), trainer.strategy.root_device
        datamodule = type(trainer.datamodule).__qualname__  # type: ignore[attr-defined]
        stage = self._stage(trainer)
        skipped = fit_loop.validation_due(trainer) if stage == "over" else []
        state = {
            "rng": randomness.capture(device, loaders),
            "epoch": self._epoch and self._epoch["number"],
            "stage": stage,
            "skipped_seeds": randomness.seeds_drawn_by(skipped),
            "skips_validation": bool(skipped),
            "loaders": _loop_state(checkpoint).get("combined_loader"),
            "datamodule": {datamodule: checkpoint[datamodule]} if datamodule in checkpoint else {},
            "replay": None,
            "plateau": self._plateau_state(trainer, stage),
        }
        # A data module with state may do its own skipping.
        if stage == "running" and not state["datamodule"] and all(map(_has_fixed_order, loaders)):
            state["replay"] = self._epoch if self._epoch and self._epoch["at_iter"] else None
        return state

    def _stage(self, trainer: Trainer) -> str | None:
        """The epoch has batches left, is validating after its last one, or has nothing left that a resume would do."""
        if self._epoch is None:
            return None
        batches = trainer.fit_loop.epoch_loop.batch_progress
        if batches.current.ready < trainer.num_training_batches and not batches.is_last_batch:
            return "running"
        in_batch_end = batches.total.completed < batches.total.processed  # type: ignore[attr-defined]
        return "over" if in_batch_end or _epochs_done(trainer) > self._epoch["number"] else "validating"

    def _plateau_state(self, trainer: Trainer, stage: str | None) -> dict[str, Any] | None:
        completed = trainer.fit_loop.epoch_progress.current.completed
        if self._epoch is None or stage == "running" or completed > self._epoch["number"]:
            return plateau.capture(trainer, None, False)
        epoch = self._epoch["number"]
        return plateau.capture(trainer, epoch, stage == "validating" or _epochs_done(trainer) > epoch)

    def expect(self, checkpoint: dict[str, Any], ranks: list[dict[str, Any]], rank_group: RankGroup) -> None:
        """Put this rank's own state into `checkpoint`, and keep the rest for the start of training."""
        first, loop = ranks[0], checkpoint.get("loops", {}).get("fit_loop")
        if loop and first["stage"] == "over" and first["loaders"] is None:
            fit_loop.place_between_epochs(loop, first["epoch"] + 1)
        self._plateau = ranks[rank_group.rank if len(ranks) == rank_group.size else 0].get("plateau")
        if loop and first["replay"]:
            fit_loop.place_within_epoch(loop, first["epoch"])
        if len(ranks) != rank_group.size:
            rank_zero_info(
                f"The checkpoint was saved on {len(ranks)} rank(s) and resumes on {rank_group.size}, so random"
                " numbers and the order of data start afresh."
            )
            return
        own = self._resuming = ranks[rank_group.rank]
        if own.get("skips_validation"):
            rank_zero_info(
                "Lightning skips the validation that was to follow this checkpoint. If it draws random numbers, this"
                " run's will differ from an unbroken run's."
            )
        checkpoint.update(own["datamodule"])
        if own["loaders"] is not None:
            _loop_state(checkpoint)["combined_loader"] = own["loaders"]

    def start(self, trainer: Trainer) -> None:
        device = trainer.strategy.root_device
        if self._resuming is not None:
            randomness.restore(self._resuming["rng"], device, fit_loop.train_loaders(trainer))
            randomness.draw_seeds(self._resuming["skipped_seeds"])
        if self._plateau is not None:
            plateau.restore(trainer, self._plateau)
            self._plateau = {**self._plateau, "ending_epoch": None}
        self._new_loaders, self._epoch = [], None
        if self._undo is not None:  # a tuner trains before the run does
            self._undo()
        self._undo = fit_loop.around_epoch_start(trainer, lambda *args: self._start_epoch(trainer, *args)).undo

    def stop(self) -> None:
        if self._undo is not None:
            self._undo()
        self._undo, self._resuming, self._new_loaders, self._plateau = None, None, [], None

    def _start_epoch(self, trainer: Trainer, start: Callable[[], None], fetcher: Any) -> None:
        loaders, device = fit_loop.train_loaders(trainer), trainer.strategy.root_device
        saved, self._resuming = self._resuming, None
        reloaded, self._new_loaders = bool(self._new_loaders), []
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        has_batches = done < trainer.num_training_batches and not trainer.is_last_batch
        if self._plateau is not None and has_batches:
            fit_loop.stop_restarting(trainer)
        self._plateau = None
        replay = saved and saved["replay"]
        if replay and replay["lengths"] == _lengths(loaders):
            self._replay(replay, fetcher, loaders, done, device)
            self._epoch = replay
            start()
            return
        if saved and saved["stage"] == "running" and done and saved["loaders"] is None and not saved["datamodule"]:
            rank_zero_warn(
                f"The checkpoint was saved {done} batches into an epoch, and this training loader cannot be brought"
                " back to that batch, so it starts from its first. Give it state_dict and load_state_dict methods."
            )
        if done:
            self._at_iter = None
        elif trainer.current_epoch > 0 and (saved or fit_loop.will_make_iterator(trainer)):
            every = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
            if saved and every and trainer.current_epoch % every == 0 and not reloaded:
                randomness.draw_seeds(randomness.seeds_drawn_by(loaders))
            self._at_iter = randomness.capture(device, loaders)
            if saved and any(hasattr(loader, "load_state_dict") for loader in loaders):
                randomness.draw_seeds(randomness.seeds_drawn_by(loaders))
            elif saved:
                iter(fetcher)
        start()
        self._epoch = {
            "number": _epochs_done(trainer),
            "lengths": _lengths(loaders),
            "at_iter": self._at_iter,
            "at_first_batch": randomness.capture(device, loaders),
        }

    @staticmethod
    def _replay(epoch: dict[str, Any], fetcher: Any, loaders: list[Any], done: int, device: torch.device) -> None:
        now = randomness.capture(device, loaders)
        has_workers = any(loader.num_workers for loader in loaders)
        # One batch is always loaded, because a shuffling sampler draws its seed only then.
        loaded = done if (has_workers and done <= _MOST_BATCHES_RELOADED) or len(loaders) > 1 else min(done, 1)
        if done:
            rank_zero_info(f"Moving the training loader past the {done} batches that this epoch has had.")
        randomness.restore(epoch["at_iter"], device, loaders)
        fit_loop.restart_after(fetcher, loaders, done - loaded)
        randomness.restore(epoch["at_first_batch"], device, loaders)
        fit_loop.discard(fetcher, loaded)
        randomness.restore(now, device, loaders)


def _epochs_done(trainer: Trainer) -> int:
    """Unlike `current_epoch`, this has moved on by `on_train_epoch_end`."""
    return trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]


def _loop_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})


def _lengths(loaders: list[Any]) -> list[int | None]:
    return [len(loader) if _has_fixed_order(loader) else None for loader in loaders]


def _has_fixed_order(loader: Any) -> bool:
    """Whether seeds alone decide the batches, so that nobody else can have arranged to skip some."""
    if not isinstance(loader, data.DataLoader) or hasattr(loader, "load_state_dict"):
        return False
    is_plain = type(loader.batch_sampler) in (data.BatchSampler, type(None))
    return is_plain and type(randomness.sampler_of(loader)) in _FIXED_ORDERS
