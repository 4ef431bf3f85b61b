"""Loader workers that outlive a SIGTERM to their process group, as torchrun and SLURM send it.

Torch raises in the rank as soon as a worker dies, which would be before the rank has saved.
"""

import os
import signal
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from lightning_mixedprec.compat.patch import Patch, do_nothing


def shield_workers(loader: object) -> None:
    """For the loader's life."""
    has_workers = isinstance(loader, DataLoader) and loader.num_workers > 0
    if has_workers and "_get_iterator" not in vars(loader) and hasattr(signal, "pthread_sigmask"):
        Patch(loader, "_get_iterator", _Shielded(loader))


class _Shielded:
    """It holds the loader weakly, so that dropping the loader ends its workers at once."""

    def __init__(self, loader: Any) -> None:
        self._loader = weakref.ref(loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(loader := self._loader())._get_iterator, loader)  # type: ignore[union-attr]

    def __call__(self) -> Any:
        return _start_workers(self._loader())


def _start_workers(loader: Any) -> Any:
    # A worker inherits the mask, which protects it until its own handler is in place.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        with Patch(loader, "worker_init_fn", partial(_start_worker, loader.worker_init_fn)):
            iterator = type(loader)._get_iterator(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    for worker in getattr(iterator, "_workers", ()):
        # Torch and multiprocessing must still be able to end it.
        worker._popen.terminate = partial(worker._popen._send_signal, signal.SIGVTALRM)
    return iterator


def _start_worker(users: Callable[[int], None] | None, number: int) -> None:
    signal.signal(signal.SIGTERM, do_nothing)  # unlike SIG_IGN, it does not pass to programs that the worker starts
    signal.siginterrupt(signal.SIGTERM, False)
    signal.signal(signal.SIGVTALRM, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    if users is not None:
        users(number)
