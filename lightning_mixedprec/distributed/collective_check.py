"""Every collective that the strategy starts is announced here first.

Note [Polls]
    A collective says nothing of what it is for, so ranks that start different ones swap halves of different layers,
    or hang. In a poll the ranks compare their logs first, and all raise if they differ. That costs a host round
    trip. It is paid in a run's first steps, in evaluation, for checkpoints and between runs. Otherwise an announcement
    is only an entry in the log: the signature in the step's all-reduce finds ranks that got through, and the watchdog
    those that are stuck.

    Gloo aborts the process when sizes differ, so there two ranks must never start different collectives. It skips the
    poll only for the one that the log foresees. Equal logs foresee the same one, so a rank that strays waits in a poll
    while the others wait in the collective, and the watchdog names both. A collective of the user's is in no
    log, so this is only for those that run on `private_group`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from lightning_mixedprec.compat.process_groups import backend_for, new_host_group, outside_dispatch_modes
from lightning_mixedprec.distributed.abort import is_lost_contact
from lightning_mixedprec.distributed.collective_log import (
    DIVERGED_ADVICE,
    RESIDENT_ADVICE,
    CollectiveLog,
    OutOfStepError,
    divergence,
)
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.distributed.watchdog import Watchdog

T = TypeVar("T")

# Gloo's latency grows with the number of ranks, and NCCL's with its logarithm.
_LARGEST_HOST_POLL = 32
_POLLED_UPDATES = 2
_POLLED_BACKENDS = ("gloo",)
_CHECKS: "WeakKeyDictionary[Any, CollectiveCheck]" = WeakKeyDictionary()


class CollectiveCheck:
    """One for all the models and runs of a process, as they share its groups."""

    def __init__(self, host_group: dist.ProcessGroup, device: torch.device) -> None:
        self._side, self._device = host_group, device
        self._hosts = RankGroup(host_group)
        self._rank, self._size, self._backend = dist.get_rank(), host_group.size(), backend_for(device.type)
        # Torch's fake backend plays one rank of many.
        self._alone = self._size == 1 or self._backend == "fake"
        self.private_group = new_host_group(None) if self._backend == "gloo" and not self._alone else None
        self._runs: list[Watchdog] = []  # a callback may start a run within a run
        self._between_runs = CollectiveLog(self._rank)
        self._polled_updates_left = 0

    @classmethod
    def of(cls, host_group: dist.ProcessGroup, device: torch.device) -> "CollectiveCheck":
        if dist.group.WORLD not in _CHECKS:
            _CHECKS[dist.group.WORLD] = cls(host_group, device)
        return _CHECKS[dist.group.WORLD]

    @property
    def log(self) -> CollectiveLog:
        return self._runs[-1].log if self._runs else self._between_runs

    def begin_run(self, groups: Sequence[dist.ProcessGroup], device: torch.device) -> Watchdog | None:
        if self._alone:
            return None
        self._device = device
        self.poll("starting a run")
        self._runs.append(Watchdog(groups, device))
        self._polled_updates_left = _POLLED_UPDATES
        return self._runs[-1]

    def finish_run(self) -> None:
        """Wait, while the watchdog still looks on, until nothing of the run can get stuck."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.poll("ending the run")

    def forget_run(self, watchdog: Watchdog) -> None:
        watchdog.stop()
        self._runs.remove(watchdog)

    def note_update(self) -> None:
        self._polled_updates_left -= 1
        self.log.note_update()

    def check(self) -> None:
        """Raise if the watchdog has broken off the collectives."""
        if self._runs and (verdict := self._runs[-1].verdict):
            raise OutOfStepError(verdict)

    def announce(self, activity: str, private: bool = False) -> None:
        """`activity` completes "rank 0 was ...", and must be the same on all ranks."""
        may_abort = self._backend in _POLLED_BACKENDS and not (private and self.log.foresees(activity))
        if may_abort or self._polled_updates_left > 0 or not self._runs:
            self.poll(activity)
        else:
            self.check()
            self.log.note(activity)

    def poll(self, activity: str, value: int = 0, timeout: timedelta | None = None) -> list[int]:
        """Raise on every rank unless all have come for `activity` by the same path. Returns each rank's `value`.

        `timeout` counts between runs, where no watchdog can tell a slow rank from one that will never come.
        """
        self.check()
        log = self.log
        earlier = log.last.digest
        log.note(activity)
        if self._alone:
            return [value] * self._size
        on_host = self._size <= _LARGEST_HOST_POLL or self._backend != "nccl"
        group, device = (self._side, torch.device("cpu")) if on_host else (dist.group.WORLD, self._device)
        # Polls are no part of the model's work, which a mode may count, trace or replay.
        with self.naming_lost_contact(), outside_dispatch_modes():
            mine = torch.tensor([self.log.last.digest, value], device=device)
            everyone = mine.new_zeros(self._size, 2)
            work = dist.all_gather(list(everyone), mine, group, async_op=True)
            self._wait(work, activity, timeout)
            digests, values = everyone.cpu().numpy().T.tolist()
            self.check()
            if len(set(digests)) > 1:
                raise OutOfStepError(self._find_difference(earlier))
        return values

    def _wait(self, work: Any, activity: str, timeout: timedelta | None) -> None:
        if timeout is None or self._runs:
            work.wait()
            return
        try:
            work.wait(timeout)
        except RuntimeError as error:
            if is_lost_contact(error):
                raise
            raise OutOfStepError(
                f"Rank {self._rank} was {activity}, which takes all ranks. They did not come within "
                f"{timeout.total_seconds():g} s. Make the call on every rank, never under `if trainer.is_global_zero`. "
                "If they are only slow, set FSDP2Strategy(timeout=...)."
            ) from error

    def broadcast(self, activity: str, value: T) -> T:
        """Rank 0's `value`."""
        self.poll(activity)
        with self.naming_lost_contact(), outside_dispatch_modes():
            return value if self._alone else self._hosts.broadcast(value)

    def mismatch(self) -> OutOfStepError:
        """The error for a rank that has seen signatures differ."""
        try:
            self.poll("past the all-reduce before the update")
        except OutOfStepError as error:
            return error
        return OutOfStepError(f"The ranks ran different collectives of their own in this step. {DIVERGED_ADVICE}")

    def _find_difference(self, earlier: int) -> str:
        """All ranks call this together. Afterwards they are in step again, and may for instance save."""
        log = self.log
        places = self._hosts.all_gather((log.last.number, earlier, log.last.activity))
        numbers, earliers, activities = zip(*places, strict=True)
        if len(set(earliers)) == 1:
            message = divergence(enumerate(activities))
        else:
            shortest = numbers.index(min(numbers))
            tail = self._hosts.broadcast(log.tail(with_gap=False), shortest)
            found = self._hosts.all_gather(log.difference(tail))
            message = next(filter(None, found), divergence(enumerate(activities)))
        log.start_afresh(max(numbers) + 1)
        return message

    @contextmanager
    def naming_lost_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # What NCCL says once it is aborted depends on the release.
            aborted = self._runs and self._runs[-1].verdict and "NCCL" in str(error)
            if isinstance(error, OutOfStepError) or not (aborted or is_lost_contact(error)):
                raise
            cause = (self._runs and self._runs[-1].cause()) or (
                "Another rank has died or ended, or did not come within FSDP2Strategy(timeout=...). Every rank must "
                "run the same blocks, and make the same calls of save_checkpoint and of collectives. " + RESIDENT_ADVICE
            )
            raise OutOfStepError(
                f"Rank {self._rank} lost contact with the others at or after {self.log.last.activity}. {cause}"
            ) from error
