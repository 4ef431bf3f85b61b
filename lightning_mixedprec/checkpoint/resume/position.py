"""Resuming at the same sample with the same random numbers.

Lightning restores neither. After a mid-epoch save it starts the loader from the top, and it makes the loader's
iterator, which draws a seed, at another moment than an unbroken run does. So we note the generators' states when an
epoch's iterator is made and when its first batch is asked for, and go through the same motions on a resume.

With another layout there is no unbroken run to equal. The rest of the epoch is then regrouped (see `rest_of_epoch`).
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from lightning_mixedprec.checkpoint.resume import (
    accumulators,
    loader_state,
    plateau,
    randomness,
    reading_on,
    rest_of_epoch,
)
from lightning_mixedprec.checkpoint.resume import order as orders
from lightning_mixedprec.compat import fit_loop
from lightning_mixedprec.compat.lightning import Trainer, rank_zero_info, rank_zero_warn
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.stored import stored

# Workers have generators of their own, which only loading the same batches again can bring to the same state.
_MOST_BATCHES_RELOADED = 1000


@stored
class Position:
    """Follows one rank through `fit`."""

    def __init__(self) -> None:
        self._patches, self._until_next_epoch = ExitStack(), ExitStack()
        self._is_hooked = False
        self._forget()

    def _forget(self) -> None:
        self._new_loaders: list[Any] = []
        self._at_iter: dict[str, Any] | None = None
        self._read_ahead: dict[int, dict[str, Any]] = {}  # stateful loaders' states, by the batches read until then
        self._seeds: dict[int, int] = {}  # of the samplers that Lightning adds: the saved run's, by this run's
        # From a checkpoint, until its first epoch starts.
        self._saved: list[dict[str, Any]] = []
        self._own: dict[str, Any] | None = None  # only on the same number of ranks
        self._done = 0
        self._plateau: dict[str, Any] | None = None
        self._ends_batch = False  # it was saved before the validation and the hooks that follow its batch
        # The epoch under way.
        self._epoch: dict[str, Any] | None = None
        self._rest: rest_of_epoch.RestOfEpoch | None = None
        self._waiting: list[Any] = []  # the fetcher's list of batches that it has read ahead

    def __reduce__(self) -> tuple[Any, ...]:
        return Position, ()

    # Saving.

    def capture(self, trainer: Trainer, checkpoint: dict[str, Any], rank_group: RankGroup) -> list[dict[str, Any]]:
        """Each rank's state, on rank 0. Lightning would keep only rank 0's for the loaders and the data module."""
        if self._saved:
            return [{**state, "plateau": self._plateau} for state in self._saved]
        loaders, device = fit_loop.train_loaders(trainer), trainer.strategy.root_device
        datamodule = type(trainer.datamodule).__qualname__  # type: ignore[attr-defined]
        stage, batches = self._stage(trainer), fit_loop.batches_in_epoch(trainer)
        layout = orders.layout_of(loaders, trainer.accumulate_grad_batches)
        state = {
            "rng": randomness.capture(device, loaders),
            "epoch": self._epoch and self._epoch["number"],
            "stage": stage,
            "in_step": batches.started > batches.processed,
            "accumulators": accumulators.capture(
                trainer, self._epoch is not None and _epochs_done(trainer) == self._epoch["number"]
            ),
            "loaders": _loop_state(checkpoint).get("combined_loader"),
            "read_ahead": None,
            "datamodule": {datamodule: checkpoint[datamodule]} if datamodule in checkpoint else {},
            "replay": None,
            "plateau": self._plateau_state(trainer, stage),
            "seed": self._seeds.get(_global_seed(), _global_seed()),
            "batches": trainer.num_training_batches,
            "accumulate": trainer.accumulate_grad_batches,
            "layout": layout and asdict(layout),
        }
        if stage == "running" and self._epoch is not None:
            state["start"] = self._epoch
            if self._epoch["at_iter"] and all(map(orders.has_fixed_order, loaders)) and self._rest is None:
                state["replay"] = self._epoch
            fetcher = fit_loop.fetcher_of(trainer)
            read = batches.processed if fetcher is None else fetcher.fetched
            if before := self._read_ahead.get(min(batches.processed, read)):
                state.update(loaders=before["states"], read_ahead=before["rng"])
            waiting = fit_loop.waiting_batches(fetcher) or self._waiting
            if "checksums" in self._epoch and reading_on.is_plain(waiting):
                state["waiting"] = list(waiting)
            state.update(rest_of_epoch.describe(trainer, self._epoch, self._rest))
        return rank_group.gather(state)

    def _stage(self, trainer: Trainer) -> str | None:
        """The epoch has batches left, is validating after its last one, or has nothing left that a resume would do."""
        if self._epoch is None:
            return None
        batches, current = trainer.fit_loop.epoch_loop.batch_progress, fit_loop.batches_in_epoch(trainer)
        in_batch = current.processed < current.ready
        if in_batch or (current.ready < trainer.num_training_batches and not batches.is_last_batch):
            return "running"
        in_batch_end = batches.total.completed < batches.total.processed  # type: ignore[attr-defined]
        return "over" if in_batch_end or _epochs_done(trainer) > self._epoch["number"] else "validating"

    def _plateau_state(self, trainer: Trainer, stage: str | None) -> dict[str, Any] | None:
        completed = trainer.fit_loop.epoch_progress.current.completed
        if self._epoch is None or stage == "running" or completed > self._epoch["number"]:
            return plateau.capture(trainer, None)
        return plateau.capture(trainer, self._epoch["number"])

    # Resuming, in the order in which these are called.

    def expect(
        self, trainer: Trainer, checkpoint: dict[str, Any], ranks: list[dict[str, Any]], rank_group: RankGroup
    ) -> None:
        """Put this rank's own state into `checkpoint`, and keep the rest for the start of training."""
        first, loop = ranks[0], checkpoint.get("loops", {}).get("fit_loop")
        self._ends_batch = bool(loop) and first["stage"] is not None and fit_loop.complete_batch(loop)
        if self._ends_batch and first["stage"] == "over":
            ranks = [{**state, "stage": "validating"} for state in ranks]
        elif loop and first["stage"] == "over":
            fit_loop.place_between_epochs(loop, first["epoch"] + 1)
        elif loop and first["stage"] == "running":
            fit_loop.place_within_epoch(loop, first["epoch"])
        self._saved, self._own = ranks, ranks[rank_group.rank] if len(ranks) == rank_group.size else None
        self._plateau = (self._own or first).get("plateau")
        if self._ends_batch and self._plateau is not None:
            self._plateau = {**self._plateau, "ending_epoch": None}
        self._seeds = {_global_seed(): first["seed"]} if "seed" in first else {}
        if loop and first["loaders"] is not None:
            _loop_state(checkpoint)["combined_loader"] = (self._own or first)["loaders"]
            self._patches.enter_context(fit_loop.leave_loader_states(trainer))
        self._patches.enter_context(fit_loop.leave_streams_unread(trainer, partial(self._makes_iterator, trainer)))
        if self._own is None:
            rank_zero_info(
                f"The checkpoint was saved on {len(ranks)} rank(s) and resumes on {rank_group.size}, so random"
                " numbers start afresh."
            )
            return
        checkpoint.update(self._own["datamodule"])
        if any(state.get("in_step") for state in ranks):
            rank_zero_warn(
                "The checkpoint was saved inside a training step. That batch is repeated, with other random numbers,"
                " and whatever the step had already added to the gradients or the weights counts twice."
            )

    def _makes_iterator(self, trainer: Trainer) -> bool:
        return bool(self._saved) and not loader_state.stateful(fit_loop.train_loaders(trainer))

    def saw_loader(self, loader: Any, device: torch.device) -> None:
        """Lightning is about to make the first iterator of a training loader."""
        sampler = orders.outer_sampler(loader)
        if isinstance(sampler, DistributedSampler):
            sampler.seed = self._seeds.get(sampler.seed, sampler.seed)
        self._new_loaders.append(loader)
        self._at_iter = randomness.capture(device, self._new_loaders)

    def start(self, trainer: Trainer, in_window: bool) -> float:
        """Returns what to multiply the gradients of a saved accumulation window by: 0 if it is trained again."""
        if self._own is not None:
            randomness.restore(self._own["rng"], trainer.strategy.root_device, fit_loop.train_loaders(trainer))
        if self._plateau is not None:
            plateau.restore(trainer, self._plateau)
            self._plateau = {**self._plateau, "ending_epoch": None}
        self._new_loaders, self._epoch, self._rest = [], None, None
        if not self._is_hooked:  # a tuner trains before the run does
            hooks = (self._until_next_epoch.close, self._start_epoch, self._before_fetch)
            self._patches.enter_context(fit_loop.hook_epochs(trainer, *hooks))
            self._is_hooked = True
        if not self._saved:
            return 1
        self._done = fit_loop.batches_in_epoch(trainer).processed
        self._rest = rest_of_epoch.plan(trainer, self._saved, self._done, in_window)
        if self._rest is not None:
            return not self._rest.repeats_window
        return self._saved[0].get("accumulate", trainer.accumulate_grad_batches) / trainer.accumulate_grad_batches

    def stop(self) -> None:
        self._until_next_epoch.close()
        self._patches.close()
        kept = self._epoch, self._rest, self._read_ahead, self._seeds, self._waiting
        self._forget()
        # A save may still follow.
        self._epoch, self._rest, self._read_ahead, self._seeds, self._waiting = kept
        self._is_hooked = False

    def _before_fetch(self, trainer: Trainer) -> None:
        loaders = fit_loop.train_loaders(trainer)
        read, done = fit_loop.fetcher_of(trainer).fetched, fit_loop.batches_in_epoch(trainer).processed
        if fit_loop.reads_stream(trainer) and loader_state.stateful(loaders) and read not in self._read_ahead:
            self._read_ahead = {count: state for count, state in self._read_ahead.items() if count >= done}
            self._read_ahead[read] = loader_state.before_reading_ahead(loaders)
        # A shorter loader shuffles anew when it starts over.
        if self._epoch and len(loaders) > 1 and read and any(n and read % n == 0 for n in self._epoch["lengths"]):
            self._epoch.setdefault("at_restarts", {})[read] = randomness.capture(torch.device("cpu"), loaders)

    def _start_epoch(self, trainer: Trainer, start: Callable[[], None], fetcher: Any) -> None:
        shares = [
            state["accumulators"]
            for state in self._saved[trainer.global_rank :: trainer.world_size]
            if "accumulators" in state
        ]
        ends_batch, self._ends_batch = self._ends_batch, False
        self._place_loaders(trainer, start, fetcher)
        loaders, done = fit_loop.train_loaders(trainer), fit_loop.batches_in_epoch(trainer).ready
        self._waiting = fit_loop.waiting_batches(fetcher)
        assert self._epoch is not None
        if self._epoch["in_order"] and _needs_reading_on(loaders) and fetcher.iterator is not None:
            reading_on.note_checksums(fetcher, self._epoch.setdefault("checksums", {}), done)
        if shares:
            self._patches.enter_context(accumulators.restore(trainer, shares))
        if ends_batch and done:
            fit_loop.end_batch(trainer, fetcher)

    def _place_loaders(self, trainer: Trainer, start: Callable[[], None], fetcher: Any) -> None:
        loaders, device = fit_loop.train_loaders(trainer), trainer.strategy.root_device
        saved = self._own or next(iter(self._saved), None)
        is_exact, reloaded = self._own is not None, bool(self._new_loaders)
        # The counters are the judge, because on_load_checkpoint may have reset them.
        has_begun = saved is not None and self._done > 0
        self._saved, self._own, self._new_loaders, self._read_ahead = [], None, [], {}
        self._rest = self._rest if saved else None
        replay, starts_workers = None, trainer.current_epoch == 0 and not saved
        if saved is not None:
            now = randomness.capture(device, loaders)
            if saved["stage"] == "running":
                replay = self._go_on(trainer, saved, is_exact, fetcher)
            else:
                self._leave_pass(trainer, saved, has_begun)
            randomness.restore(now, device, loaders)
            if is_exact and not (replay and _started_workers(replay)):
                _warn_of_workers(loaders)
            has_batches = fit_loop.batches_in_epoch(trainer).ready < trainer.num_training_batches
            if self._plateau is not None and has_batches and not trainer.is_last_batch:
                fit_loop.stop_restarting(trainer)
            self._plateau = None
        # Only a loader's own state has kept it in step with the count of batches.
        lost_place = saved is not None and has_begun and not (is_exact and saved["loaders"])
        if replay is not None:
            self._epoch = {"in_order": True, **replay}
            start()
            return
        if fit_loop.batches_in_epoch(trainer).ready or self._rest is not None:
            self._at_iter = saved["start"]["at_iter"] if saved and "start" in saved and not lost_place else None
        elif trainer.current_epoch > 0 and (saved or fit_loop.will_make_iterator(trainer)):
            if saved and _is_reload_due(trainer) and not reloaded:
                randomness.draw_seeds(randomness.seeds_drawn_by(loaders))
            self._at_iter = randomness.capture(device, loaders)
            if saved:
                _make_iterator(fetcher, loaders, device)
        if fetcher.iterator is None and saved and (saved["stage"] != "validating" or not has_begun):
            iter(fetcher)  # see `leave_streams_unread`
        start()
        self._epoch = {
            "number": _epochs_done(trainer),
            "lengths": _lengths(loaders),
            "started_workers": starts_workers,
            "in_order": not lost_place,
            "at_iter": self._at_iter,
            "at_first_batch": randomness.capture(device, loaders),
        }

    def _leave_pass(self, trainer: Trainer, saved: dict[str, Any], is_validating: bool) -> None:
        """The saved epoch has no batches left, however many an epoch has now."""
        if is_validating and trainer.num_training_batches != float("inf"):
            fit_loop.set_batches_done(trainer, int(trainer.num_training_batches))
        pairs = fit_loop.take_loader_states(trainer, loader_state.stateful(fit_loop.train_loaders(trainer)))
        if saved["stage"] is not None and (is_validating or not _is_reload_due(trainer)):
            for loader, state in pairs:
                loader_state.leave_pass(loader, state)

    def _go_on(self, trainer: Trainer, saved: dict[str, Any], is_exact: bool, fetcher: Any) -> dict[str, Any] | None:
        """Bring the loaders to the middle of the epoch. Returns that epoch's record, if it is the same epoch."""
        loaders, replay, done = fit_loop.train_loaders(trainer), saved["replay"], self._done
        states = fit_loop.take_loader_states(trainer, loader_state.stateful(loaders))
        if self._rest is not None:
            self._until_next_epoch.enter_context(rest_of_epoch.carry_out(trainer, self._rest, fetcher))
            return None
        if is_exact and replay and replay["lengths"] == _lengths(loaders):
            _replay(replay, fetcher, loaders, done, trainer.strategy.root_device)
            return replay
        if is_exact and done and _needs_reading_on(loaders) and saved.get("start", {}).get("checksums"):
            return _read_on(trainer, saved, fetcher, done)
        rest_of_epoch.keep_share_of_epoch(trainer, saved, done)
        if states:
            at_iter = saved.get("start", {}).get("at_iter") if is_exact else None
            samplers = [orders.outer_sampler(loader) for loader in loaders]
            with fit_loop.drawing_as_before(fetcher, samplers, at_iter and partial(_rewind, trainer, at_iter)):
                for loader, state in states:
                    loader.load_state_dict(state)
                if is_exact and saved.get("read_ahead"):
                    randomness.restore(saved["read_ahead"], torch.device("cpu"))
                iter(fetcher)
        if done:
            _warn_of_inexact_place(trainer, saved, done, is_exact, len(states))
        return None


