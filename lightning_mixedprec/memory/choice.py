"""What a budget has chosen for a batch, and the lines in which it says so."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.memory.history import Size
from lightning_mixedprec.memory.profile import Layout
from lightning_mixedprec.planning.plan import format_bytes

_MOST_LINES = 6


class MemoryChoice(NamedTuple):
    """What a budget chose for a batch. The first three count blocks."""

    recomputed: int
    offloaded: int
    kept: int
    tiled: bool
    optimizer_on_host: bool
    forecast: int | None  # of this rank's peak, in bytes; None until such a batch has been measured

    @classmethod
    def of(cls, layout: Layout, places: Sequence[int], blocks: int, forecast: int | None) -> "MemoryChoice":
        """Only the blocks at `places` in the order are counted."""
        return cls(
            sum(place < layout.recomputed for place in places),
            sum(place < layout.offloaded for place in places),
            sum(place >= blocks - layout.kept for place in places),
            layout.tiled,
            layout.parked,
            forecast,
        )

    def describe(self, blocks: int) -> str:
        parts = [f"recompute {self.recomputed} of {blocks} blocks" if self.recomputed else "recompute no block"]
        parts += ["run them in tiles"] * self.tiled
        parts += [f"offload the inputs of {self.offloaded}"] * (self.offloaded > 0)
        parts += [f"keep the working copies of {self.kept}"] * (self.kept > 0)
        parts += ["keep the optimizer's state on the host between updates"] * self.optimizer_on_host
        return ", ".join(parts)


class Announcer:
    """Prints each of the first few layouts once with a bound, and once with a measured forecast."""

    def __init__(self, total: int, has_choice: bool, describe_tiles: Callable[[], str]) -> None:
        self._total, self._has_choice, self._describe_tiles = total, has_choice, describe_tiles
        self._printed: set[tuple[Layout, bool]] = set()

    def tell(self, choice: MemoryChoice, layout: Layout, size: Size, blocks: int, is_exact: bool) -> None:
        if choice.forecast is None or (layout, is_exact) in self._printed or len(self._printed) >= _MOST_LINES:
            return
        self._printed.add((layout, is_exact))
        chosen = f"to {choice.describe(blocks)}" if self._has_choice else "nothing"
        peak = f"{'' if is_exact else 'at most '}{format_bytes(choice.forecast)}"
        rank_zero_info(
            f"The memory_budget of {format_bytes(self._total)} chose {chosen} for {size}. It forecasts a peak "
            f"of {peak}. {self._describe_tiles() if layout.tiled else ''}".rstrip()
        )
