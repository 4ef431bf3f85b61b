"""Reading the sharded folders of Lightning's `ModelParallelStrategy` and `FSDPStrategy`, which keep no checksums."""

import io
import pickle
from typing import Any

from lightning_mixedprec.checkpoint.errors import CheckpointError, damaged
from lightning_mixedprec.checkpoint.format import tree
from lightning_mixedprec.checkpoint.format.chunks import Chunk, Reader, Stored
from lightning_mixedprec.checkpoint.format.foreign import how_to_import
from lightning_mixedprec.checkpoint.format.index import Index
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.compat.dcp import load_metadata

REST = "meta.pt"


def read_index(data: bytes, folder: StoragePath, weights_only: bool | None) -> Index:
    try:
        metadata = load_metadata(data, trusted=weights_only is False)
    except (pickle.UnpicklingError, EOFError, ValueError, AttributeError) as error:
        raise damaged(str(folder / atomic.INDEX), f"cannot be read safely ({error})") from error
    files: dict[str, int] = {}
    places = {(at.fqn, tuple(at.offset or ())): place for at, place in metadata.storage_data.items()}

    def chunk(key: str, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> Chunk:
        place = places[key, offsets]
        return Chunk(offsets, sizes, place.relative_path, place.offset, place.length)

    for place in metadata.storage_data.values():
        files[place.relative_path] = max(files.get(place.relative_path, 0), place.offset + place.length)
    items: dict[str, Stored] = {}
    paths: dict[str, Any] = {}
    for key, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks"):
            chunks = tuple(chunk(key, tuple(box.offsets), tuple(box.sizes)) for box in entry.chunks)
            items[key] = Stored(entry.properties.dtype, tuple(entry.size), chunks, len(chunks) > 1)
        else:
            items[key] = Stored(None, (), (chunk(key, (), ()),))
        top, *rest = (metadata.planner_data or {}).get(key, (key,))
        top = "state_dict" if top == "model" else top
        number = top.removeprefix("optimizer_")
        paths[key] = ("optimizer_states", int(number), *rest) if number.isdigit() else (top, *rest)
    return Index({}, files, items, paths)


def read_skeleton(index: Index, reader: Reader, weights_only: bool | None) -> dict[str, Any]:
    """The checkpoint in the shape of a single-file one. Its optimizer state is keyed by parameter name."""
    rest = reader.folder / REST
    if not rest.is_file():
        raise CheckpointError(
            f"{reader.folder} has no {REST}, so Lightning did not write it, or not to the end. If another trainer "
            f"did, such as Accelerate or torchtitan, {how_to_import(reader.folder)}"
        )
    skeleton = tree.unpickled(io.BytesIO(rest.read()), str(rest), weights_only)
    for key, item in index.items.items():
        value = tree.hole(key)
        if item.dtype is None:
            value = tree.unpickled(reader.archive(item.chunks[0]), f"{reader.folder} ({key})", weights_only)
        put(skeleton, index.paths[key], value)
    if "state_dict" not in skeleton:
        raise CheckpointError(f"{reader.folder} is not a Lightning checkpoint: it has no weights of a module.")
    for optimizer in skeleton.get("optimizer_states", []):
        optimizer.setdefault("state", {})  # an empty dictionary leaves no trace in such a folder
    return skeleton


def put(node: Any, path: tree.Path, value: Any) -> None:
    for step, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(step, int):
            node.extend([None] * (step + 1 - len(node)))
        if following is None:
            node[step] = value
        elif (node[step] if isinstance(step, int) else node.get(step)) is None:
            node[step] = [] if isinstance(following, int) else {}
        node = node[step]
