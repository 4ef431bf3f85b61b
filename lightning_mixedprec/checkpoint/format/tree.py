"""Taking the tensors out of a nested checkpoint, and putting them back."""

import copy
import io
import pickle
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.core.dtensors import like, local
from lightning_mixedprec.fsdp.shard_rules import is_split

Path = tuple[str | int, ...]

RECORD = "lightning_mixedprec"
PREPROCESSORS = "preprocessors"
_HOLE = "__stored_tensor__"
# WeightAveraging keeps the trained weights under the last of these.
MODEL_KEYS = ("state_dict", "optimizer_states", "current_model_state")
LARGE_BYTES = 1 << 20


def split(
    checkpoint: dict[str, Any], allow_meta: bool = False
) -> tuple[dict[str, Any], dict[str, tuple[Path, Tensor]]]:
    """The checkpoint with holes for its weights, optimizer state and other large tensors; and those, by key."""
    tensors: dict[str, tuple[Path, Tensor]] = {}
    names = [optimizer["parameters"] for optimizer in checkpoint.get(RECORD, {}).get("optimizers", [])]

    def take(path: Path, value: Any) -> Any:
        if not isinstance(value, DTensor):
            dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_quantized
            is_exported = path[0] in MODEL_KEYS or path[:2] == (RECORD, PREPROCESSORS)
            if not dense or not (is_exported or value.nbytes >= LARGE_BYTES):
                return value
        if value.is_meta and not allow_meta:
            raise CheckpointError(f"{'.'.join(map(str, path))} is on the meta device, so it has no values to save.")
        if isinstance(value, DTensor) and type(local(value)) not in (Tensor, nn.Parameter):
            value = like(value, _unwrapped(local(value), path))
        match path:
            case ("optimizer_states", int(number), "state", str(index), *rest) if index.isdigit():
                if number < len(names) and int(index) < len(names[number]):
                    path = ("optimizer_states", number, "state", names[number][int(index)] or index, *rest)
        key = ".".join(map(str, path))
        while key in tensors:
            key += "'"
        tensors[key] = (path, value)
        return {_HOLE: key}

    return rebuild(checkpoint, (), take), tensors


def _unwrapped(shard: Any, path: Path) -> Tensor:
    """The values of a shard whose class only wraps them, as FP8 training weights do."""
    names = shard.__tensor_flatten__()[0] if hasattr(shard, "__tensor_flatten__") else []
    inner = [getattr(shard, name) for name in names]
    plain = [tensor for tensor in inner if (tensor.shape, tensor.dtype) == (shard.shape, shard.dtype)]
    if len(plain) != 1 or type(plain[0]) is not Tensor:
        raise CheckpointError(
            f"{'.'.join(map(str, path))} is sharded as a {type(shard).__name__}, and quantized shards cannot be saved"
            " exactly. Use an optimizer with plain state, such as MasterAdamW with bf16 moments."
        )
    return plain[0]


def join(skeleton: dict[str, Any], tensor: Callable[[str], Any]) -> dict[str, Any]:
    return rebuild(skeleton, (), lambda _, value: tensor(value[_HOLE]) if _is_hole(value) else value)


def hole(key: str) -> dict[str, str]:
    return {_HOLE: key}


class _RefusingShards(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Before a shard could start a gather on this rank alone."""
        if type(value) is DTensor or is_split(value):
            raise CheckpointError(
                "The checkpoint holds a sharded tensor inside an object, such as a module among the hyperparameters,"
                " and only one rank's part of it would be saved. Keep tensors in dicts and lists, and leave modules out"
                " with save_hyperparameters(ignore=[...])."
            )
        return NotImplemented


def pickled(skeleton: Any) -> bytes:
    torch.save(skeleton, buffer := io.BytesIO(), SimpleNamespace(__name__="pickle", Pickler=_RefusingShards))
    return buffer.getvalue()


def unpickled(source: Any, file: str, weights_only: bool | None, **options: Any) -> Any:
    try:
        return torch.load(source, weights_only=weights_only, **{"map_location": "cpu", **options})
    except pickle.UnpicklingError as error:
        culprit = next((line.strip() for line in str(error).splitlines() if "WeightsUnpickler error" in line), error)
        raise CheckpointError(
            f"{file} holds more than tensors and plain values, and unpickling it could run code."
            f" If you trust it, pass weights_only=False (--trust on the command line).\n{culprit}"
        ) from error


def _is_hole(value: Any) -> bool:
    return type(value) is dict and _HOLE in value


def rebuild(value: Any, path: Path, leaf: Callable[[Path, Any], Any]) -> Any:
    """Map `leaf` over nested dicts, lists and tuples. A container is copied only if something in it changes."""
    if isinstance(value, dict) and not _is_hole(value):
        new: Mapping[Any, Any] = {key: rebuild(item, (*path, str(key)), leaf) for key, item in value.items()}
        if all(new[key] is item for key, item in value.items()):
            return value
        # A copy keeps the class and attributes, such as a state dict's module versions.
        result = copy.copy(value)
        for key, item in new.items():
            result[key] = item
        return result
    if isinstance(value, (list, tuple)):
        items = [rebuild(item, (*path, index), leaf) for index, item in enumerate(value)]
        if all(a is b for a, b in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return leaf(path, value)
