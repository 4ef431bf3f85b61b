"""The files that a served model needs beside its weights: a tokenizer's or processor's, and the model's own code."""

import inspect
import io
import os
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.storage.memory import raw_bytes
from lightning_mixedprec.compat.lightning import rank_zero_warn

_PUBLISHED = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.spm", "*.tiktoken", "normalizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*"),
    *("*processor_config.json", "tokenization_*.py", "*processing_*.py"),
)
# A processor holds a tokenizer, so it comes first.
_BASES = {
    "transformers.processing_utils": "ProcessorMixin",
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "transformers.image_processing_base": "ImageProcessingMixin",
    "transformers.feature_extraction_utils": "FeatureExtractionMixin",
}
_PACKED: "weakref.WeakKeyDictionary[Any, tuple[str, dict[str, bytes]]]" = weakref.WeakKeyDictionary()


def pack_held(owners: Iterable[object], models: Mapping[str, Mapping[str, Any]]) -> dict[str, Tensor]:
    """For each model, a zip archive of the tokenizer or processor that is an attribute of one of `owners`."""
    held = {id(value): value for owner in owners if owner is not None for value in vars(owner).values()}.values()
    packed = {}
    for path, model in models.items():
        if model.get("library") == "diffusers":
            continue
        try:
            files = _files_for(held, model.get("base", model).get("source"))
        except Exception as error:
            # A checkpoint is worth more than its export.
            rank_zero_warn(f"The model at {path!r} will export without its tokenizer: {error!r}")
            continue
        if files:
            packed[path] = _zipped(files)
    return packed


def _files_for(held: Iterable[Any], source: str | None) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for module, name in _BASES.items():
        # A library that was never imported has made none of them.
        found = [
            value for value in held if module in sys.modules and isinstance(value, vars(sys.modules[module])[name])
        ]
        if len(found) > 1:  # such as a student's and a teacher's
            found = [value for value in found if getattr(value, "name_or_path", None) == source]
        if found:
            files = {**_cached_files(found[0]), **files}
    return files


def _cached_files(preprocessor: Any) -> dict[str, bytes]:
    """Writing a large tokenizer takes longer than a background save's pause."""
    settings = f"{preprocessor!r} {getattr(preprocessor, 'chat_template', None)}"
    if _PACKED.get(preprocessor, ("",))[0] != settings:
        _PACKED[preprocessor] = settings, saved_by(preprocessor)
    return _PACKED[preprocessor][1]


def saved_by(preprocessor: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        preprocessor.save_pretrained(folder)
        return _read(Path(folder), ("**/*",))


def published_with(source: str | None, revision: str | None = None, download: bool = False) -> dict[str, bytes]:
    """The tokenizer's or processor's files in a model's folder, or in its repository on the Hub."""
    folder = published_folder(source, revision)
    if download and source and not os.path.isdir(source):
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(source, allow_patterns=list(_PUBLISHED)))
    return {} if folder is None else _read(folder, _PUBLISHED)


def published_folder(source: str | None, revision: str | None) -> Path | None:
    """Where a model's published files are on this machine. Nothing is downloaded."""
    if not source:
        return None
    if os.path.isdir(source):
        return Path(source)
    try:
        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(source, "config.json", revision=revision)
    except (ImportError, ValueError):  # a folder that is gone is no valid name
        return None
    return Path(config).parent if isinstance(config, str) else None


def own_code(classes: Iterable[type]) -> dict[str, str]:
    """The source files of those classes that transformers does not ship, as `save_pretrained` copies them."""
    from transformers.dynamic_module_utils import get_relative_import_files

    files = [inspect.getfile(kind) for kind in classes]
    needed = [Path(name) for file in files for name in (file, *get_relative_import_files(file))]
    return {file.name: file.read_text(encoding="utf-8") for file in needed}


def unzipped(archive: Tensor) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(raw_bytes(archive))) as files:
        return {name: files.read(name) for name in files.namelist()}


def check_names(files: Iterable[str]) -> None:
    for name in files:
        if Path(name).anchor or ".." in Path(name).parts:
            raise CheckpointError(f"The checkpoint names a file outside the export's folder: {name!r}.")


def _zipped(files: Mapping[str, bytes]) -> Tensor:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return torch.frombuffer(bytearray(data.getbuffer()), dtype=torch.uint8)


def _read(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    files = [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
