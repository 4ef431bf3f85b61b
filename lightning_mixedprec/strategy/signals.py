"""Ending a run on SIGTERM with no collective of its own.

Before every batch Lightning broadcasts a flag and reads it back, which on a GPU makes the host wait, and its signal
handler starts a broadcast that no other rank expects. Here the flag rides in the step's one all-reduce instead.
"""

from contextlib import ExitStack
from typing import Any

from lightning_mixedprec.compat.lightning import SIGTERMException, Trainer
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.distributed.stop_flag import StopFlag


def take_over_sigterm(flag: StopFlag, trainer: Trainer) -> ExitStack:
    """For one `fit`. Returns what undoes it."""
    signals, loop = trainer._signal_connector, trainer.fit_loop.epoch_loop
    flag.raised, waited = False, 0

    def stop() -> None:
        signals.received_sigterm = True

    def on_signal(number: int, _: Any) -> None:
        if not flag.raised and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(number)
        flag.raised = True
        if not trainer.training:
            stop()

    def before_batch() -> None:
        nonlocal waited
        waited += flag.raised
        if waited > trainer.accumulate_grad_batches + 1:  # no optimizer is stepping
            raise SIGTERMException

    flag.on_agreement = stop
    patches = ExitStack()
    patches.callback(flag.reset)
    patches.enter_context(Patch(signals, "_sigterm_notifier_fn", on_signal))
    patches.enter_context(Patch(loop, "_broadcast_sigterm_tensor", before_batch))
    return patches
