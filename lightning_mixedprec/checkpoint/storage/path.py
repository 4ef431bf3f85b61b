"""A path on any fsspec file system."""

import os
import posixpath
import stat
from dataclasses import dataclass
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

_COLONS = "\ue000"  # a private-use character


@dataclass(frozen=True)
class StoragePath:
    fs: AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: str | os.PathLike[str]) -> "StoragePath":
        text = os.fspath(url)
        # fsspec takes every "::" for a chain of file systems, as in "simplecache::s3://bucket".
        is_chain = "://" in text.rpartition("::")[2]
        fs, path = url_to_fs(text if is_chain else text.replace("::", _COLONS))
        path = path.replace(_COLONS, "::")
        return cls(fs, path.rstrip("/") or path)

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    def __truediv__(self, name: str) -> "StoragePath":
        return StoragePath(self.fs, posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "StoragePath":
        return StoragePath(self.fs, posixpath.dirname(self.path))

    def _type(self) -> str | None:
        """None only if nothing is there. fsspec's `isfile`, like Python's, takes any error for that."""
        try:
            if not self.is_local:
                return self.fs.info(self.path)["type"]
            return "directory" if stat.S_ISDIR(os.stat(self.path).st_mode) else "file"
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_folder(self) -> bool:
        return self._type() == "directory"

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def modified(self) -> float:
        return os.lstat(self.path).st_mtime if self.is_local else self.fs.modified(self.path).timestamp()

    def files(self) -> list[str]:
        """Every file below a folder, relative to it. Unlike fsspec's `rm` and `mv`, `find` takes no pattern."""
        self.fs.invalidate_cache()
        found = (path.removeprefix(f"{self.path}/") for path in self.fs.find(self.path) if path != self.path)
        return [name for name in found if name and not name.endswith("/")]

    def names(self) -> list[str]:
        """What a folder holds; nothing, if it is not one."""
        self.fs.invalidate_cache(self.path)
        if not self.is_folder():
            return []
        if self.is_local:
            return os.listdir(self.path)
        entries = [entry.rstrip("/") for entry in self.fs.ls(self.path, detail=False)]
        return [posixpath.basename(entry) for entry in entries if entry != self.path]

    def size(self) -> int | None:
        """The length of a file, or None if there is none."""
        try:
            return os.path.getsize(self.path) if self.is_local else self.fs.size(self.path)
        except FileNotFoundError:
            return None

    def open(self) -> IO[bytes]:
        return open(self.path, "rb") if self.is_local else self.fs.open(self.path, "rb")

    def read(self) -> bytes:
        return self.fs.cat_file(self.path)
