"""What one measured step says of the same step in any other layout.

Note [Forecasts]
    A step is cut into segments where a block's forward pass begins and ends, and where its backward pass begins. A
    block that is not recomputed adds what autograd saves in it to the segments between the last two, and so do an input
    that stays on the device and a working copy that is kept. Where a measurement cannot tell, the forecast errs high.
    The layout that it leads to is then measured in turn, until the choice stands.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# The backward pass of a module that runs whole needs this many times what the module saved.
_WHOLE_BACKWARD = 1.5


class Layout(NamedTuple):
    """Blocks are recomputed and offloaded from the start of one order, and keep their copies from its end."""

    kept: int = 0  # blocks whose working copies stay from the forward to the backward pass
    recomputed: int = 0
    tiled: bool = False
    offloaded: int = 0
    parked: bool = False  # the optimizers' state waits on the host for the update


def ladder(blocks: int, keeps: bool, recomputes: bool, has_host: bool, parks: bool) -> list[Layout]:
    """From the fastest layout to the smallest."""
    rungs = [Layout(kept=count) for count in range(blocks * keeps, -1, -1)]
    if recomputes and blocks:
        rungs += [Layout(recomputed=count + 1) for count in range(blocks)]
        rungs += [Layout(0, blocks, True, count) for count in range(blocks * has_host + 1)]
    return [*rungs, rungs[-1]._replace(parked=True)] if has_host and parks else rungs


@dataclass
class Call:
    """One call of a block with gradients, as it was measured. Sizes are in bytes, and places are segments."""

    block: int
    inputs: int  # that offloading would move
    recomputed: bool = True
    tiled: bool = False
    offloaded: bool = False
    has_copy: bool = False
    copy: int = 0  # of the weights, when gathered
    saved: int = 0  # by autograd, beside inputs and weights
    hidden: int = 0  # that it would have saved but for tiles
    unsaved: int = 0  # of the inputs
    start: int = 0
    end: int = 0
    backward: int | None = None
    has_graph: bool = False  # its backward pass made one, which holds what it saved to the end


@dataclass
class Profile:
    """`peaks` are those of the segments, above the level at the start: a row for what is used, and one for held."""

    peaks: np.ndarray
    calls: list[Call]
    unseen: int = 0  # what blocks that did not run with gradients would add, though recomputed
    idle: frozenset[int] = frozenset()  # blocks that ran without, so that nothing says what they would save

    def forecasts(self, layouts: Sequence[Layout], order: Sequence[int]) -> np.ndarray:
        """The peak in each layout, in the same two rows. See Note [Forecasts]."""
        places = np.argsort(order)[[call.block for call in self.calls]] if self.calls else np.zeros(0)
        kept, recomputed, tiled, offloaded, _ = np.array(layouts, dtype=np.int64).T[:, :, None]
        changes = self._changes(places < recomputed, tiled > 0, places < offloaded, places >= len(order) - kept)
        return (self.peaks[:, None] + changes).max(-1) + self.unseen

    def best_order(self, blocks: int) -> list[int]:
        """Each block in turn is the one whose recomputation lowers the peak most, or else frees most or runs first."""
        owners, never = np.array([call.block for call in self.calls]), np.zeros((1, 1), dtype=bool)
        line = self.peaks[0] + self._changes(never, never, never, never)[0]
        gains = line - self.peaks[0] - self._changes(np.arange(blocks)[:, None] == owners, never, never, never)
        left, order, slack = list(range(blocks)), [], 1e-3 * line.max()
        while left:
            peaks = (line - gains[left]).max(1)
            order.append(left.pop(int(np.argmax(np.where(peaks <= peaks.min() + slack, gains[left].sum(1), -np.inf)))))
            line = line - gains[order[-1]]
        return order

    def _changes(
        self, recomputed: np.ndarray, tiled: np.ndarray, offloaded: np.ndarray, kept: np.ndarray
    ) -> np.ndarray:
        """To each segment under each layout. The arguments have a row for each layout, and a column for each call."""

        def column(name: str) -> np.ndarray:
            return np.array([getattr(call, name) or 0 for call in self.calls], dtype=np.int64)

        def switched(name: str, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return wanted & (column(name) == 0), ~wanted & (column(name) > 0)

        segments = np.arange(self.peaks.shape[1])
        start, end, backward = (column(name)[:, None] for name in ("start", "end", "backward"))
        is_freed = (backward > 0) & (column("has_graph")[:, None] == 0)
        reached = is_freed & (segments >= end) & (segments < backward)
        waiting = np.where(is_freed, reached, segments >= end)
        before_prefetch = reached & (segments < backward - 1)
        own = (segments == start) | ((segments == backward) & (backward > 0))

        (dropped, spared), (moved, stays) = switched("recomputed", recomputed), switched("offloaded", offloaded)
        (gathered, freed), (_, whole) = switched("has_copy", kept), switched("tiled", tiled)
        saved, inputs, copy = column("saved") + column("hidden"), column("inputs"), column("copy")
        return (
            (spared * saved + dropped * column("unsaved") + stays * inputs + gathered * copy) @ (1.0 * waiting)
            - (dropped * saved) @ (1.0 * reached)
            - (moved * inputs + freed * copy) @ (1.0 * before_prefetch)
            + (whole * column("hidden") * _WHOLE_BACKWARD + dropped * inputs) @ (1.0 * own)
        )
