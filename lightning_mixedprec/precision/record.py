"""What the plugin publishes of each step, so that callbacks never walk the gradients again."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


@dataclass(frozen=True)
class StepRecord:
    """What one optimizer step saw. All but `non_finite` is the same on every rank."""

    optimizer: Optimizer
    norm: float  # true and global: unscaled, before clipping
    scale: float
    skipped: bool
    wanted_scale: float  # the next scale, were there no floor
    non_finite: dict[Tensor, Tensor] = field(default_factory=dict)  # on a skip: a flag for each local gradient


@dataclass
class StepCounts:
    steps: int = 0
    skipped_steps: int = 0
    consecutive_skips: int = 0

    def add(self, skipped: bool) -> None:
        self.steps += 1
        self.skipped_steps += skipped
        self.consecutive_skips = self.consecutive_skips + 1 if skipped else 0

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state.get(name, 0) for name in asdict(self)})
