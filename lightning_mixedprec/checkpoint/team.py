"""Work that all ranks do together, so that a failure on one is an error on each and nobody waits for it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_mixedprec.checkpoint.errors import CheckpointError

T = TypeVar("T")


class Team:
    """The ranks of a gloo group, or this process alone."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    def share(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and an empty list elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def each(self, doing: str, work: Callable[[], T]) -> T:
        """Run `work` on every rank and return this rank's result. `doing` opens the message of a failure."""
        result, error = _attempt(work)
        self._raise_first(self.share(_reported(doing, error)), error)
        return result

    def lead(self, doing: str, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 and return its result on every rank."""
        result, error = _attempt(work) if self.rank == 0 else (None, None)
        message: list[Any] = [result, _reported(doing, error)]
        if self.size > 1:
            dist.broadcast_object_list(message, src=0, group=self.group)
        self._raise_first([message[1]], error)
        return message[0]

    def _raise_first(self, reports: list[CheckpointError | None], cause: Exception | None) -> None:
        for rank, report in enumerate(reports):
            if report is not None:
                raise type(report)(f"{report} (seen on rank {rank})" if self.size > 1 else str(report)) from cause


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _reported(doing: str, error: Exception | None) -> CheckpointError | None:
    if error is None or isinstance(error, CheckpointError):
        return error
    return CheckpointError(f"{doing}: {type(error).__name__}: {error}")
