"""Ending a run whose ranks wait for each other in vain, with the cause on each of them.

Note [Stalls]
    NCCL's calls return before they run, so a host whose device is stuck goes on, and then blocks at any line: a read,
    an allocation, a full launch queue. The watchdog therefore asks neither where the host is nor CUDA, whose calls
    may block too. A rank has stalled when its log has stopped growing. Only then does it use the store: it
    publishes its log's tail and reads those of its two neighbours, so a rank's work does not grow with their number.
    The first to find a difference, or to give up after an error of its own, posts the verdict that all ranks act on.
"""

import itertools
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

import torch
import torch.distributed as dist

from lightning_mixedprec.compat.process_groups import backend_for, collective_counter, default_store, forget_groups
from lightning_mixedprec.distributed.abort import abort_nccl, drains, hang_up, is_lost_contact
from lightning_mixedprec.distributed.collective_log import CollectiveLog, LogTail, OutOfStepError

# All in seconds.
_STALL = 3.0
_TICK = 0.5
_LONGEST_TICK = 4.0
_GRACE = 3.0  # for the other ranks to fail as well
_HEARING = _STALL + _LONGEST_TICK + 1  # for every watchdog to read a verdict
# Every rank starts the same runs in the same order, so this numbers them alike.
_RUNS = itertools.count()


class Watchdog:
    """Lives for one run, and holds nothing of its model. `groups` are those to hang up on."""

    def __init__(self, groups: Sequence[dist.ProcessGroup], device: torch.device) -> None:
        self.verdict: str | None = None  # once set, the groups are broken and their results are garbage
        self._groups, self._device = groups, device
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        backend = backend_for(device.type)
        self._on_nccl = backend == "nccl"
        count = collective_counter(device) if self._on_nccl or backend == "gloo" else int
        self.log = CollectiveLog(self._rank, count, exact_gaps=self._on_nccl)
        self._store = dist.PrefixStore(f"lightning_mixedprec/run{next(_RUNS)}", default_store())
        self._published: LogTail | None = None
        self._watched, self._stopped = threading.get_ident(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="collective-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def cause(self) -> str | None:
        """Why the run is being ended, if any rank has said."""
        with suppress(RuntimeError):  # the store lives in rank 0, which may be gone
            return self.verdict or self._read("verdict") or self._read("failure")
        return None

    def leave(self) -> None:
        """This rank is exiting without an error. Ranks that go on would wait for it."""
        self.stop()
        self.log.note("leaving the run")
        with suppress(RuntimeError):
            self._publish()

    def fail(self, error: BaseException) -> bool:
        """Publish `error`, and break the groups unless all ranks failed at one place. False if a rank goes on."""
        self.stop()
        verdict = f"Rank {self._rank} failed with {type(error).__name__}: {error}"
        with suppress(RuntimeError):
            verdict = self._store.compare_set("failure", "", verdict).decode()
            if not self.verdict and self._all_settle():
                return True
        if is_lost_contact(error):  # in a collective of the user's own
            error.args = (f"{error}\n{self.cause() or verdict}",)
        elif not isinstance(error, OutOfStepError):
            # Now, because the launcher kills every rank as soon as one has exited.
            _print(f"Rank {self._rank} failed:\n{''.join(traceback.format_exception(error))}")
        if not self.verdict:
            with suppress(RuntimeError):
                verdict = self._store.compare_set("verdict", "", verdict).decode()
            self._break_off(verdict)
        ended = self._all_reach("ended", _HEARING if self._on_nccl else _GRACE)  # the others need the store
        if self._on_nccl:
            forget_groups()
        return ended

    def _all_settle(self) -> bool:
        """Whether every rank has failed with no collective left unmatched, so that the groups can be used again."""
        number = str(self.log.last.number)
        level = self._store.compare_set("number", "", number).decode() == number
        return level and drains(self._device, _GRACE) and self._all_reach("settled", _GRACE, unless="verdict")

    def _all_reach(self, point: str, seconds: float, unless: str | None = None) -> bool:
        start = time.monotonic()
        with suppress(RuntimeError):
            count = self._store.add(point, 1)
            while count < self._size:
                waited = time.monotonic() - start
                if waited > seconds or (unless and self._store.check([unless])):
                    return False
                time.sleep(0.01 + waited / 10)
                count = self._store.add(point, 0)
            return True
        return False

    def _watch(self) -> None:
        seen, since, tick = self.log.last, time.monotonic(), _TICK
        with suppress(RuntimeError):  # with the store gone there is nothing to learn
            while not self._stopped.wait(tick):
                if seen is not self.log.last:
                    seen, since, tick = self.log.last, time.monotonic(), _TICK
                elif (stalled := time.monotonic() - since) >= _STALL:
                    tick = min(max(stalled / 8, _TICK), _LONGEST_TICK)
                    if verdict := self._read("verdict") or self._compare():
                        _print(f"Rank {self._rank} is stopping. {verdict}")
                        self._break_off(verdict)
                        return

    def _compare(self) -> str | None:
        self._publish()
        for rank in {(self._rank - 1) % self._size, (self._rank + 1) % self._size}:
            key = f"tail{rank}"
            if self._store.check([key]) and (found := self.log.difference(LogTail.decode(self._store.get(key)))):
                return self._store.compare_set("verdict", "", found).decode()
        return None

    def _publish(self) -> None:
        # Gloo counts sends and receives too, in which ranks may differ. But its collectives block, and so can be seen.
        tail = self.log.tail(with_gap=self._on_nccl or _is_in_collective(self._watched))
        if tail != self._published:
            self._store.set(f"tail{self._rank}", tail.encode())  # type: ignore[arg-type]
            self._published = tail

    def _break_off(self, verdict: str) -> None:
        self.verdict = verdict
        hang_up(self._groups)
        if self._on_nccl:
            # Torch kills a process whose peer has aborted, so all must have printed the verdict first.
            self._all_reach("heard", _HEARING)
            abort_nccl()

    def _read(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None


def _is_in_collective(thread: int) -> bool:
    if (frame := sys._current_frames().get(thread)) is None or frame.f_code.co_name in ("send", "recv"):
        return False
    modules = [caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame)]
    # A functional collective, as in `full_tensor`, waits further down, in an operator.
    in_torch = itertools.takewhile(lambda name: name.startswith("torch."), modules)
    direct = any(name.startswith("torch.distributed") for name in modules[:2])
    return direct or "torch.distributed._functional_collectives" in in_torch


def _print(text: str) -> None:
    sys.stderr.write(f"{text}\n")
    sys.stderr.flush()
