"""The folders of Accelerate's `save_state` and of transformers' `Trainer`, which share most of their files."""

import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch

from lightning_mixedprec.checkpoint.errors import CheckpointError, damaged
from lightning_mixedprec.checkpoint.importing.deepspeed import read_deepspeed, tagged_folder
from lightning_mixedprec.checkpoint.importing.distributed import read_entries
from lightning_mixedprec.checkpoint.importing.run import Run, Unread, read_all, unpickled
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.names import some
from lightning_mixedprec.weights.file_tensors import Converted, FileTensor, InSafetensors, Traced
from lightning_mixedprec.weights.lazy_tensor import take_origin
from lightning_mixedprec.weights.pretrained import from_pretrained

# `n` is the number of the model or optimizer, and `more` the same from the second on. Under FSDP the `Trainer` also
# writes a copy for serving, so the files that it resumes from come first.
_MODELS = (
    *("pytorch_model_fsdp_{n}", "pytorch_model_fsdp{more}.bin", "model{more}.safetensors", "pytorch_model{more}.bin"),
    *("model{more}.safetensors.index.json", "pytorch_model{more}.bin.index.json"),
    *("adapter_model{more}.safetensors", "adapter_model{more}.bin"),
)
_OPTIMIZERS = ("optimizer_{n}", "optimizer{more}.bin", "optimizer{more}.pt")
_SCHEDULERS = ("scheduler{more}.bin", "scheduler{more}.pt")


def read_accelerate(path: Path, trainer: str, trusted: bool, with_optimizer: bool) -> Run:
    if own := sorted(file.name for file in path.iterdir() if re.fullmatch(r".*_rank\d+\.bin", file.name)):
        raise CheckpointError(
            f"{path} has a pickle of each rank's own objects ({some(own)}), which only those ranks can read. Load it"
            ' in Accelerate, and save it again with state_dict_type="SHARDED_STATE_DICT" and use_dcp=True.'
        )
    if (engine := tagged_folder(path)) is not None:
        run, used = (
            read_deepspeed(engine, trusted, with_optimizer),
            [engine, path / "latest", *path.glob("zero_to_*.py")],
        )
        run.trainer = trainer
    else:
        models, optimizers = _numbered(path, _MODELS), _numbered(path, _OPTIMIZERS) if with_optimizer else []
        # PEFT puts an adapter that is not called "default" in a folder of its name.
        if not models and len(models := sorted(path.glob("*/adapter_model.*"))) > 1:
            raise CheckpointError(
                f"{path} has several adapters ({some(file.parent.name for file in models)}). Copy the files of the one"
                " that trained into the folder itself."
            )
        if not models:
            raise CheckpointError(f"{path} has no file of weights, so {trainer} did not finish this save.")
        run = Run(trainer, [_weights(file, trusted) for file in models])
        run.optimizers = [_optimizer(file, trusted) for file in optimizers]
        used = [*models, *(file.parent for file in models), *optimizers, *path.glob("*model-*-of-*")]
    if schedulers := _numbered(path, _SCHEDULERS):
        run.schedulers = [read_all(unpickled(file, trusted)) for file in schedulers]
    if (scaler := path / "scaler.pt").is_file():
        run.loss_scale = read_all(unpickled(scaler, trusted))
    if (progress := path / "trainer_state.json").is_file():
        run.step = int(json.loads(progress.read_bytes())["global_step"])
    run.left_out += sorted(file.name for file in {*path.iterdir()} - {*used, *schedulers, scaler, progress})
    return run


def _numbered(path: Path, patterns: tuple[str, ...]) -> list[Path]:
    def files() -> Iterator[Any]:
        for number in count():
            names = (pattern.format(n=number, more=f"_{number}" if number else "") for pattern in patterns)
            yield next((path / name for name in names if (path / name).exists()), None)

    return list(takewhile(bool, files()))


def _optimizer(file: Path, trusted: bool) -> dict[str, Any]:
    return read_entries(file, trusted)[0]["optimizer"] if file.is_dir() else unpickled(file, trusted)


def _weights(file: Path, trusted: bool) -> dict[str, Any]:
    if file.is_dir():
        return read_entries(file, trusted)[0]["state_dict"]
    names = set(json.loads(file.read_bytes())["weight_map"].values()) if file.suffix == ".json" else {file.name}
    parts = sorted(file.with_name(name) for name in names)
    if ".bin" in file.suffixes:
        return {name: value for part in parts for name, value in unpickled(part, trusted).items()}
    from safetensors import SafetensorError

    sources: dict[str, FileTensor] = {}
    for part in parts:
        try:
            sources |= InSafetensors.all_in(str(part))
        except SafetensorError as error:
            raise damaged(str(part), f"cannot be read ({error})") from error
    if file.name.startswith("model.") and _is_of_transformers(file.parent):
        sources = _as_its_modules_hold_them(file.parent, sources)
    unread = {source: Unread(source.dtype, tuple(source.shape), source.read) for source in sources.values()}
    return {name: unread[source] for name, source in sources.items()}


def _is_of_transformers(folder: Path) -> bool:
    if not (folder / "config.json").is_file() or find_spec("transformers") is None:
        return False
    import transformers

    config = json.loads((folder / "config.json").read_bytes())
    is_plain = not config.get("auto_map") and not config.get("quantization_config")
    return is_plain and hasattr(transformers, (config.get("architectures") or [""])[0])


def _as_its_modules_hold_them(folder: Path, sources: dict[str, FileTensor]) -> dict[str, FileTensor]:
    """`save_pretrained` renames tensors and splits experts, while the optimizer's state follows the modules.

    What the run added to its model, or resized, has no place in the class and stays as it was saved.
    """
    tensors = from_pretrained(folder, dtype=torch.float32, ignore_mismatched_sizes=True).state_dict(keep_vars=True)
    origins = {tensor: take_origin(tensor) for tensor in set(tensors.values())}
    placed = {name: origins[tensor] for name, tensor in tensors.items() if origins[tensor] is not None}
    taken = {key for origin in placed.values() for key in _keys_behind(origin)}
    return placed | {key: source for key, source in sources.items() if key not in taken}


def _keys_behind(source: FileTensor) -> Iterator[str]:
    if isinstance(source, InSafetensors):
        yield source.key
    elif isinstance(source, Converted):
        for part in tensors_in((source.args, source.kwargs)):
            yield from _keys_behind(part.source) if isinstance(part, Traced) else ()
