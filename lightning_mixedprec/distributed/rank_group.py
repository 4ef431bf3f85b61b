"""Sharing objects between ranks, and work whose failure on one is an error on each, so that nobody waits for it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


class RankGroup:
    """The ranks of a process group, or this process alone. Their failures are raised as `error`."""

    def __init__(self, group: dist.ProcessGroup | None = None, error: type[Exception] = ValueError) -> None:
        self.group, self._error = group, error
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    @classmethod
    def world(cls, size: int) -> "RankGroup":
        """For a run of `size` ranks under any strategy."""
        return cls(dist.group.WORLD if size > 1 else None)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and an empty list elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, group_dst=0, group=self.group)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group, group_src=source)
        return box[0]

    def on_each(self, doing: str, work: Callable[[], T]) -> T:
        """Run `work` on every rank and return this rank's result. `doing` opens the message of a failure."""
        result, error = _attempt(work)
        self._raise_first(self.all_gather(self._reported(doing, error)), error)
        return result

    def on_first(self, doing: str, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and return its result on every rank."""
        result, error = _attempt(work) if self.rank == 0 else (None, None)
        shared, report = self.broadcast((result, self._reported(doing, error)))
        self._raise_first([report], error)
        return shared  # type: ignore[return-value]

    def _reported(self, doing: str, error: Exception | None) -> Exception | None:
        if error is None or isinstance(error, self._error):
            return error
        return self._error(f"{doing}: {type(error).__name__}: {error}")

    def _raise_first(self, reports: list[Exception | None], cause: Exception | None) -> None:
        for rank, report in enumerate(reports):
            if report is not None:
                raise type(report)(f"{report} (seen on rank {rank})" if self.size > 1 else str(report)) from cause


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error
