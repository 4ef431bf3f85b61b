"""A checkpoint of either format opened by one process, which reads tensors a few rows at a time."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.format import full, sharded, tree
from lightning_mixedprec.checkpoint.format.chunks import Chunk, Reader, Stored
from lightning_mixedprec.checkpoint.format.record import summarize
from lightning_mixedprec.checkpoint.loading import find
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.compat.dcp import file_position
from lightning_mixedprec.core.names import canonical


@dataclass
class CheckpointReader:
    place: StoragePath
    kind: str
    summary: dict[str, Any]
    files: dict[str, int]
    items: dict[tree.Path, Stored]
    reader: Reader
    # The strides of tensors that a single file holds in another order than row by row.
    strided: dict[Stored, tuple[int, ...]] = field(default_factory=dict)

    def weights(self, entry: str = "state_dict") -> dict[str, Stored]:
        return {
            canonical(str(path[1])): item
            for path, item in self.items.items()
            if path[0] == entry and len(path) == 2 and item.dtype is not None
        }

    def rows(self, stored: Stored, first: int, count: int) -> Tensor:
        if not stored.shape:
            return self.reader.whole(stored)
        if stored in self.strided:
            (chunk,) = stored.chunks
            span = self.reader.whole(Stored(stored.dtype, tuple(chunk.sizes), (chunk,)))
            return span.as_strided(stored.shape, self.strided[stored])[first : first + count]
        offsets = (first,) + (0,) * (len(stored.shape) - 1)
        return self.reader.box(stored, offsets, (min(count, stored.shape[0] - first), *stored.shape[1:]))

    def verify(self) -> None:
        """Read every chunk of a folder. A single file was checked when it was opened."""
        if self.kind == "sharded":
            for item in set(self.items.values()):
                self.reader.check(item)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str], weights_only: bool | None, verify: bool = True) -> Iterator[CheckpointReader]:
    place = find(path)
    if not place.is_file():
        folder = sharded.Folder(place, weights_only, hold=True, check_behind=False)
        with folder.reading() as reader:
            index = folder.index
            summary = summarize(folder.skeleton(reader)) if folder.is_stock else index.summary
            items = {index.paths[key]: item for key, item in index.items.items()}
            yield CheckpointReader(place, "sharded", summary, index.files, items, reader)
        return
    with full.on_disk(place) as file:
        if full.is_legacy(file):
            raise CheckpointError(
                f"{place} is in torch's format from before 1.6. Convert it first: consolidate({str(place)!r}, file)."
            )
        if verify:
            full.verify(file, str(place))
        # Mapping the file instead would count every page that was read against the process.
        checkpoint = full.read(file, str(place), weights_only, map_location="meta")
        on_disk = StoragePath.of(file)
        with Reader(on_disk.parent) as reader:
            source = CheckpointReader(
                place, "full", summarize(checkpoint), {place.name: os.path.getsize(file)}, {}, reader
            )
            for at, tensor in tree.split(checkpoint, allow_meta=True)[1].values():
                source.items[at] = stored = located(tensor, on_disk.name)
                if not tensor.is_contiguous():
                    source.strided[stored] = tensor.stride()
            yield source


def located(tensor: Tensor, file: str) -> Stored:
    """Where a tensor from `torch.load(map_location="meta")` lies in its file."""
    start = file_position(tensor) + int(tensor.storage_offset()) * tensor.itemsize
    sizes = tuple(tensor.shape)
    if not tensor.is_contiguous():
        sizes = (1 + sum((size - 1) * stride for size, stride in zip(sizes, tensor.stride(), strict=True)),)
    chunk = Chunk((0,) * len(sizes), sizes, file, start, math.prod(sizes) * tensor.itemsize, start)
    return Stored(tensor.dtype, tuple(tensor.shape), (chunk,))
