"""The parts of Lightning's fit loop and torch's DataLoader that an exact resume needs, and that have no hook."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from torch.utils.data import DataLoader

from lightning_mixedprec.compat.lightning import (
    _SUPPORTED_MODES,
    DistributedSamplerWrapper,
    _DataFetcher,
    _PrefetchDataFetcher,
    sized_len,
)
from lightning_mixedprec.compat.patch import MethodPatch, Patch, do_nothing
from lightning_mixedprec.compat.versions import require


def train_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def complete_batch(state: dict[str, Any]) -> bool:
    """Edit a fit loop's state dict. True if it was saved in `on_train_batch_end`, before what follows that batch."""
    batches = state["epoch_loop.batch_progress"]
    if (
        batches["total"]["completed"] == batches["total"]["processed"]
        or batches["total"]["ready"] > batches["total"]["processed"]
    ):
        return False
    for counts in (batches["total"], batches["current"]):
        counts["completed"] = counts["processed"]
    return True


def end_batch(trainer: Any, fetcher: Any) -> None:
    """What follows `on_train_batch_end`: a validation, if one is due, and the plateau schedulers' step."""
    loop = trainer.fit_loop.epoch_loop
    loop.restarting = False
    stop_restarting(trainer)
    loop.on_advance_end(fetcher)


def place_within_epoch(state: dict[str, Any], epoch: int) -> None:
    """Edit a fit loop's state dict. Lightning counts an epoch that `max_steps` cut short as finished."""
    for counts in state["epoch_progress"].values():
        counts.update(ready=epoch + 1, started=epoch + 1, processed=epoch, completed=epoch)
    state["epoch_loop.batch_progress"]["is_last_batch"] = False  # a save inside that batch leaves it to be done


def place_between_epochs(state: dict[str, Any], next_epoch: int) -> None:
    """Edit a fit loop's state dict so that it resumes at the very start of `next_epoch`.

    From a save at the end of an epoch, Lightning would skip the next one's start hooks or, under `max_steps`, its
    number, which seeds the shuffle.
    """
    for counts in state["epoch_progress"].values():
        counts.update(dict.fromkeys(counts, next_epoch))
    batches = state["epoch_loop.batch_progress"]
    batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)


def hook_epochs(
    trainer: Any,
    before_epoch: Callable[[], None],
    around_start: Callable[[Any, Callable[[], None], Any], None],
    before_fetch: Callable[[Any], None],
) -> contextlib.ExitStack:
    """`around_start(trainer, start, fetcher)` is called where an epoch makes its iterator."""

    def on_advance_start(method: Callable[[], None]) -> None:
        before_epoch()
        method()

    def on_run_start(method: Callable[[Any], None], fetcher: Any) -> None:
        around_start(trainer, lambda: method(fetcher), fetcher)

    def on_before_fetch(method: Callable[[], None]) -> None:
        before_fetch(trainer)
        method()

    patches = contextlib.ExitStack()
    patches.enter_context(MethodPatch(trainer.fit_loop, "on_advance_start", on_advance_start))
    patches.enter_context(MethodPatch(trainer.fit_loop.epoch_loop, "on_run_start", on_run_start))
    patches.enter_context(MethodPatch(trainer.fit_loop.epoch_loop, "_on_before_fetch", on_before_fetch))
    return patches


def hook_batches(trainer: Any, around: Callable[[Callable[[Any], None], Any], None]) -> Patch:
    """`around(run, fetcher)` is called for each training batch, before that is fetched."""
    return MethodPatch(trainer.fit_loop.epoch_loop, "advance", around)


def leave_streams_unread(trainer: Any, wanted: Callable[[], bool]) -> Patch:
    """Set-up makes an iterator and reads a batch, which a source that reading uses up would not give again."""

    def begin(fetcher: Any) -> Any:
        combined = fetcher.combined_loader
        if not (_has_stream(fetcher) and wanted()):
            return stock(fetcher)
        combined._iterator = _SUPPORTED_MODES[combined._mode]["iterator"](combined.flattened, combined._limits)
        fetcher.reset()
        return fetcher

    def setup_data(method: Callable[[], None]) -> None:
        with Patch(_PrefetchDataFetcher, "__iter__", begin):
            method()

    stock = _PrefetchDataFetcher.__iter__
    return MethodPatch(trainer.fit_loop, "setup_data", setup_data)


