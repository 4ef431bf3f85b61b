"""The `.metadata` file of a sharded checkpoint: torch's pickle, followed by our index as JSON and a checksum.

One file serves both readers, so one rename commits a save for both (Note [Atomic save]). `pickle.load` stops at the
end of its own data, and we never unpickle that part.
"""

import json
import math
import re
import sys
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from lightning_mixedprec.checkpoint.errors import FORMAT_VERSION, CheckpointError, check_version, damaged
from lightning_mixedprec.checkpoint.format.chunks import Chunk, Stored
from lightning_mixedprec.checkpoint.format.tree import Path
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.compat.dcp import dump_metadata

_OPENING = b'\n{"lightning_mixedprec_format":'
_FOOTER = re.compile(rb"\nmixedprec-index ([0-9a-f]{16}) ([0-9a-f]{8})\n")
_FOOTER_BYTES = 43
LARGEST = 2**31  # that of 70 B parameters with AdamW on a thousand ranks is about a third as large


@dataclass(frozen=True)
class Index:
    # What `inspect` and `export` need to know, so that they unpickle nothing.
    summary: dict[str, Any]
    files: dict[str, int]
    items: dict[str, Stored]
    paths: dict[str, Path]


def encode(index: Index) -> bytes:
    numbers = {name: number for number, name in enumerate(index.files)}
    items = {
        key: {
            "path": index.paths[key],
            "dtype": item.dtype and str(item.dtype).removeprefix("torch."),
            "shape": item.shape,
            "sharded": item.was_sharded,
            "chunks": [[*chunk[:2], numbers[chunk.file], *chunk[3:]] for chunk in item.chunks],
        }
        for key, item in index.items.items()
    }
    document = {"lightning_mixedprec_format": FORMAT_VERSION, "summary": index.summary}
    text = json.dumps({**document, "files": index.files, "items": items}, separators=(",", ":")).encode()
    body = dump_metadata(index.items, index.paths) + b"\n" + text
    return body + b"\nmixedprec-index %016x %08x\n" % (len(text), zlib.crc32(body))


def read(file: StoragePath) -> bytes:
    if (file.size() or 0) > LARGEST:
        raise CheckpointError(f"{file} is past the limit of {LARGEST:,} bytes for a checkpoint's index. It is damaged.")
    return file.read()


def is_ours(data: bytes) -> bool:
    return _OPENING in data


def decode(data: bytes, file: str) -> Index | None:
    """Our index, or None if the file is only torch's pickle."""
    footer = _FOOTER.fullmatch(data[-_FOOTER_BYTES:])
    if footer is None:
        if _OPENING in data or not data.endswith(b"."):
            raise damaged(file, "is truncated or corrupt")
        return None
    body, length = data[:-_FOOTER_BYTES], int(footer[1], 16)
    if zlib.crc32(body) != int(footer[2], 16) or not body[-length - 1 :].startswith(_OPENING):
        raise damaged(file, "is corrupt: it does not match its checksum")
    try:
        document = json.loads(body[-length:])
    except RecursionError as error:
        raise damaged(file, f"is nested past the limit of {sys.getrecursionlimit():,} levels") from error
    check_version(document["lightning_mixedprec_format"], file)
    files = list(document["files"])
    if any("/" in name or "\\" in name for name in files):
        raise damaged(file, "lists a file outside its folder")
    items = {
        key: Stored(
            item["dtype"] and getattr(torch, item["dtype"]),
            tuple(item["shape"]),
            tuple(Chunk(tuple(c[0]), tuple(c[1]), files[c[2]], *c[3:]) for c in item["chunks"]),
            item["sharded"],
        )
        for key, item in document["items"].items()
    }
    limit = sum(document["files"].values())
    if false := [
        key for key, item in items.items() if item.dtype and math.prod(item.shape) * item.dtype.itemsize > limit
    ]:
        raise damaged(file, f"gives {false[0]} a size past the limit of the {limit:,} bytes that its files hold")
    paths = {key: tuple(item["path"]) for key, item in document["items"].items()}
    return Index(document["summary"], document["files"], items, paths)
