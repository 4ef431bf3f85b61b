"""Finding the checkpoint to go on from, where Lightning's search would miss it or take an unfinished one."""

import re

from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath


def newest(urls: list[str]) -> str | None:
    """The checkpoint whose save ended last."""
    times = {}
    for url in urls:
        place = StoragePath.of(url)
        if atomic.is_whole(place):
            times[url] = (place if place.is_file() else place / atomic.INDEX).modified()
    return max(times, key=times.__getitem__, default=None)


def named(folder: str, prefix: str, suffix: str) -> list[str]:
    names = StoragePath.of(folder).names()
    return [f"{folder.rstrip('/')}/{name}" for name in names if name.startswith(prefix) and name.endswith(suffix)]


def highest_number(folder: str, prefix: str) -> int | None:
    """Of the whole checkpoints called `<prefix><number>.ckpt`. Lightning would read the digits of any name."""
    place = StoragePath.of(folder)
    matches = [re.fullmatch(rf"{prefix}(\d+)\.ckpt", name) for name in place.names()]
    return max((int(match[1]) for match in matches if match and atomic.is_whole(place / match[0])), default=None)
