"""A rank's numbered list of the collectives that it has started, and how two such lists differ.

Two different entries at one number mean that the ranks have diverged. A shorter list means only that a rank is slow.
"""

import json
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lightning_mixedprec.core.names import some

RESIDENT_ADVICE = (
    "In resident mode, FSDP2Strategy(reshard_after_forward=False), ranks may run different blocks and generate "
    "different lengths, at the cost of one whole working copy."
)
DIVERGED_ADVICE = (
    "Every rank must run the same blocks in the same order, because a block's weights are gathered from all of them. "
    f"No update was made from this step.\n{RESIDENT_ADVICE} Or make the choice the same on all ranks, or leave the "
    "modules that only some run out of FSDP2Strategy(blocks=...). In either mode, edit weights and call "
    "save_checkpoint, barriers and other collectives on all ranks, never under `if trainer.is_global_zero`."
)
_UNLISTED = "in a collective that the strategy did not start, such as a call of torch.distributed"
_KEPT = 2**14  # far more than a host can run ahead of its device
_PUBLISHED = 2**11  # a few kB once compressed


class OutOfStepError(RuntimeError):
    """The ranks have diverged, or have lost one of their number."""


def divergence(doing: Iterable[tuple[int, str]]) -> str:
    """The message for ranks and what each was doing."""
    ranks: defaultdict[str, list[str]] = defaultdict(list)
    for rank, activity in sorted(doing):
        ranks[activity].append(str(rank))
    report = "; ".join(f"rank {some(who)} was {activity}" for activity, who in ranks.items())
    return f"The ranks ran different parts of the model: {report}. {DIVERGED_ADVICE}"


class Entry(NamedTuple):
    number: int
    activity: str
    counted: int  # by the backend, before this one
    gap: int  # how many of those came after the entry before
    digest: int  # of all activities up to this one


@dataclass(frozen=True)
class LogTail:
    """The end of a rank's log. It stays true however far that rank goes on."""

    rank: int
    number: int  # of the last entry
    digest: int
    entries: list[tuple[str, int]]  # activities and gaps
    gap: int  # since the last entry

    def encode(self) -> bytes:
        return zlib.compress(json.dumps(vars(self)).encode())

    @classmethod
    def decode(cls, data: bytes) -> "LogTail":
        return cls(**json.loads(zlib.decompress(data)))


class CollectiveLog:
    """`count` is the backend's count of collectives. Through it, those that nobody notes show as gaps."""

    _latest: tuple[str, str]  # the last two activities

    def __init__(self, rank: int, count: Callable[[], int] = int, exact_gaps: bool = False) -> None:
        self.rank, self._count, self._exact_gaps = rank, count, exact_gaps
        self._updates = deque([0, 0], 2)  # the numbers at which the last two began
        self.start_afresh(0)

    @property
    def last(self) -> Entry:
        return self._entries[-1]

    def note(self, activity: str) -> None:
        last, counted = self.last, self._count()
        digest = zlib.crc32(activity.encode(), last.digest)
        self._entries.append(Entry(last.number + 1, activity, counted, counted - last.counted, digest))
        self._following[self._latest] = activity
        self._latest = (last.activity, activity)

    def foresees(self, activity: str) -> bool:
        """Whether `activity` is what came after the latest two, the last time that they came."""
        return self._following.get(self._latest) == activity

    def note_update(self) -> None:
        """By the time of the next update, all ranks have finished the collectives noted so far."""
        self._updates.append(self.last.number)

    def start_afresh(self, number: int) -> None:
        """For ranks that have all learnt of their difference, and may now go on together."""
        self._entries = deque([Entry(number, "starting", self._count(), 0, 0)], _KEPT)
        self._following: dict[tuple[str, str], str] = {}
        self._latest = ("", "")

    def tail(self, with_gap: bool = True) -> LogTail:
        # In this order, a note by another thread can only make the gap too small, which accuses nobody.
        counted, entries = self._count(), list(self._entries)[-_PUBLISHED:]
        last = entries[-1]
        gap = counted - last.counted if with_gap else 0
        return LogTail(self.rank, last.number, last.digest, [(entry.activity, entry.gap) for entry in entries], gap)

    def difference(self, tail: LogTail) -> str | None:
        """The message, if `tail` proves a divergence. Of two ranks, the one that is further on can always tell."""
        mine = {entry.number: entry for entry in list(self._entries)}
        numbered = enumerate(tail.entries, tail.number + 1 - len(tail.entries))
        shared = [(mine[number], activity, gap) for number, (activity, gap) in numbered if number in mine]
        # Unequal gaps that the ranks got past are sends and receives, which some backends count. Then gaps say nothing.
        telling = all(gap == entry.gap for entry, _, gap in shared if entry.number <= self._updates[0])
        for entry, activity, gap in shared:
            if telling and self._exact_gaps and gap != entry.gap:
                ours, theirs = (_UNLISTED, activity) if entry.gap > gap else (entry.activity, _UNLISTED)
                return divergence([(self.rank, ours), (tail.rank, theirs)])
            if activity != entry.activity:
                return divergence([(self.rank, entry.activity), (tail.rank, activity)])
        if tail.number in mine and mine[tail.number].digest != tail.digest:
            earlier = f"on another path, over {len(tail.entries)} collectives before {tail.entries[-1][0]}"
            return divergence([(self.rank, "on one path"), (tail.rank, earlier)])
        if telling and (following := mine.get(tail.number + 1)) and tail.gap > following.gap:
            return divergence([(self.rank, following.activity), (tail.rank, _UNLISTED)])
        return None
