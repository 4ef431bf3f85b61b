"""The full format: one ordinary `torch.save` file, sealed with a checksum in the zip archive's comment."""

import contextlib
import copy
import os
import pickle
import re
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.checkpoint.errors import CheckpointError, check_version, damaged
from lightning_mixedprec.checkpoint.format import tree
from lightning_mixedprec.checkpoint.format.chunks import crc32
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.memory import Staging, identity
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.dtensors import local, whole
from lightning_mixedprec.distributed.rank_group import RankGroup

_SEAL = re.compile(rb"mixedprec-format (\d{4}) crc32 ([0-9a-f]{8})")
_SEAL_BYTES = 36
_ZIP_END, _ZIP_END_BYTES = b"PK\x05\x06", 22
_LEGACY_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, 2)
_READ_BYTES = 1 << 20


class _SealingSink(atomic.Sink):
    """Holds back the archive's last two bytes, which give the length of its comment."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream)
        self.crc, self.held = 0, b""

    def take(self, data: Any) -> None:
        if len(data) < 2:
            data, self.held = self.held + bytes(data), b""
        self._emit(self.held)
        self._emit(data[:-2])
        self.held = bytes(data[-2:])

    def seal(self, version: int) -> None:
        self.flush()
        self._emit(_SEAL_BYTES.to_bytes(2, "little") + b"mixedprec-format %04d crc32 " % version)
        self.stream.write(b"%08x" % self.crc)

    def _emit(self, data: Any) -> None:
        self.crc = crc32(data, self.crc)
        self.stream.write(data)


@dataclass
class Snapshot:
    """The whole checkpoint on rank 0, and nothing on the others."""

    checkpoint: dict[str, Any]

    @classmethod
    def take(cls, checkpoint: dict[str, Any], rank_group: RankGroup, staging: Staging | None) -> "Snapshot":
        def split() -> tuple[dict[str, Any], dict[str, tuple[tree.Path, Tensor]]]:
            skeleton, tensors = tree.split(checkpoint)
            tree.pickled(skeleton)
            return (skeleton if staging is None else copy.deepcopy(skeleton)), tensors

        skeleton, tensors = rank_group.on_each("The checkpoint could not be prepared", split)
        sharded = [(key, tensor.shape) for key, (_, tensor) in tensors.items() if isinstance(tensor, DTensor)]
        if len(set(rank_group.all_gather(crc32(repr(sharded).encode())))) > 1:
            raise CheckpointError(
                "The ranks hold different sharded tensors, so nothing was saved."
                " on_save_checkpoint must make the same changes to sharded tensors on every rank."
            )
        values: dict[str, Tensor] = {}
        seen: dict[object, Tensor] = {}
        for key, (_, tensor) in tensors.items():
            # One at a time, so that a device never holds more than one whole tensor.
            gathered = whole(tensor).detach()
            if rank_group.rank == 0:
                same = (identity(local(tensor)), tensor.shape)
                if same not in seen:
                    seen[same] = gathered.cpu() if staging is None else staging.copy(key, gathered)
                values[key] = seen[same]
        if staging is not None:
            staging.wait()
        return cls(tree.join(skeleton, values.__getitem__) if rank_group.rank == 0 else {})

    def write(self, target: StoragePath, rank_group: RankGroup) -> None:
        rank_group.on_first(
            f"Saving {target} failed, and what was at that path is unchanged", lambda: self._write(target)
        )

    def _write(self, target: StoragePath) -> None:
        size = sum(
            tensor.untyped_storage().nbytes()
            for tensor in tensors_in(self.checkpoint)
            if type(tensor) is Tensor and tensor.layout == torch.strided
        )
        with atomic.new_file(target, size) as stream:
            sink = _SealingSink(stream)
            torch.save(self.checkpoint, sink)  # type: ignore[arg-type]
            sink.seal(self.checkpoint.get(tree.RECORD, {}).get("format", 1))


@contextlib.contextmanager
def on_disk(file: StoragePath) -> Iterator[str]:
    """A local path to the file, so that it can be mapped and each rank touches only its own part."""
    if file.is_local:
        yield file.path
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "checkpoint")
        file.fs.get_file(file.path, path)
        yield path


def is_legacy(path: str) -> bool:
    """Whether this is a `torch.save` from before the zip format, which has no checksums and cannot be mapped."""
    with open(path, "rb") as stream:
        return stream.read(len(_LEGACY_MAGIC)) == _LEGACY_MAGIC


def verify(path: str, name: str) -> int:
    """Check every byte of one of our files, and what the zip format's checksums cover of a stock one.

    Returns a checksum by which to tell one file from another.
    """
    size = os.path.getsize(path)
    with open(path, "rb") as stream:
        stream.seek(max(0, size - _SEAL_BYTES))
        tail = stream.read()
        if seal := _SEAL.fullmatch(tail):
            if _sum_of_first(stream, size - 8) != int(seal[2], 16):
                raise damaged(name, "is corrupt: it does not match its checksum")
            check_version(int(seal[1]), name)
            return int(seal[2], 16)
        if tail[-_ZIP_END_BYTES:].startswith(_ZIP_END):
            return _verify_records(stream, name) or _sum_of_first(stream, size)
        if is_legacy(path):
            return _sum_of_first(stream, size)
    raise damaged(name, "is truncated, corrupt or not a checkpoint")


def _sum_of_first(stream: IO[bytes], count: int) -> int:
    stream.seek(0)
    crc = 0
    for at in range(0, count, _READ_BYTES):
        crc = crc32(stream.read(min(_READ_BYTES, count - at)), crc)
    return crc


def _verify_records(stream: IO[bytes], name: str) -> int | None:
    try:
        with zipfile.ZipFile(stream) as archive:
            sums = [record.CRC for record in archive.infolist()]
            # torch can be told to write no checksums, and then they are all zero.
            bad = archive.testzip() if any(sums) else None
    except (zipfile.BadZipFile, EOFError, OSError, ValueError, NotImplementedError) as error:
        raise damaged(name, f"is corrupt ({error})") from error
    if bad is not None:
        raise damaged(name, f"is corrupt: {bad} does not match its checksum")
    return crc32(repr(sums).encode()) if any(sums) else None


def read(path: str, name: str, weights_only: bool | None, **options: Any) -> dict[str, Any]:
    try:
        checkpoint = tree.unpickled(path, name, weights_only, **options)
    except RuntimeError as error:
        if "PytorchStreamReader" not in str(error):
            raise
        raise damaged(name, "is not a whole checkpoint; if it is part of a sharded one, give the folder") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise CheckpointError(f'{name} is not a Lightning checkpoint: it has no "state_dict".')
    check_version(checkpoint.get(tree.RECORD, {}).get("format", 1), name)
    return checkpoint