def _replay(epoch: dict[str, Any], fetcher: Any, loaders: list[Any], done: int, device: torch.device) -> None:
    has_workers = any(loader.num_workers for loader in loaders)
    # One batch is always loaded, because a shuffling sampler draws its seed only then.
    loaded = done if (has_workers and done <= _MOST_BATCHES_RELOADED) or len(loaders) > 1 else min(done, 1)
    if done:
        rank_zero_info(f"Moving the training loader past the {done} batches that this epoch has had.")
    if _started_workers(epoch):
        fit_loop.stop_workers(fetcher)
    randomness.restore(epoch["at_iter"], device, loaders)
    fit_loop.restart_after(fetcher, loaders, done - loaded)
    randomness.restore(epoch["at_first_batch"], device, loaders)
    for count in range(done - loaded, done):
        if count in epoch.get("at_restarts", ()):
            randomness.restore(epoch["at_restarts"][count], torch.device("cpu"), loaders)
        fit_loop.take_batch(fetcher)


def _needs_reading_on(loaders: list[Any]) -> bool:
    return not loader_state.stateful(loaders) and not all(map(orders.has_fixed_order, loaders))


def _read_on(trainer: Trainer, saved: dict[str, Any], fetcher: Any, done: int) -> dict[str, Any]:
    """Returns the epoch's record. See Note [Reading on]."""
    epoch, loaders, device = saved["start"], fit_loop.train_loaders(trainer), trainer.strategy.root_device
    if _started_workers(epoch):
        fit_loop.stop_workers(fetcher)
    if epoch["at_iter"]:
        randomness.restore(epoch["at_iter"], device, loaders)
    iter(fetcher)
    randomness.restore(epoch["at_first_batch"], device, loaders)
    rank_zero_info(f"Moving the training loader past the {done} batches that this epoch has had.")
    shows_progress = trainer.is_global_zero and trainer.progress_bar_callback is not None
    if not reading_on.read_on(fetcher, done, epoch["checksums"], shows_progress):
        fit_loop.give_back(fetcher, [tuple(item) for item in saved.get("waiting", ())])
        if not saved["datamodule"]:
            rank_zero_warn(
                "The training loader does not begin with the batch that it began this epoch with, so training goes on "
                "from where it stands. That is right for a queue, or a loader that keeps its own place. One that "
                "shuffles with no seed repeats some samples and skips others: seed it by the epoch."
            )
    fit_loop.count_as_read(fetcher)
    return epoch


