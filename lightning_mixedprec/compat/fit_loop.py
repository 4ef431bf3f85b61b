"""The parts of Lightning's fit loop and torch's DataLoader that an exact resume needs, and that have no hook."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from lightning_mixedprec.compat.patch import MethodPatch, Patch


def train_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def validation_due(trainer: Any) -> list[Any]:
    """The loaders of a validation that is to follow the batch which is just ending. A resume skips it."""
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    batches = loop.batch_progress.total
    # With a time interval the question is a collective, and no two runs are alike anyway.
    timed = getattr(trainer, "_val_check_time_interval", None) is not None
    if fetcher is None or timed or batches.completed == batches.processed or not loop._should_check_val_fx(fetcher):
        return []
    combined = loop.val_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def place_within_epoch(state: dict[str, Any], epoch: int) -> None:
    """Edit a fit loop's state dict. Lightning counts an epoch that `max_steps` cut short as finished."""
    for counts in state["epoch_progress"].values():
        counts.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)


def place_between_epochs(state: dict[str, Any], next_epoch: int) -> None:
    """Edit a fit loop's state dict so that it resumes at the very start of `next_epoch`.

    From a save at the end of an epoch, Lightning would skip the next one's start hooks or, under `max_steps`, its
    number, which seeds the shuffle.
    """
    for counts in state["epoch_progress"].values():
        counts.update(dict.fromkeys(counts, next_epoch))
    batches = state["epoch_loop.batch_progress"]
    if batches["total"]["completed"] < batches["total"]["processed"]:
        batches["total"]["completed"] += 1
        state["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def around_epoch_start(trainer: Any, around: Callable[[Callable[[], None], Any], None]) -> Patch:
    """Call `around(start, fetcher)` where an epoch makes its iterator."""

    def patched(start: Callable[[Any], None], fetcher: Any) -> None:
        around(lambda: start(fetcher), fetcher)

    return MethodPatch(trainer.fit_loop.epoch_loop, "on_run_start", patched)


def will_make_iterator(trainer: Any) -> bool:
    """Whether a later epoch that is starting makes its own iterator, and does not use the one from set-up."""
    return not trainer.fit_loop.is_resuming and not trainer.fit_loop.epoch_loop.restarting


def restart_after(fetcher: Any, loaders: list[DataLoader], unloaded: int) -> None:
    """Make a new iterator that passes over its first `unloaded` batches without loading them."""
    with contextlib.ExitStack() as stack:
        for loader in loaders if unloaded else []:
            field = "sampler" if loader.batch_sampler is None else "batch_sampler"
            # Its iterator keeps what it is made with.
            stack.enter_context(Patch(loader, field, _Skipping(getattr(loader, field), unloaded)))
        iter(fetcher)


class _Skipping:
    def __init__(self, sampler: Any, count: int) -> None:
        self.sampler, self.count = sampler, count

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Any:
        # Only the first pass that is really read skips; persistent workers reuse this object for later epochs.
        count, self.count = self.count, 0
        yield from itertools.islice(self.sampler, count, None)


def discard(fetcher: Any, count: int) -> None:
    for _ in range(count):
        next(fetcher.iterator)


def stop_restarting(trainer: Any) -> None:
    """The setter would reach the inner loops too, and under max_steps it ignores False."""
    trainer.fit_loop._restarting = False


def wrapped_sampler(wrapper: Any) -> Any:
    return getattr(wrapper.dataset, "_sampler", None)
