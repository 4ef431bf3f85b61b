"""Folders in the format of `torch.distributed.checkpoint`: torchtitan's, and the parts of Accelerate's."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_mixedprec.checkpoint.errors import CheckpointError, damaged
from lightning_mixedprec.checkpoint.format import sharded, stock, tree
from lightning_mixedprec.checkpoint.format.chunks import Reader, Stored
from lightning_mixedprec.checkpoint.importing.run import WITHOUT_OPTIMIZER, Run, Unread, read_all
from lightning_mixedprec.checkpoint.storage.memory import host_empty
from lightning_mixedprec.checkpoint.storage.path import StoragePath


def read_entries(path: Path, trusted: bool, wanted: Callable[[str], bool] = bool) -> tuple[dict[str, Any], list[str]]:
    """The saved dictionary, with "model" as "state_dict"; and its entries that were not wanted, nor unpickled."""
    folder = sharded.Folder(StoragePath.of(path), not trusted, check_behind=False)
    if not folder.is_stock or (path / stock.REST).is_file():
        raise CheckpointError(f"{path} is a Lightning checkpoint already. Give it to fit as ckpt_path.")
    entries: dict[str, Any] = {}
    others: dict[str, None] = {}
    with folder.reading() as reader:
        for key, item in folder.index.items.items():
            at = folder.index.paths[key]
            if not wanted(str(at[0])) and (len(at) > 1 or item.dtype is None):
                others[str(at[0])] = None
            elif item.dtype is None:
                stock.put(entries, at, tree.unpickled(reader.archive(item.chunks[0]), f"{path} ({key})", not trusted))
            elif sum(math.prod(chunk.sizes) for chunk in item.chunks) != math.prod(item.shape):
                raise damaged(str(path), f"has parts of {key} that do not add up to one tensor")
            else:
                stock.put(entries, at, Unread(item.dtype, item.shape, partial(_read, folder.place, item)))
    return entries, list(others)


def _read(folder: StoragePath, stored: Stored) -> Tensor:
    """With one file open at a time, since there may be thousands."""
    assert stored.dtype is not None
    result = host_empty(stored.shape, stored.dtype)
    for chunk in stored.chunks:
        box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
        with Reader(folder) as reader:
            result[box] = reader.box(Stored(stored.dtype, stored.shape, (chunk,)), chunk.offsets, chunk.sizes)
    return result


def read_torchtitan(path: Path, trusted: bool, with_optimizer: bool) -> Run:
    """Its weights are at the top level, or in earlier releases below "model"."""
    known = {"state_dict", "train_state", "lr_scheduler", *(["optimizer"] if with_optimizer else [])}
    entries, others = read_entries(path, trusted, known.__contains__)
    weights = entries.get("state_dict") or {name: value for name, value in entries.items() if isinstance(value, Unread)}
    if not weights:
        raise CheckpointError(
            f'{path} has no weights at its top level or below "model". It holds {[*entries, *others]}.'
        )
    progress = read_all(entries.get("train_state", {}))
    run = Run("torchtitan" if progress else "torch.distributed.checkpoint", [weights], left_out=others)
    run.step = int(progress["step"]) if "step" in progress else None
    run.left_out += [f"train_state.{name}" for name in progress if name != "step"]
    run.schedulers = [read_all(entries["lr_scheduler"])] if "lr_scheduler" in entries else []
    if saved := entries.get("optimizer"):
        run.optimizers = [saved if "param_groups" in saved else _unflattened(saved)]
    return run


def _unflattened(flat: dict[str, Any]) -> dict[str, Any]:
    """From "state.<name>.<field>" and "param_groups.<name>.<setting>", with a group for each parameter."""
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for key, value in flat.items():
        part, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        parts[part].setdefault(name, {})[field] = value
    if nested := parts["state"].keys() - parts["param_groups"].keys():
        raise CheckpointError(f"The optimizer has nested state, such as {min(nested)}. {WITHOUT_OPTIMIZER}")
    groups = [{**settings, "params": [name]} for name, settings in parts["param_groups"].items()]
    return {"state": parts["state"], "param_groups": groups}