def _make_iterator(fetcher: Any, loaders: list[Any], device: torch.device) -> None:
    """Persistent workers draw a seed when they start, which in an unbroken run was earlier."""
    starts_workers = fetcher.iterator is None and any(getattr(each, "persistent_workers", False) for each in loaders)
    before = randomness.capture(device, loaders)
    iter(fetcher)
    if starts_workers:
        randomness.restore(before, device, loaders)


def _rewind(trainer: Trainer, state: dict[str, Any]) -> None:
    randomness.restore(state, trainer.strategy.root_device, fit_loop.train_loaders(trainer))


def _started_workers(epoch: dict[str, Any]) -> bool:
    return epoch.get("started_workers", epoch["number"] == 0)


def _warn_of_workers(loaders: list[Any]) -> None:
    if any(getattr(loader, "persistent_workers", False) for loader in loaders):
        rank_zero_warn(
            "The training loader's persistent workers start anew. No sample is repeated or skipped, but the random"
            " numbers that they draw, as for augmentation, differ from an unbroken run's."
        )


def _warn_of_inexact_place(trainer: Trainer, saved: dict[str, Any], done: int, is_exact: bool, restored: int) -> None:
    where = f"The checkpoint was saved {done} batches into an epoch"
    if restored < len(fit_loop.train_loaders(trainer)):
        unless = " Ignore this if your data module moves it." if saved["datamodule"] else ""
        rank_zero_warn(
            f"{where}, and this training loader cannot be brought back to that batch, so it starts from its first."
            " It repeats what the epoch has had, and if it has a length it skips as much at its end. Resume on the same"
            f" number of ranks, or use one DataLoader with torch's samplers.{unless}"
        )
    elif not is_exact:
        rank_zero_warn(
            f"{where} on another number of ranks, and every rank's loader gets the state of rank 0's. Unless the"
            " loader allows for that, the rest of this epoch repeats some samples and skips others."
        )
    elif "read_ahead" not in saved and fit_loop.fetcher_of(trainer).length is None:
        rank_zero_warn(f"{where}, when Lightning had read one batch ahead in the stream. That batch is skipped.")


def _is_reload_due(trainer: Trainer) -> bool:
    every = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
    return bool(every) and trainer.current_epoch % every == 0


def _global_seed() -> int:
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def _epochs_done(trainer: Trainer) -> int:
    """Unlike `current_epoch`, this has moved on by `on_train_epoch_end`."""
    return trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]


def _loop_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})


def _lengths(loaders: list[Any]) -> list[int | None]:
    return [len(loader) if orders.has_fixed_order(loader) else None for loader in loaders]
