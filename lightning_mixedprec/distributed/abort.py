"""Knowing a lost rank's errors from others, and breaking off collectives that will never finish."""

import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from lightning_mixedprec.compat.process_groups import all_groups, backend_for

_UNUSED_TAG = 2**20 + 1
_ABORT_SECONDS = 20.0
# NCCL's other errors, such as a duplicate GPU, a dtype that it lacks or its own lack of memory, are this rank's own.
_LOST_CONTACT = re.compile(
    r"gloo.*(Timed out|Connection (closed|reset)|Broken pipe|Read error|Socket closed)|pair closure"
    r"|NCCL communicator was aborted|ncclRemoteError|remote process exited|collective operation timeout"
    r"|(NCCL|collective) operation timed out"
)


def is_lost_contact(error: BaseException) -> bool:
    from_torch = type(error) is RuntimeError or isinstance(error, dist.DistError)
    return from_torch and _LOST_CONTACT.search(str(error)) is not None


def hang_up(groups: Iterable[dist.ProcessGroup]) -> None:
    """Gloo has no abort, but a receive that times out closes all the connections of its group."""
    for group in groups:
        with suppress(RuntimeError, ValueError):
            if group.size() > 1 and backend_for("cpu", group) == "gloo":
                other = (group.rank() + 1) % group.size()
                work = dist.irecv(torch.zeros(1, device="cpu"), group=group, group_src=other, tag=_UNUSED_TAG)
                assert work is not None
                work.wait(timedelta(milliseconds=10))


def abort_nccl() -> None:
    """End the kernels that wait for other ranks. What they were to write is garbage."""
    # All at once: an abort waits for the device, and so for the kernels of the other communicators.
    _finish_within(_ABORT_SECONDS, [group.abort for group in all_groups() if backend_for("cuda", group) == "nccl"])


def drains(device: torch.device, seconds: float) -> bool:
    """Whether the device gets through all that it has been given."""
    return device.type != "cuda" or _finish_within(seconds, [partial(torch.cuda.synchronize, device)])


def _finish_within(seconds: float, calls: list[Callable[[], None]]) -> bool:
    finished = []

    def run(call: Callable[[], None]) -> None:
        with suppress(RuntimeError):
            call()
            finished.append(call)

    deadline = time.monotonic() + seconds
    threads = [threading.Thread(target=run, args=(call,), daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return len(finished) == len(calls)
