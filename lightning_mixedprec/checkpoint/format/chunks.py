"""Tensors in data files: writing one chunk, and reading any box of a tensor with every byte checked.

A chunk is one rank's shard as a `torch.save` archive, which is what Distributed Checkpoint stores. We note where the
raw values lie inside it, so that they are read straight into their tensor and nothing is unpickled.
"""

import contextlib
import importlib
import importlib.util
import io
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_mixedprec.checkpoint.errors import damaged
from lightning_mixedprec.checkpoint.storage.atomic import Sink
from lightning_mixedprec.checkpoint.storage.memory import host_empty, raw_bytes
from lightning_mixedprec.checkpoint.storage.path import StoragePath

# Small enough to be summed while still in the cache.
_READ_BYTES = 1 << 20
_BLOCK_BYTES = 16 << 20
_SUMMING_THREADS = 3
_ZIP_DESCRIPTOR = b"PK\x07\x08"


class Chunk(NamedTuple):
    offsets: Sequence[int]
    sizes: Sequence[int]
    file: str
    start: int
    length: int
    values_start: int | None = None
    values_crc: int | None = None
    # Of all the chunk's bytes other than the values.
    frame_crc: int | None = None


@dataclass(frozen=True)
class Stored:
    """A tensor on disk, or a pickled object if `dtype` is None."""

    dtype: torch.dtype | None
    shape: tuple[int, ...]
    chunks: tuple[Chunk, ...]
    was_sharded: bool = False

    @property
    def nbytes(self) -> int:
        return self.chunks[0].length if self.dtype is None else math.prod(self.shape) * self.dtype.itemsize


class _ChunkSink(Sink):
    """Sums the archive around the values. The values' own CRC is the one that `torch.save` computes anyway."""

    def __init__(self, stream: IO[bytes], tensor: Tensor) -> None:
        super().__init__(stream)
        self.address, self.nbytes = tensor.data_ptr(), tensor.nbytes
        self.length = self.frame_crc = 0
        self.values_at: int | None = None
        self.values_crc: int | None = None

    def take(self, data: Any) -> None:
        if self.nbytes and len(data) == self.nbytes and np.frombuffer(data, np.uint8).ctypes.data == self.address:
            self.values_at = self.length
        else:
            if self.values_at == self.length - self.nbytes and data[:4] == _ZIP_DESCRIPTOR:
                self.values_crc = int.from_bytes(data[4:8], "little")
            self.frame_crc = crc32(data, self.frame_crc)
        self.stream.write(data)
        self.length += len(data)


def write_tensor(stream: IO[bytes], file: str, tensor: Tensor, offsets: Sequence[int]) -> Chunk:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not tensor.is_contiguous() or tensor.untyped_storage().nbytes() != tensor.nbytes:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    start, sink = stream.tell(), _ChunkSink(stream, tensor)
    torch.save(tensor, sink)  # type: ignore[arg-type]
    sink.flush()
    box = (tuple(offsets), tuple(tensor.shape))
    if sink.values_at is None:
        return Chunk(*box, file, start, sink.length, frame_crc=sink.frame_crc)
    if sink.values_crc is None or not torch.serialization.get_crc32_options():
        sink.values_crc = crc32(raw_bytes(tensor))
    return Chunk(*box, file, start, sink.length, start + sink.values_at, sink.values_crc, sink.frame_crc)


def write_bytes(stream: IO[bytes], file: str, data: bytes) -> Chunk:
    start = stream.tell()
    stream.write(data)
    return Chunk((), (), file, start, len(data), frame_crc=crc32(data))


