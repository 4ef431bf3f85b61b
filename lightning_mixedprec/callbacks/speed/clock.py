"""Where the time of a run goes."""

from collections.abc import Callable
from time import perf_counter

STEPS, DATA, START, VALIDATION, CHECKPOINTS = PARTS = (
    "steps",
    "waiting for data",
    "the first batches",
    "validation",
    "checkpoints",
)
# The ends of the names under which Lightning tells its profiler of them.
_ACTIONS = {"train_dataloader_next": DATA, "save_checkpoint": CHECKPOINTS}


class Clock:
    """The host's seconds in each part of the run. The innermost part that has been entered counts."""

    def __init__(self) -> None:
        self.parts, self._seconds, self._since = [START], dict.fromkeys(PARTS, 0.0), perf_counter()

    def read(self) -> dict[str, float]:
        now = perf_counter()
        self._seconds[self.parts[-1]] += now - self._since
        self._since = now
        return dict(self._seconds)

    def enter(self, part: str) -> None:
        self.read()
        self.parts.append(part)

    def leave(self, part: str) -> None:
        self.read()
        if part in self.parts:
            self.parts.remove(part)

    def on_action(self, method: Callable[[str], None], move: Callable[[str], None], name: str) -> None:
        if part := _ACTIONS.get(name.rpartition(".")[2]):
            move(part)
        method(name)
