"""Lightning's signal handlers, and the points of its loops at which a whole run can be saved."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_mixedprec.compat.patch import MethodPatch, Patch, do_nothing
from lightning_mixedprec.compat.versions import require

Handler = Callable[[int, Any], None]


class Handlers:
    def __init__(self, trainer: Any) -> None:
        self._connector = trainer._signal_connector
        require(self._connector, "_sigterm_notifier_fn", "_slurm_sigusr_handler_fn", "received_sigterm")
        self._save_and_requeue = self._connector._slurm_sigusr_handler_fn

    def replace(self, on_sigterm: Handler, on_requeue_signal: Handler) -> ExitStack:
        """Before Lightning registers them. Returns what undoes it."""
        patches = ExitStack()
        patches.enter_context(Patch(self._connector, "_sigterm_notifier_fn", on_sigterm))
        patches.enter_context(Patch(self._connector, "_slurm_sigusr_handler_fn", on_requeue_signal))
        return patches

    def note_sigterm(self) -> None:
        self._connector.received_sigterm = True

    def save_and_requeue(self, number: int) -> None:
        self._save_and_requeue(number, None)


def hook_safe_points(
    trainer: Any, after_validation: Callable[[], None], after_batch: Callable[[], None], at_end: Callable[[], None]
) -> ExitStack:
    """`after_batch` follows all that belongs to a batch, unless the epoch ends. `at_end` follows an epoch or a run."""
    loop = trainer.fit_loop.epoch_loop
    require(loop, "_broadcast_sigterm_tensor", "_is_training_done")
    patches = ExitStack()
    patches.enter_context(Patch(loop, "_broadcast_sigterm_tensor", do_nothing))
    patches.enter_context(MethodPatch(loop.val_loop, "run", _then, after_validation))
    patches.enter_context(MethodPatch(loop, "on_advance_end", _then_within_epoch, loop, after_batch))
    patches.enter_context(MethodPatch(trainer.fit_loop, "on_advance_end", _then, at_end))
    patches.enter_context(MethodPatch(trainer, "_run_stage", _then, at_end))
    return patches


def _then(method: Callable[[], Any], hook: Callable[[], None]) -> Any:
    result = method()
    hook()
    return result


def _then_within_epoch(method: Callable[[Any], None], loop: Any, hook: Callable[[], None], fetcher: Any) -> None:
    method(fetcher)
    if not loop._is_training_done:
        hook()
