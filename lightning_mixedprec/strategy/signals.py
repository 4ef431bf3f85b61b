"""Acting on SIGTERM and on SLURM's requeue signal between two batches, on all ranks together.

Lightning saves inside its signal handler, wherever each rank happens to be, and for SIGTERM it starts a broadcast
that no other rank expects. Here a handler only raises a flag. That rides in the step's one all-reduce, so training
pays nothing for it; after a validation or an epoch, where no step may follow soon, the ranks ask each other.
"""

import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning_mixedprec.compat.lightning import OnExceptionCheckpoint, SIGTERMException, Trainer, rank_zero_info
from lightning_mixedprec.compat.signal_connector import Handlers, hook_safe_points
from lightning_mixedprec.fsdp.rank_agreement import Flag
from lightning_mixedprec.strategy.checkpoint_folders import link_requeue_save, model_checkpoints, path_for_last

_TERMINATE, _REQUEUE = 1, 2


class Preemption:
    """Lives for one run. `poll` returns every rank's word, and saves inside `in_foreground` are whole on return."""

    def __init__(
        self,
        trainer: Trainer,
        flag: Flag,
        poll: Callable[[str, int], list[int]] | None,
        in_foreground: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._trainer, self._flag, self._poll, self._in_foreground = trainer, flag, poll, in_foreground
        self._handlers = Handlers(trainer)
        self._received: dict[int, int] = {}  # the signal's number, by what it asks for
        self._agreed = self._requeued = False
        self._step, self._batches_since_step = -1, 0

    def take_over(self) -> ExitStack:
        """Returns what undoes it."""
        self._flag.reset()
        self._flag.on_agreement = self._agree
        patches = ExitStack()
        patches.callback(self._flag.reset)
        patches.enter_context(self._handlers.replace(self._on_sigterm, self._on_requeue_signal))
        patches.enter_context(hook_safe_points(self._trainer, self._agree, self._after_batch, self._after_loop))
        return patches

    def _on_sigterm(self, number: int, frame: Any) -> None:
        if _TERMINATE not in self._received and self._trainer.strategy.launcher is not None:
            self._trainer.strategy.launcher.kill(number)
        self._received[_TERMINATE], self._flag.raised = number, True
        if self._trainer.state.fn != "fit":
            self._handlers.note_sigterm()  # Lightning lets an evaluation finish

    def _on_requeue_signal(self, number: int, frame: Any) -> None:
        if not self._requeued:  # it may reach this rank after the others have acted on it
            self._received[_REQUEUE], self._flag.raised = number, True

    def _agree(self) -> None:
        self._agreed = True

    def _after_batch(self) -> None:
        step = self._trainer.global_step
        self._batches_since_step = self._batches_since_step + 1 if step == self._step else 0
        self._step = step
        no_optimizer_steps = self._batches_since_step > self._trainer.accumulate_grad_batches
        if self._agreed or no_optimizer_steps or self._poll is None:
            self._act("ending a batch")

    def _after_loop(self) -> None:
        self._act("ending an epoch")

    def _act(self, activity: str) -> None:
        self._agreed, self._batches_since_step = False, 0
        word = sum(self._received)
        words = [word] if self._poll is None else self._poll(activity, word)
        if any(said & _REQUEUE for said in words) and not self._requeued:
            self._requeued = True
            with self._in_foreground():
                self._handlers.save_and_requeue(self._received.get(_REQUEUE, signal.SIGUSR1))
            if self._trainer.state.fn == "fit" and self._trainer.is_global_zero:
                link_requeue_save(self._trainer)
            self._received.pop(_REQUEUE, None)
            self._flag.raised = False
            if _TERMINATE in self._received:  # in this order, because the handler may run between any two lines
                self._flag.raised = True
        if any(said & _TERMINATE for said in words):
            self._handlers.note_sigterm()
            if self._trainer.state.fn == "fit":
                self._save_before_exit()
                raise SIGTERMException

    def _save_before_exit(self) -> None:
        """Under a name that `ckpt_path="last"` finds, unless a callback is about to save or the requeue has."""
        path = path_for_last(self._trainer, "sigterm")
        another_saves = any(saver.save_on_exception for saver in model_checkpoints(self._trainer)) or any(
            isinstance(callback, OnExceptionCheckpoint) for callback in self._trainer.checkpoint_callbacks
        )
        if path is None or another_saves or self._requeued:
            return
        with self._in_foreground():
            self._trainer.save_checkpoint(path, weights_only=False)
        rank_zero_info(f"Stopping on SIGTERM. The run is saved in {path}.")
