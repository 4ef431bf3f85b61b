"""Loss scales. With and without scaling a step takes the same path."""

from dataclasses import dataclass
from typing import Any

from lightning_mixedprec.stored import stored


@dataclass
@stored
class UnitScale:
    value: float = 1.0

    def update(self, overflowed: bool) -> float:
        """Adjust the scale after a step. Returns what it would be with no floor."""
        return self.value

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@stored
@dataclass
class DynamicScale(UnitScale):
    """`torch.amp.GradScaler`'s schedule and state format, on the host and with a floor."""

    value: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    # Below 1 a scale only flushes gradients to zero, and takes thousands of steps to come back.
    floor: float = 1.0
    clean_steps: int = 0

    def __post_init__(self) -> None:
        if self.value <= 0:
            raise ValueError(f"init_scale={self.value} must be above 0.")
        if self.growth_factor <= 1:
            raise ValueError(f"growth_factor={self.growth_factor} must be above 1.")
        if not 0 < self.backoff_factor < 1:
            raise ValueError(f"backoff_factor={self.backoff_factor} must be between 0 and 1.")

    def update(self, overflowed: bool) -> float:
        if overflowed:
            wanted = self.value * self.backoff_factor
            self.value, self.clean_steps = max(wanted, min(self.floor, self.value)), 0
            return wanted
        self.clean_steps += 1
        if self.clean_steps >= self.growth_interval:
            self.clean_steps = 0
            if self.value * self.growth_factor < 2.0**128:
                self.value *= self.growth_factor
        return self.value

    def state_dict(self) -> dict[str, Any]:
        return {
            "scale": self.value,
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "growth_interval": self.growth_interval,
            "_growth_tracker": self.clean_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "scale" not in state:
            return
        self.value, self.clean_steps = float(state["scale"]), int(state["_growth_tracker"])
        # A schedule that this run's arguments set wins over the saved one.
        for name in ("growth_factor", "backoff_factor", "growth_interval"):
            if getattr(self, name) == getattr(DynamicScale, name):
                setattr(self, name, state[name])
