"""Reading the sharded folders of Lightning's `ModelParallelStrategy` and `FSDPStrategy`, which keep no checksums."""

import io
import pickle
from typing import Any

from lightning_mixedprec.checkpoint.errors import CheckpointError, damaged
from lightning_mixedprec.checkpoint.format import tree
from lightning_mixedprec.checkpoint.format.chunks import Chunk, Reader, Stored
from lightning_mixedprec.checkpoint.format.index import Index
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.compat.dcp import load_metadata
from lightning_mixedprec.core.names import some

_REST, _MOST_LOOKED_INTO = "meta.pt", 16
_FROM_WEIGHTS = (
    "its run cannot be resumed here, but you can start from its weights. torch.distributed.checkpoint.format_utils."
    "dcp_to_torch_save(folder, file) puts them in one file, for load_state_dict."
)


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
    rest = reader.folder / _REST
    if not rest.is_file():
        raise CheckpointError(
            f"{reader.folder} has no {_REST}, so Lightning did not write it, or not to the end. If another trainer "
            f"did, such as Accelerate or torchtitan: {_FROM_WEIGHTS}"
        )
    skeleton = tree.unpickled(io.BytesIO(rest.read()), str(rest), weights_only)
    for key, item in index.items.items():
        value = tree.hole(key)
        if item.dtype is None:
            value = tree.unpickled(reader.archive(item.chunks[0]), f"{reader.folder} ({key})", weights_only)
        _put(skeleton, index.paths[key], value)
    if "state_dict" not in skeleton:
        raise CheckpointError(f"{reader.folder} is not a Lightning checkpoint: it has no weights of a module.")
    for optimizer in skeleton.get("optimizer_states", []):
        optimizer.setdefault("state", {})  # an empty dictionary leaves no trace in such a folder
    return skeleton


def refuse_foreign(folder: StoragePath) -> None:
    """For a folder with no index. Another trainer's is not damaged."""
    names = sorted(folder.names())
    folders = [name for name in names if not name.startswith(".") and not name.endswith(".distcp")]
    if inner := [name for name in folders[:_MOST_LOOKED_INTO] if (folder / name / atomic.INDEX).is_file()]:
        raise CheckpointError(
            f"{folder} is no checkpoint, but holds some: {some(inner)}. Name one that Lightning wrote. If another "
            f"trainer wrote them, as Accelerate does: {_FROM_WEIGHTS}"
        )
    if weights := [name for name in names if name.endswith((".safetensors", ".bin"))]:
        raise CheckpointError(
            f"{folder} holds a model's weights ({some(weights)}) and no Lightning checkpoint, so its run cannot be "
            "resumed here. Start from them with from_pretrained or load_state_dict."
        )
    if "latest" in names and "checkpoint" not in names:
        raise CheckpointError(
            f"{folder} was written by DeepSpeed, so its run cannot be resumed here. The zero_to_fp32.py in it puts the "
            "weights in one file, for load_state_dict."
        )
    if any(name.endswith("model_states.pt") for name in (folder / "checkpoint").names()):
        raise CheckpointError(
            f"{folder} was written by DeepSpeed. Convert it to one file with lightning.pytorch.utilities.deepspeed."
            f"convert_zero_checkpoint_to_fp32_state_dict({str(folder)!r}, file), and start from its weights with"
            " load_from_checkpoint(file)."
        )


def _put(node: Any, path: tree.Path, value: Any) -> None:
    for step, following in zip(path, (*path[1:], None), strict=True):
        if isinstance(step, int):
            node.extend([None] * (step + 1 - len(node)))
        if following is None:
            node[step] = value
        elif (node[step] if isinstance(step, int) else node.get(step)) is None:
            node[step] = [] if isinstance(following, int) else {}
        node = node[step]