def after_fit_loop(trainer: Any, hook: Callable[[], None]) -> Patch:
    """Unlike `on_train_end`, this is also called when there was nothing left to train."""

    def run(method: Callable[[], None]) -> None:
        method()
        hook()

    return MethodPatch(trainer.fit_loop, "run", run)


def batches_in_epoch(trainer: Any) -> Any:
    """The counts `ready`, `started`, `processed` and `completed`."""
    return trainer.fit_loop.epoch_loop.batch_progress.current


def steps_in_epoch(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.current.completed


def set_batches_done(trainer: Any, count: int) -> None:
    counts = batches_in_epoch(trainer)
    counts.ready = counts.started = counts.processed = counts.completed = count


def end_epoch_at(trainer: Any, fetcher: Any, count: int) -> contextlib.ExitStack:
    """Make batch `count` the last, with the step and the validation that follow it. Returns what undoes that."""
    require(trainer.fit_loop, "max_batches")
    patches = contextlib.ExitStack()
    if trainer.val_check_batch == trainer.fit_loop.max_batches and trainer.check_val_every_n_epoch is not None:
        patches.enter_context(Patch(trainer, "val_check_batch", max(1, count)))
    patches.enter_context(Patch(trainer.fit_loop, "max_batches", count))
    fetcher.length, fetcher.done = count, batches_in_epoch(trainer).ready >= count
    return patches


def loader_as_given(trainer: Any) -> Any:
    """The training loader without the sampler that Lightning adds."""
    return trainer.fit_loop._data_source.dataloader()


def leave_loader_states(trainer: Any) -> Patch:
    """Keep Lightning from loading them, so that `take_loader_states` finds them."""
    require(trainer.fit_loop, "_load_combined_loader_states", "_combined_loader_states_to_load")
    return Patch(trainer.fit_loop, "_load_combined_loader_states", do_nothing)


def take_loader_states(trainer: Any, loaders: list[Any]) -> list[tuple[Any, Any]]:
    """Each of the stateful `loaders` with its saved state, if the checkpoint has any."""
    states, trainer.fit_loop._combined_loader_states_to_load = trainer.fit_loop._combined_loader_states_to_load, []
    if states and len(states) != len(loaders):
        raise RuntimeError(
            f"The checkpoint has the state of {len(states)} training loader(s), and {len(loaders)} of this run's have"
            " load_state_dict. Resume with the same loaders."
        )
    return list(zip(loaders, states, strict=False))


def reads_stream(trainer: Any) -> bool:
    """Whether the batches come one by one from a loader with no length."""
    fetcher = trainer.fit_loop._data_fetcher
    return hasattr(fetcher, "batches") and _has_stream(fetcher)


def _has_stream(fetcher: Any) -> bool:
    return None in map(sized_len, fetcher.combined_loader.flattened)


def waiting_batches(fetcher: Any) -> list[Any]:
    """Those that it has read ahead, each with its two indices."""
    return getattr(fetcher, "batches", [])


def fetcher_of(trainer: Any) -> Any:
    return trainer.fit_loop._data_fetcher


def read_ahead(fetcher: Any, count: int) -> list[Any]:
    """The fetcher's own list of waiting batches, with `count` of them unless the stream ends first."""
    with contextlib.suppress(StopIteration):
        while len(fetcher.batches) < count and not fetcher.done:
            fetcher.batches.append(_DataFetcher.__next__(fetcher))
    return fetcher.batches


@contextlib.contextmanager
def serving(fetcher: Any, batch: Any, is_last: bool) -> Iterator[None]:
    """Meanwhile the fetcher's next batch is this one, and it reads nothing."""

    def serve() -> Any:
        fetcher.done = is_last
        return batch

    has_ended, kind = fetcher.done, type(fetcher)
    fetcher.__class__ = _serving_class(kind)  # type: ignore[arg-type]
    try:
        with Patch(fetcher, "serve", serve):
            yield
    finally:
        fetcher.__class__, fetcher.done = kind, has_ended


@cache
def _serving_class(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__next__": lambda fetcher: fetcher.serve()})


def take_batch(fetcher: Any) -> Any:
    """None at the end."""
    return waiting.pop(0) if (waiting := waiting_batches(fetcher)) else next(fetcher.iterator, None)


def give_back(fetcher: Any, batches: list[Any]) -> None:
    if fetcher.length is None and hasattr(fetcher, "batches"):
        fetcher.batches[:0] = batches
    else:
        fetcher.iterator = itertools.chain(batches, fetcher.iterator)


def count_as_read(fetcher: Any) -> None:
    """After `take_batch` and `give_back`. Lightning adds the batches that the epoch has had."""
    if fetcher.length is None and hasattr(fetcher, "batches"):
        fetcher.done = False
        fetcher.fetched = len(read_ahead(fetcher, 1))


def drawing_as_before(fetcher: Any, samplers: list[Any], rewind: Callable[[], None] | None) -> contextlib.ExitStack:
    """Lightning's wrapper hides a sampler's state from its loader, and draws anew whenever it is iterated.

    So it draws once, from the generators that `rewind` restores, and keeps that until the result is closed.
    """
    wrappers = [sampler for sampler in samplers if isinstance(sampler, DistributedSamplerWrapper)]
    patches = contextlib.ExitStack()
    if wrappers and rewind is not None:
        rewind()
        iter(fetcher)
        for wrapper in wrappers:
            patches.enter_context(Patch(wrapper.dataset, "reset", do_nothing))
    return patches


def stop_workers(fetcher: Any) -> None:
    """Persistent ones too, so that the next iterator starts its own."""
    fetcher.combined_loader.reset()


def will_make_iterator(trainer: Any) -> bool:
    """Whether a later epoch that is starting makes its own iterator, and does not use the one from set-up."""
    return not trainer.fit_loop.is_resuming and not trainer.fit_loop.epoch_loop.restarting


def restart_after(fetcher: Any, loaders: list[DataLoader], unloaded: int) -> None:
    """Make a new iterator that passes over its first `unloaded` batches without loading them."""
    with contextlib.ExitStack() as stack:
        if unloaded:
            for loader in loaders:
                stack.enter_context(_first_pass(loader, lambda sampler: itertools.islice(sampler, unloaded, None)))
        iter(fetcher)


def restart_with(fetcher: Any, loader: DataLoader, batches: list[Any]) -> None:
    """Make a new iterator that loads these batches of indices."""
    with _first_pass(loader, lambda _: batches):
        iter(fetcher)


def _first_pass(loader: DataLoader, indices: Callable[[Any], Iterable[Any]]) -> contextlib.ExitStack:
    """An iterator keeps what it is made with, and that of persistent workers may exist already."""
    field = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = _OtherFirstPass(getattr(loader, field), indices)
    patches = contextlib.ExitStack()
    patches.enter_context(Patch(loader, field, sampler))
    if loader.persistent_workers and loader._iterator is not None:
        require(loader._iterator, "_index_sampler")
        patches.enter_context(Patch(loader._iterator, "_index_sampler", sampler))
    return patches


class _OtherFirstPass:
    def __init__(self, sampler: Any, indices: Callable[[Any], Iterable[Any]]) -> None:
        self.sampler = sampler
        self.indices: Callable[[Any], Iterable[Any]] | None = indices

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Any:
        # Only the first pass that is really read differs; persistent workers reuse this object for later epochs.
        indices, self.indices = self.indices, None
        yield from self.sampler if indices is None else indices(self.sampler)


def stop_restarting(trainer: Any) -> None:
    """The setter would reach the inner loops too, and under max_steps it ignores False."""
    trainer.fit_loop._restarting = False


def wrapped_sampler(wrapper: Any) -> Any:
    return getattr(wrapper.dataset, "_sampler", None)
