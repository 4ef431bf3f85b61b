"""Keeping `save_last="link"` alive.

Lightning deletes a link's target before it moves the link, moves it in two steps, and would link to a save that is
still running. A crash at any of those moments would leave `ckpt_path="last"` with nothing to find.
"""

import contextlib
import os
import shutil

from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath


def redirect(prefixes: list[StoragePath], doomed: StoragePath, successor: StoragePath) -> None:
    """Of the links whose paths begin with one of `prefixes`, point those that lead to `doomed` at `successor`."""
    for prefix in prefixes:
        for name in prefix.parent.names():
            link = prefix.parent / name
            if name.startswith(prefix.name) and link.is_link() and link != doomed and _real(link) == _real(doomed):
                point(link, successor)


def point(link: StoragePath, destination: StoragePath) -> None:
    fresh = atomic.draft(link, atomic.begin(link, as_folder=False))
    try:
        try:
            os.symlink(os.path.relpath(_real(destination), _real(link.parent)), fresh.path)
        except OSError:  # as on Windows and some network file systems
            copy = shutil.copytree if destination.is_folder() else shutil.copy
            copy(destination.path, fresh.path)
        if fresh.is_link() and (link.is_link() or not link.is_folder()):
            os.replace(fresh.path, link.path)
        else:
            atomic.swap_in(fresh, link)
    finally:
        with contextlib.suppress(OSError):
            atomic.delete(fresh)


def _real(place: StoragePath) -> str:
    return os.path.realpath(place.path)
