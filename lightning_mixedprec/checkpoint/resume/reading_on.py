"""Bringing any loader to the middle of an epoch, by reading it from the start.

Note [Reading on]
    That is right only if the loader gives the same batches again. A queue does not, and neither does a sampler that
    skips by itself. So a run notes checksums of its first, second, fourth, eighth batch and so on, and a resume
    compares them. If the first differs, the loader is taken to have moved on, and nothing is thrown away.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_mixedprec.compat import fit_loop
from lightning_mixedprec.compat.lightning import rank_zero_warn

_DEEPEST = 8
_PLAIN = (str, bytes, int, float, bool, type(None))


class Noting:
    """A fetcher's iterator, which has given `count` batches."""

    def __init__(self, iterator: Iterator[Any], checksums: dict[int, int], count: int) -> None:
        self._iterator, self._checksums, self._count = iterator, checksums, count

    def __next__(self) -> Any:
        item = next(self._iterator)
        self._count += 1
        if self._count.bit_count() == 1:
            self._checksums.setdefault(self._count, checksum(item[0]))
        return item


def note_checksums(fetcher: Any, checksums: dict[int, int], done: int) -> None:
    waiting = fit_loop.waiting_batches(fetcher)
    if waiting and not done:
        checksums.setdefault(1, checksum(waiting[0][0]))
    fetcher.iterator = Noting(fetcher.iterator, checksums, done + len(waiting))


def read_on(fetcher: Any, done: int, checksums: Mapping[int, int], shows_progress: bool) -> bool:
    """Pass over `done` batches of a new iterator. False if it does not begin as the saved epoch did."""
    from tqdm.auto import tqdm

    differs_at = None
    for count in tqdm(
        range(1, done + 1), "Reading on to the saved batch", leave=False, disable=not shows_progress, delay=1
    ):
        if (item := fit_loop.take_batch(fetcher)) is None:
            break
        if differs_at is None and count in checksums and checksum(item[0]) != checksums[count]:
            if count == 1:
                fit_loop.give_back(fetcher, [item])
                return False
            differs_at = count
    if differs_at is not None:
        rank_zero_warn(
            f"The training loader's batch {differs_at} is not the one of the saved run, so its order or its "
            "augmentation draws on random numbers that the training steps use too. If it is the order, this epoch "
            "repeats some samples and skips others. Give the loader a generator of its own, seeded by the epoch."
        )
    return True


def checksum(value: Any, depth: int = 0) -> int:
    if isinstance(value, Tensor):
        dense = value.layout == torch.strided and not value.is_nested
        return zlib.crc32(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()) if dense else 0  # type: ignore[arg-type]
    if isinstance(value, np.ndarray):
        return 0 if value.dtype.hasobject else zlib.crc32(value.tobytes())
    if isinstance(value, _PLAIN):
        return zlib.crc32(repr(value).encode())
    items = (
        value
        if isinstance(value, (list, tuple))
        else (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    )
    return zlib.crc32(repr([checksum(item, depth + 1) for item in items] if depth < _DEEPEST else 0).encode())


def is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold it, and still load with `weights_only`."""
    if type(value) is dict:
        return all(map(is_plain, (*value, *value.values())))
    return all(map(is_plain, value)) if type(value) in (list, tuple) else type(value) in (Tensor, *_PLAIN)
