"""One rank's wish to stop, which the others learn of in the step's all-reduce."""

from collections.abc import Callable


class StopFlag:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.raised = False  # on this rank
        self.on_agreement: Callable[[], None] = lambda: None
