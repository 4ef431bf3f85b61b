"""What we need of torch's checkpoint formats that has no public name."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lightning_mixedprec.checkpoint.format.chunks import Stored

_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
}


def file_position(tensor: Tensor) -> int:
    """Where the storage of a tensor from `torch.load(map_location="meta")` starts in its file."""
    return int(tensor.untyped_storage()._checkpoint_offset)  # type: ignore[arg-type]


def dump_metadata(items: Mapping[str, "Stored"], paths: Mapping[str, Sequence[str | int]]) -> bytes:
    """The `.metadata` pickle through which torch's own tools find `items`."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo

    entries: dict[str, Any] = {}
    places = {}
    for key, item in items.items():
        if item.dtype is None:
            entries[key] = dcp.BytesStorageMetadata()
        else:
            boxes = [dcp.ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in item.chunks]
            entries[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(item.dtype), torch.Size(item.shape), boxes)
        for chunk in item.chunks:
            index = dcp.MetadataIndex(key, None if item.dtype is None else chunk.offsets)
            places[index] = _StorageInfo(chunk.file, chunk.start, chunk.length)
    nesting = {key: tuple(path) for key, path in paths.items()}
    data = io.BytesIO()
    _MetadataPickler(data, 4).dump(dcp.Metadata(entries, nesting, places, dcp.StorageMeta(), CURRENT_DCP_VERSION))
    return data.getvalue()


class _MetadataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ != "TensorProperties":
            return NotImplemented
        # Torch 2.15 added a sixth field, which is optional to it and unreadable to earlier releases.
        build, arguments, state, *_ = value.__reduce_ex__(4)
        return build, arguments, state[:5]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not part of Distributed Checkpoint's metadata")
        return super().find_class(module, name)


def load_metadata(data: bytes, trusted: bool) -> Any:
    """Unpickle a `.metadata` file. Unless it is trusted, it may build only torch's own metadata classes."""
    return pickle.loads(data) if trusted else _MetadataUnpickler(io.BytesIO(data)).load()