class Reader(contextlib.AbstractContextManager):
    """Reads from the data files of one folder.

    With `check_behind`, threads sum whole chunks while later ones are read, and nothing is known to be sound until
    the `with` block has ended.
    """

    def __init__(self, folder: StoragePath, check_behind: bool = False) -> None:
        self.folder = folder
        self._summers = ThreadPoolExecutor(_SUMMING_THREADS, "checksum") if check_behind else None
        self._sums: list[tuple[Chunk, Future[int]]] = []
        self._streams: dict[str, Any] = {}
        self._checked: set[tuple[str, int]] = set()

    def __exit__(self, *details: object) -> None:
        while self._streams:
            self._streams.popitem()[1].close()
        if self._summers is not None:
            self._summers.shutdown()
        for chunk, found in self._sums:
            self._compare(chunk, found.result(), chunk.values_crc)

    def stream(self, file: str) -> Any:
        if file not in self._streams:
            self._streams[file] = (self.folder / file).open()
        return self._streams[file]

    def whole(self, stored: Stored) -> Tensor:
        return self.box(stored, (0,) * len(stored.shape), stored.shape)

    def box(self, stored: Stored, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """The part of a tensor that starts at `offsets`. Only chunks that overlap it are touched."""
        assert stored.dtype is not None
        result = host_empty(sizes, stored.dtype)
        for chunk in stored.chunks:
            low = [max(pair) for pair in zip(offsets, chunk.offsets, strict=True)]
            high = [min(a + m, b + n) for a, m, b, n in zip(offsets, sizes, chunk.offsets, chunk.sizes, strict=True)]
            if all(a < b for a, b in zip(low, high, strict=True)):
                self._fill(result[_slices(low, high, offsets)], chunk, _slices(low, high, chunk.offsets))
        return result

    def archive(self, chunk: Chunk) -> io.BytesIO:
        """A chunk with no known values range, for `torch.load`."""
        data = self._read(chunk.file, chunk.start, chunk.length)
        self._compare(chunk, crc32(data), chunk.frame_crc)
        return io.BytesIO(data)

    def check(self, stored: Stored) -> None:
        for chunk in stored.chunks:
            if chunk.values_start is None or stored.dtype is None:
                self.archive(chunk)
            else:
                self._check_once(chunk, stored.dtype)

    def _fill(self, target: Tensor, chunk: Chunk, wanted: tuple[slice, ...]) -> None:
        if chunk.values_start is None:
            try:
                target.copy_(torch.load(self.archive(chunk), map_location="cpu", weights_only=True)[wanted])
            except (ValueError, IndexError, EOFError, OSError) as error:
                raise damaged(str(self.folder / chunk.file), f"cannot be read ({error})") from error
        elif tuple(target.shape) == tuple(chunk.sizes) and target.is_contiguous():
            self._scan(chunk, target.nbytes, raw_bytes(target))
        else:
            self._check_once(chunk, target.dtype)
            row_bytes = math.prod(chunk.sizes[1:]) * target.dtype.itemsize
            step = max(1, _BLOCK_BYTES // row_bytes)
            for first in range(0, len(target), step):
                part = target[first : first + step]
                direct = part.is_contiguous() and part.shape[1:] == tuple(chunk.sizes[1:])
                rows = part if direct else part.new_empty((len(part), *chunk.sizes[1:]))
                self._read_into(chunk.file, chunk.values_start + (wanted[0].start + first) * row_bytes, raw_bytes(rows))
                if not direct:
                    part.copy_(rows[(slice(None), *wanted[1:])])

    def _check_once(self, chunk: Chunk, dtype: torch.dtype) -> None:
        if chunk.values_crc is not None and (chunk.file, chunk.start) not in self._checked:
            self._scan(chunk, math.prod(chunk.sizes) * dtype.itemsize, None)
            self._checked.add((chunk.file, chunk.start))

    def _scan(self, chunk: Chunk, nbytes: int, keep: memoryview | None) -> None:
        """Read and check all of a chunk, leaving its values in `keep`."""
        assert chunk.values_start is not None
        head = self._read(chunk.file, chunk.start, chunk.values_start - chunk.start)
        if keep is not None and self._summers is not None and nbytes >= _READ_BYTES:
            self._read_into(chunk.file, chunk.values_start, keep)
            self._sums.append((chunk, self._summers.submit(crc32, keep)))
        else:
            scratch, crc = memoryview(bytearray(min(nbytes, _READ_BYTES) if keep is None else 0)), 0
            for at in range(0, nbytes, _READ_BYTES):
                piece = scratch[: nbytes - at] if keep is None else keep[at : at + _READ_BYTES]
                self._read_into(chunk.file, chunk.values_start + at, piece)
                if chunk.values_crc is not None:
                    crc = crc32(piece, crc)
            self._compare(chunk, crc, chunk.values_crc)
        tail = self._read(chunk.file, chunk.values_start + nbytes, chunk.length - len(head) - nbytes)
        self._compare(chunk, crc32(head + tail), chunk.frame_crc)

    def _compare(self, chunk: Chunk, found: int, expected: int | None) -> None:
        if expected is not None and found != expected:
            where = f"bytes {chunk.start} to {chunk.start + chunk.length}"
            raise damaged(str(self.folder / chunk.file), f"is corrupt: {where} do not match their checksum")

    def _read(self, file: str, start: int, length: int) -> bytearray:
        data = bytearray(length)
        self._read_into(file, start, memoryview(data))
        return data

    def _read_into(self, file: str, start: int, target: memoryview) -> None:
        stream = self.stream(file)
        stream.seek(start)
        while len(target):
            if not (count := stream.readinto(target)):
                raise damaged(str(self.folder / file), "is truncated")
            target = target[count:]


def _slices(low: Sequence[int], high: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - zero, b - zero) for a, b, zero in zip(low, high, origin, strict=True))


# CRC-32, from zlib-ng where it is installed: the same values, several times as fast as most builds of zlib.


_LIBRARY = "zlib_ng.zlib_ng" if importlib.util.find_spec("zlib_ng") else "zlib"

crc32: Callable[..., int] = importlib.import_module(_LIBRARY).crc32
