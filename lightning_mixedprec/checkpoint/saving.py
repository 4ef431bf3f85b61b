"""The order of saves and deletions, in the foreground or behind training."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_mixedprec.checkpoint.errors import checkpoint_ranks
from lightning_mixedprec.checkpoint.format import full, sharded
from lightning_mixedprec.checkpoint.storage import atomic, links
from lightning_mixedprec.checkpoint.storage.memory import Staging
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.compat.process_groups import new_host_group
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.stored import stored

FORMATS: dict[str, type[sharded.Snapshot] | type[full.Snapshot]] = {"sharded": sharded.Snapshot, "full": full.Snapshot}
# ModelCheckpoint saves twice in a row, the best and the last, and the second must not wait for the first.
_SAVES_IN_FLIGHT = 2


@stored
class Saver:
    """Background jobs run in order, and none runs after a failure: a failed save never deletes its predecessor."""

    def __init__(self, checkpoint_format: str) -> None:
        self.format = checkpoint_format
        self.link_prefixes: list[StoragePath] = []  # how the paths of links to the last checkpoint begin
        self._latest: StoragePath | None = None
        self._worker: ThreadPoolExecutor | None = None
        self._rank_group = checkpoint_ranks()
        self._jobs: list[Future[None]] = []
        self._stagings: list[Staging] = []
        self._steps_in_flight: list[object] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (self.format,)

    def save(self, checkpoint: dict[str, Any], path: str | os.PathLike[str], rank_group: RankGroup) -> None:
        self.wait()
        target = _agreed(path, rank_group)
        FORMATS[self.format].take(checkpoint, rank_group, None).write(target, rank_group)
        self._latest = target

    def start_save(
        self,
        checkpoint: dict[str, Any],
        path: str | os.PathLike[str],
        rank_group: RankGroup,
        timeout: timedelta | None = None,
    ) -> None:
        """Copy the checkpoint to host memory and write it in the background. `wait` raises what goes wrong."""
        step = checkpoint.get("global_step")
        if len(self._steps_in_flight) == _SAVES_IN_FLIGHT or step not in self._steps_in_flight:
            self.wait()
        if self._worker is None:
            # Collectives of two threads on one group would interleave differently on each rank.
            self._rank_group = checkpoint_ranks(new_host_group(timeout) if rank_group.size > 1 else None)
            self._worker = ThreadPoolExecutor(1, "checkpoint")
            self._stagings = [Staging() for _ in range(_SAVES_IN_FLIGHT)]
        target = _agreed(path, rank_group)
        snapshot = FORMATS[self.format].take(checkpoint, rank_group, self._stagings[len(self._steps_in_flight)])
        self._queue(lambda: snapshot.write(target, self._rank_group))
        self._steps_in_flight.append(step)
        self._latest = target

    def remove(self, path: str | os.PathLike[str], rank_group: RankGroup) -> None:
        """Delete a checkpoint once the saves before it have succeeded. This is not a collective."""
        doomed, latest, link_prefixes = StoragePath.of(path), self._latest, self.link_prefixes

        def remove() -> None:
            if latest is not None and latest != doomed:
                links.redirect(link_prefixes, doomed, latest)
            atomic.remove(doomed)

        if rank_group.rank == 0:
            self._after_saves(remove)

    def link(self, path: str, link: str) -> None:
        """Point `link` at a checkpoint once that is whole. Call it on rank 0."""
        destination, place = StoragePath.of(path), StoragePath.of(link)
        if destination != place:
            self._after_saves(lambda: links.point(place, destination))

    def _after_saves(self, work: Callable[[], None]) -> None:
        if self._jobs:
            self._queue(work)
        else:
            work()

    def wait(self) -> None:
        jobs, self._jobs, self._steps_in_flight = self._jobs, [], []
        if jobs:
            jobs[-1].result()

    def close(self) -> None:
        """Finish, and give back the thread, its group and the host copies."""
        try:
            self.wait()
        finally:
            if self._worker is not None:
                self._worker.shutdown()
            for staging in self._stagings:
                staging.free()
            if self._rank_group.group is not None and dist.is_initialized():
                dist.destroy_process_group(self._rank_group.group)
            self._worker, self._rank_group, self._stagings = None, checkpoint_ranks(), []

    def _queue(self, work: Callable[[], None]) -> None:
        assert self._worker is not None
        before = self._jobs[-1] if self._jobs else None

        def job() -> None:
            if before is not None:
                before.result()
            work()

        self._jobs.append(self._worker.submit(job))


def _agreed(path: str | os.PathLike[str], rank_group: RankGroup) -> StoragePath:
    """Rank 0's path. A name made from an unsynchronised metric differs between ranks."""

    def absolute() -> str:
        place = StoragePath.of(path)
        return place.path if place.is_local else os.fspath(path)

    return StoragePath.of(rank_group.on_first(f"Cannot save to {path}", absolute))
