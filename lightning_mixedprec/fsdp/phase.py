"""Where a step stands. `Runtime` owns one of each, and the groups only read them."""

from enum import Enum, auto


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


class Window(Enum):
    """What a micro-batch does within its accumulation window."""

    REDUCING = auto()
    HOLDING_BACK = auto()  # its gradients, which the last batch reduces
    LAST_BATCH = auto()
