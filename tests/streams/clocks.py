"""Streams, events and memory that know what is ordered before what.

Note [Worlds]
    Every clock is kept several times over. World `None` hears all waits; each other world is deaf to the waits made at
    one site in the source. So one run shows both that the program is sound and which of its waits it could do without.

Note [Reuse]
    The caching allocator hands a freed block straight back to the stream that allocated it, whatever other streams
    still have queued, unless `record_stream` named them. So freeing is no fault in itself. The fault is to touch a new
    allocation of that stream before those uses are over. Sizes are left out of it, since blocks split and merge.
"""

import traceback
from collections import defaultdict
from enum import Enum, auto
from pathlib import Path

MISSING_WAIT, EARLY_REUSE, HOST_ACCESS = "missing wait", "early reuse", "host access"


class Place(Enum):
    HOST = auto()
    DEVICE = auto()
    UNKNOWN = auto()  # checked like the device's memory, but reading it is not trusted to make the host wait


class Clock:
    """In each world, the last tick of each queue that is known to be over."""

    def __init__(self, worlds):
        self.known = {world: {} for world in worlds}

    def learn(self, other, site=None):
        for world, mine in self.known.items():
            if site is None or world != site:
                for queue, tick in other.known[world].items():
                    if mine.get(queue, 0) < tick:
                        mine[queue] = tick


class Queue:
    """A stream's work in order, or the host's."""

    def __init__(self, timeline, name):
        self.timeline, self.name, self.tick = timeline, name, 0
        self.clock = Clock(timeline.worlds)
        self.freed = {}  # by queue, the last use of any block that has come back to this one

    def now(self):
        """What an event recorded here would stand for. Work is launched after all that the host has waited for."""
        clock = Clock(self.timeline.worlds)
        clock.learn(self.clock)
        clock.learn(self.timeline.host.clock)
        for known in clock.known.values():
            known[self] = self.tick
        return clock

    def follows(self, queue, tick, world=None):
        host = self.timeline.host
        return queue is self or any(one.clock.known[world].get(queue, 0) >= tick for one in (self, host))


class Memory:
    """One allocation. See Note [Reuse]."""

    def __init__(self, owner, place, fresh):
        self.owner, self.place = owner, place
        self.inherited = dict(owner.freed) if fresh and place is not Place.HOST else {}
        self.uses = defaultdict(dict)  # queue -> (start, stop, writes) -> (tick, operation)
        self.recorded = {}  # queue -> the sites that called `record_stream`

    def move_to_host(self):
        """It turns out to have been there all along, so no stream has touched it."""
        self.place, self.inherited = Place.HOST, {}
        self.uses.clear()

    def free(self):
        if self.place is Place.HOST:  # the allocator of pinned memory waits for copies by itself
            return
        freed = self.owner.freed
        for queue, uses in self.uses.items():
            sites = self.recorded.get(queue, ())
            if len(sites) > 1 or None in sites:
                continue
            key = queue, next(iter(sites), None)  # a recorded use counts only in the world that did not hear of it
            last = max(uses.values())
            freed[key] = max(last, freed.get(key, last))


class Timeline:
    def __init__(self, sites=()):
        self.worlds = (None, *sites)
        self.faults = {world: {} for world in self.worlds}
        self.host = Queue(self, "the host")
        self.queues = []

    def new_queue(self, name=None):
        self.queues.append(Queue(self, name or f"stream {len(self.queues)}"))
        return self.queues[-1]

    def touch(self, queue, memory, start, stop, writes, operation):
        """`operation`, at `queue`'s present tick, reads or writes those bytes."""
        inherited, memory.inherited = memory.inherited, {}
        for (other, world), use in inherited.items():
            self._require(EARLY_REUSE, other, use, queue, operation, self.worlds if world is None else (world,))
        kind = HOST_ACCESS if queue is self.host else MISSING_WAIT
        for other, uses in memory.uses.items():
            if other is not queue:
                for (begin, end, wrote), use in uses.items():
                    if (writes or wrote) and begin < stop and start < end:
                        self._require(kind, other, use, queue, operation, self.worlds)
        if queue is not self.host:  # what the host does is over before it launches anything else
            memory.uses[queue][start, stop, writes] = queue.tick, operation

    def _require(self, kind, other, use, queue, operation, worlds):
        tick, earlier = use
        for world in worlds:
            if not queue.follows(other, tick, world):
                fault = f"{kind}: {earlier} on {other.name}, then {operation} on {queue.name}"
                if fault not in self.faults[world]:
                    self.faults[world][fault] = _callers() if world is None else ""


def _callers():
    frames = [frame for frame in traceback.extract_stack() if Path(frame.filename).parent != Path(__file__).parent]
    return " < ".join(f"{frame.name}:{frame.lineno}" for frame in frames[:-13:-1])
