"""Keeping `save_last="link"` alive. Lightning deletes a link's target, or links to an unfinished save, before it
moves the link; a crash in between would leave `ckpt_path="last"` with nothing to find."""

import contextlib
import os

from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath


def redirect(doomed: StoragePath, successor: StoragePath) -> None:
    """Point every link to `doomed` in its folder at `successor`."""
    for link in _links(doomed.parent):
        if os.path.realpath(link.path) == os.path.realpath(doomed.path) and link != doomed:
            _point(link, os.path.relpath(successor.path, link.parent.path))


def hold(folder: StoragePath) -> list[StoragePath]:
    """Copy each `last*` link to its `.displaced` name, for the time that a save runs in the background."""
    held = []
    for link in _links(folder):
        if link.name.startswith("last") and ".displaced" not in link.name and os.path.exists(link.path):
            _point(atomic.displaced(link), os.readlink(link.path))
            held.append(atomic.displaced(link))
    return held


def _links(folder: StoragePath) -> list[StoragePath]:
    entries = [folder / name for name in folder.names()] if folder.is_local else []
    return [entry for entry in entries if os.path.islink(entry.path)]


def _point(link: StoragePath, destination: str) -> None:
    fresh = atomic.draft(link, atomic.new_id())
    with contextlib.suppress(OSError):
        os.symlink(destination, fresh.path)
        os.replace(fresh.path, link.path)
