"""Ending the job when one rank fails, with that rank's error on the others."""

import itertools
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_mixedprec._private.distributed import default_store

_GRACE_SECONDS = 3.0
_UNUSED_TAG = 2**20 + 1
# Every rank starts the same runs in the same order, so this numbers them alike.
_RUNS = itertools.count()


class FailureRelay:
    """Lives for one run."""

    def __init__(self, groups: Iterable[dist.ProcessGroup]) -> None:
        self._groups = list(groups)
        self._store = dist.PrefixStore(f"lightning_mixedprec/run{next(_RUNS)}", default_store())

    def first_failure(self) -> str | None:
        with suppress(RuntimeError):  # the store lives in rank 0, which may be gone
            if self._store.check(["first"]):
                return self._store.get("first").decode()
        return None

    def report(self, error: BaseException) -> bool:
        """Publish `error`. Returns whether every rank failed too, in which case the groups are still usable."""
        with suppress(RuntimeError):
            self._store.compare_set("first", "", f"Rank {dist.get_rank()} failed with {type(error).__name__}: {error}")
            self._store.add("failed", 1)
        if self._all_fail():
            return True
        self._hang_up()
        self._all_fail()  # the others need the store to learn why
        return False

    def _all_fail(self) -> bool:
        deadline = time.monotonic() + _GRACE_SECONDS
        with suppress(RuntimeError):
            while self._store.add("failed", 0) < dist.get_world_size():
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.01)
            return True
        return False

    def _hang_up(self) -> None:
        """Gloo has no abort, but a receive that times out closes all the connections of its group."""
        for group in self._groups:
            if group.size() > 1 and dist.get_backend(group) == "gloo":
                with suppress(RuntimeError):
                    other = (group.rank() + 1) % group.size()
                    work = dist.irecv(torch.zeros(1), group=group, group_src=other, tag=_UNUSED_TAG)
                    assert work is not None
                    work.wait(timedelta(milliseconds=10))
