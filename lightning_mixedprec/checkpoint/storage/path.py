"""A path on any fsspec file system."""

import os
import posixpath
from dataclasses import dataclass
from typing import IO

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


@dataclass(frozen=True)
class StoragePath:
    fs: AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: str | os.PathLike[str]) -> "StoragePath":
        fs, path = url_to_fs(os.fspath(url))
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

    def is_file(self) -> bool:
        return os.path.isfile(self.path) if self.is_local else self.fs.isfile(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else self.fs.isdir(self.path)

    def names(self) -> list[str]:
        """What a folder holds; nothing, if it is not one."""
        self.fs.invalidate_cache(self.path)
        if not self.is_folder():
            return []
        if self.is_local:
            return os.listdir(self.path)
        return [posixpath.basename(entry.rstrip("/")) for entry in self.fs.ls(self.path, detail=False)]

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
