"""Ending a run on SIGTERM with no collective of its own.

Before every batch Lightning broadcasts a flag and reads it back, which on a GPU makes the host wait, and its signal
handler starts a broadcast that no other rank expects. Here the flag rides in the step's one all-reduce instead.
"""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException


class StopFlag:
    def __init__(self) -> None:
        self.raised = False  # on this rank
        self.on_agreement: Callable[[], None] = lambda: None

    def take_over(self, trainer: Trainer) -> Callable[[], None]:
        """For one `fit`. Returns the undo."""
        signals, loop = trainer._signal_connector, trainer.fit_loop.epoch_loop
        self.raised, waited = False, 0

        def stop() -> None:
            signals.received_sigterm = True

        def on_signal(number: int, _: Any) -> None:
            if not self.raised and trainer.strategy.launcher is not None:
                trainer.strategy.launcher.kill(number)
            self.raised = True
            if not trainer.training:
                stop()

        def before_batch() -> None:
            nonlocal waited
            waited += self.raised
            if waited > trainer.accumulate_grad_batches + 1:  # no optimizer is stepping
                raise SIGTERMException

        def undo() -> None:
            del vars(signals)["_sigterm_notifier_fn"], vars(loop)["_broadcast_sigterm_tensor"]
            self.raised, self.on_agreement = False, lambda: None

        vars(signals)["_sigterm_notifier_fn"], vars(loop)["_broadcast_sigterm_tensor"] = on_signal, before_batch
        self.on_agreement = stop
        return undo
