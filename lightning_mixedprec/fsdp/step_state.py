"""Where a step stands. `Runtime` moves it on, and the others read it."""

from enum import Enum, auto
from typing import Any


class Caller(Enum):
    """Whose code is using the model."""

    NONE = auto()
    TRAINING_STEP = auto()
    EVALUATION_STEP = auto()
    DIRECT_CALL = auto()  # a module call from anywhere else, such as a hook


class Phase(Enum):
    IDLE = auto()
    BEFORE_FORWARD = auto()  # a step's code runs, and has not used the model since it began or since its backward pass
    FORWARD = auto()
    BACKWARD = auto()  # the plugin's
    USER_BACKWARD = auto()  # see Note [A user's backward pass]
    FINALIZING = auto()  # a backward pass has ended, and the groups that it left are being reduced
    FAILED = auto()  # cleaning up after an error


class Microbatch(Enum):
    """What a micro-batch does within its accumulation window."""

    REDUCING = auto()
    HOLDING_BACK = auto()  # its gradients, which the last batch reduces
    LAST_BATCH = auto()


_BACKWARD_PHASES = (Phase.BACKWARD, Phase.USER_BACKWARD, Phase.FINALIZING)
_GATHERING_PHASES = (Phase.BEFORE_FORWARD, Phase.FORWARD, Phase.USER_BACKWARD)


class StepState:
    def __init__(self) -> None:
        self.phase, self.caller = Phase.IDLE, Caller.NONE
        self.depth = 0  # of module calls; only the outermost has work to do
        self.held: set[Any] = set()  # groups that stay gathered until the plugin's backward pass has ended

    @property
    def can_gather(self) -> bool:
        """Whether a use of a shard gathers it. See Note [Gather on use]."""
        return self.caller is not Caller.NONE and self.phase in _GATHERING_PHASES

    @property
    def in_backward(self) -> bool:
        return self.phase in _BACKWARD_PHASES

    @property
    def in_step_code(self) -> bool:
        """Whether the code that runs is outside every module call and backward pass."""
        return self.depth == 0 and not self.in_backward
