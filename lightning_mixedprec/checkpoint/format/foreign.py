"""Telling which other trainer wrote a folder. Its checkpoints are not damaged: they need `import`."""

import re
import shlex

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.core.names import some

DEEPSPEED, TRANSFORMERS, ACCELERATE = "DeepSpeed", "transformers' Trainer", "Accelerate"
_ACCELERATES = re.compile(r"pytorch_model_fsdp.*|optimizer(_\d+)?(\.bin)?|random_states_\d+\.pkl")
_MOST_LOOKED_INTO = 16


def writer_of(folder: StoragePath) -> str | None:
    """For a folder with no index of its own. transformers' `Trainer` saves through the other two."""
    names = folder.names()
    if "trainer_state.json" in names and ("optimizer.pt" in names or any(map(_holds_weights, names))):
        return TRANSFORMERS
    if "latest" in names or any(
        name.endswith("model_states.pt") for name in (*names, *(folder / "checkpoint").names())
    ):
        return DEEPSPEED
    return ACCELERATE if any(map(_ACCELERATES.fullmatch, names)) else None


def _holds_weights(name: str) -> bool:
    return name == "latest" or name.endswith(".safetensors") or name.startswith(("pytorch_model", "adapter_model"))


def how_to_import(folder: StoragePath) -> str:
    """The end of a sentence. Accelerate's parts are in torch's format, but the run is the folder around them."""
    whole = folder.parent if _ACCELERATES.fullmatch(folder.name) else folder
    return (
        f"convert it, and resume from the result:\n  lightning-mixedprec import {shlex.quote(str(whole))} imported.ckpt"
    )


def refuse_foreign(folder: StoragePath) -> None:
    if trainer := writer_of(folder):
        raise CheckpointError(f"{folder} was written by {trainer}. To continue its run, {how_to_import(folder)}")
    refuse_other_folder(folder)


def refuse_other_folder(folder: StoragePath) -> None:
    """One that holds checkpoints, or a model alone."""
    names = sorted(folder.names())
    folders = [name for name in names if not name.startswith(".") and not name.endswith(".distcp")]
    inner = [folder / name for name in folders[:_MOST_LOOKED_INTO]]
    if found := [place.name for place in inner if (place / atomic.INDEX).is_file() or writer_of(place)]:
        raise CheckpointError(
            f"{folder} is no checkpoint, but holds some: {some(found)}. Name one. If another trainer wrote it, "
            "`lightning-mixedprec import` converts it."
        )
    if weights := [name for name in names if name.endswith((".safetensors", ".bin"))]:
        raise CheckpointError(
            f"{folder} holds a model's weights ({some(weights)}) and no run to continue. "
            "Start from them with from_pretrained or load_state_dict."
        )
