"""What the audit measures for each module. Steps and ranks add up."""

import math
from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from lightning_mixedprec.stored import stored

FP16_LARGEST = 65504.0
FP16_FLUSH = 2.0**-25  # at or below this, fp16 rounds to zero
NEAR_FP16_LIMIT = FP16_LARGEST / 4


@stored
@dataclass
class Span:
    """The smallest and largest finite magnitudes, zero aside."""

    low: float = math.inf
    high: float = 0.0

    def __iadd__(self, other: "Span") -> "Span":
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        return self

    @property
    def ends(self) -> tuple[float, float] | None:
        return (self.low, self.high) if self.high else None


@stored
@dataclass
class Measured:
    flops: int = 0
    fp32_flops: int = 0
    fallback_flops: int = 0  # of attention that torch ran in fp32 for want of a fused kernel
    odd_sizes: Counter[int] = field(default_factory=Counter)  # the FLOPs that each is part of
    activation_bytes: int = 0
    promoted_bytes: int = 0  # what 16 bits would have saved, here and downstream
    functions: Counter[str] = field(default_factory=Counter)
    activations: Span = field(default_factory=Span)
    narrow_activations: Span = field(default_factory=Span)  # those in 16 bits
    first_large: Span = field(default_factory=Span)  # values near fp16's limit that were made here from smaller ones
    gradients: Span = field(default_factory=Span)  # as they are in the backward pass, so scaled
    gradient_values: int = 0
    flushed_values: int = 0
    updates: float = 0
    lost_updates: float = 0
    notes: dict[str, str] = field(default_factory=dict)  # a source line or a dtype, for each kind of finding

    def __iadd__(self, other: "Measured") -> "Measured":
        for name in (each.name for each in fields(self) if each.name != "notes"):
            total: Any = getattr(self, name)
            total += getattr(other, name)
            setattr(self, name, total)
        self.notes = {**other.notes, **self.notes}
        return self

    def note(self, kind: str, text: str | None) -> None:
        if text:
            self.notes.setdefault(kind, text)
