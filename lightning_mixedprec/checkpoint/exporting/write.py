"""Writing a checkpoint's weights as safetensors, in one process that holds one output shard at a time."""

import contextlib
import copy
import importlib.util
import itertools
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.checkpoint.errors import CheckpointError, checkpoint_ranks
from lightning_mixedprec.checkpoint.exporting.reader import CheckpointReader, opened
from lightning_mixedprec.checkpoint.exporting.selection import Folder, Output, choose_model, select
from lightning_mixedprec.checkpoint.format import model_files, tree
from lightning_mixedprec.checkpoint.format.chunks import Stored
from lightning_mixedprec.checkpoint.format.record import saved_rows
from lightning_mixedprec.checkpoint.state.frozen import differing
from lightning_mixedprec.checkpoint.storage import atomic
from lightning_mixedprec.checkpoint.storage.memory import host_empty
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.core.dtypes import HALF_DTYPES, dtype_name, holds_exactly, parse_dtype
from lightning_mixedprec.core.parsing import is_auto, is_unset, parse_bool
from lightning_mixedprec.optim.formats import MASTER
from lightning_mixedprec.optim.masters import master_of
from lightning_mixedprec.weights.pretrained import from_pretrained

_BLOCK_ELEMENTS = 1 << 20
_MOST_ROWS_COMPARED = 1024
_TRAINED = "current_model_state"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_OUR_FILES = re.compile(r".*\.safetensors(\.index\.json)?|(adapter_|generation_)?config\.json")


def export(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    prefix: str | None = None,
    *,
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    weights_only: bool | None = None,
    progress: bool = True,
    merge: bool = False,
    tokenizer: Any = None,
    average: bool | None = None,
) -> str:
    """Write the weights of a checkpoint to the folder `out` as safetensors, and return its path.

    A transformers or diffusers model becomes a folder for `from_pretrained`, and a PEFT model an adapter. Call this in
    one process.

    Args:
        checkpoint: A sharded folder or a single file, by path or URL.
        out: The folder to create, by path or URL.
        dtype: For the weights. By default a transformers model gets the dtype it was published in, and anything else
            stays as it is stored. Protected tensors and buffers always do.
        prefix: The submodule to export, such as `"model"`. By default the only such model that trained, or else
            everything. An empty prefix gives every tensor under its full name.
        max_shard_size: The most bytes in one file, which is also about the memory that is needed.
        overwrite: Whether to replace an earlier export at `out`.
        weights_only: As for `torch.load`. Our sharded checkpoints are exported without unpickling anything.
        progress: Whether to show a progress bar.
        merge: Whether to merge the active LoRA adapters into their base, and write that as a transformers model.
        tokenizer: A tokenizer or processor, or the folder or Hub name of one. By default the one that the module or
            its data module had as an attribute, or else the one published with the model.
        average: Whether to write the average that Lightning's `WeightAveraging` kept, or the weights that the optimizer
            steps. By default the average, if there is one.
    """
    wanted = None if is_unset(dtype) or is_auto(dtype) else parse_dtype(dtype, "dtype")
    limit, target = _parse_size(max_shard_size), StoragePath.of(out)
    if importlib.util.find_spec("safetensors") is None:
        raise ModuleNotFoundError("Export needs safetensors. Run: pip install safetensors")
    with opened(checkpoint, weights_only) as source:
        entry = _entry_to_export(source, None if is_unset(average) else parse_bool(average, "average"))
        folders = select(source.weights(entry), source.summary, prefix, wanted, parse_bool(merge, "merge"))
        path = choose_model(source.summary, prefix)
        model = source.summary.get("models", {}).get(path, {})
        folders.setdefault("", Folder({})).files.update(_tokenizer_files(tokenizer, source, path, model))
        model_files.check_names(folders[""].files)
        _check_free(target, parse_bool(overwrite, "overwrite"), folders[""].files)
        reader = _Values(source, entry)
        if any(output.in_base for output in folders[""].tensors.values()):
            reader.base = PublishedBase(model["base"], source.summary["omitted"], weights_only is False)
        total = sum(reader.nbytes(output) for folder in folders.values() for output in folder.tensors.values())
        from tqdm.auto import tqdm

        bar = tqdm(
            total=total, desc="Exporting", unit="B", unit_scale=True, disable=not parse_bool(progress, "progress")
        )
        with bar, _published(target) as work:
            for place, folder in folders.items():
                _write_folder(work / place, folder, reader, limit, bar.update)
    return str(target)


def _entry_to_export(source: CheckpointReader, average: bool | None) -> str:
    """`WeightAveraging` saves its average as the state dict, and the trained weights beside it."""
    trained, updates = source.weights(_TRAINED), source.summary.get("averaged")
    if average and not trained:
        raise CheckpointError(
            "The checkpoint has no average from Lightning's WeightAveraging. If your module keeps one as a submodule,"
            " name that with prefix. diffusers' EMAModel writes its own, with save_pretrained."
        )
    if average and updates == 0:
        raise CheckpointError("The average had not begun at this step. Export a later checkpoint, or without average.")
    if not trained or average:
        return "state_dict"
    if average is None and updates != 0:
        rank_zero_info(
            "Exporting the weight average. For the weights that the optimizer steps, pass average=False (--no-average)."
        )
        return "state_dict"
    rows, averages = saved_rows(source.summary), source.weights()

    def is_average(name: str) -> bool:
        value = source.rows(trained[name], 0, _MOST_ROWS_COMPARED)
        return torch.equal(source.rows(averages[name], 0, _MOST_ROWS_COMPARED).to(value.dtype), value)

    names = [name for name in trained if rows.get(name, {}).get("trainable", True) and name in averages]
    if average is False and updates != 1 and all(map(is_average, names)):
        raise CheckpointError(
            "The checkpoint's weights are its average, which WeightAveraging copies over them when fit ends. Export"
            " one that was saved during fit, or without average=False."
        )
    return _TRAINED


def _tokenizer_files(given: Any, source: CheckpointReader, path: str, model: dict[str, Any]) -> dict[str, bytes]:
    if isinstance(given, (str, os.PathLike)):
        if not (files := model_files.published_with(os.path.expanduser(given), download=True)):
            raise FileNotFoundError(f"{given} holds no tokenizer or processor.")
        return files
    if given is not None:
        if not hasattr(given, "save_pretrained"):
            raise TypeError(f"tokenizer={given!r} is no tokenizer or processor, and no folder or Hub name of one.")
        return model_files.saved_by(given)
    if (archive := source.items.get((tree.RECORD, tree.PREPROCESSORS, path))) is not None:
        return model_files.unzipped(source.reader.whole(archive))
    base = model.get("base", model)
    files = model_files.published_with(base.get("source"), base.get("revision"))
    if model and not files and model.get("library") != "diffusers":
        rank_zero_info("No tokenizer or processor was found for this model. To export one, pass it as tokenizer.")
    return files


def _parse_size(value: int | str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*)\s*([kmg]i?|)b?", str(value).strip().lower())
    if match is None or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise ValueError(f'max_shard_size={value!r} is not a size. Write it like "500MB" or "5GB".')
    return size


def _check_free(target: StoragePath, overwrite: bool, own_files: Collection[str]) -> None:
    if target.is_file():
        raise FileExistsError(f"{target} is a file. An export is a folder, so choose another path.")
    if target.is_local and (os.path.ismount(real := os.path.realpath(target.path)) or real == os.getcwd()):
        raise FileExistsError(
            f"An export replaces its folder, and {target} is the current one or a mount point. Name a folder inside it."
        )
    if not target.names():
        return
    unknown = [name for name in target.files() if not _OUR_FILES.fullmatch(os.path.basename(name))]
    if others := [name for name in unknown if name not in own_files]:
        raise FileExistsError(f"{target} holds other files than an export, such as {others[0]}. Choose a new folder.")
    if not overwrite:
        raise FileExistsError(f"{target} already holds an export. Choose a new folder, or ask to overwrite it.")


@contextlib.contextmanager
def _published(target: StoragePath) -> Iterator[Path]:
    """A local folder that becomes `target` if the block succeeds, and vanishes otherwise."""
    target.fs.makedirs(target.parent.path, exist_ok=True)
    if target.is_local:
        target = StoragePath.of(os.path.realpath(target.path))
    atomic.clear_drafts(target)
    draft = atomic.draft(target, atomic.new_id())
    work = Path(draft.path if target.is_local else tempfile.mkdtemp())
    try:
        yield work
        for file in (path for path in work.rglob("*") if path.is_file()):
            if target.is_local:
                with open(file, "rb+") as stream:
                    os.fsync(stream.fileno())
            else:
                uploaded = draft / file.relative_to(work).as_posix()
                target.fs.makedirs(uploaded.parent.path, exist_ok=True)
                target.fs.put_file(str(file), uploaded.path)
        atomic.sync_folder(draft)
        atomic.replace_folder(draft, target)
    finally:
        shutil.rmtree(work, ignore_errors=True)
        with contextlib.suppress(OSError):
            atomic.delete(draft)


class _Values:
    """Reads a weight into its output dtype, from the optimizer's master if it has one."""

    def __init__(self, source: CheckpointReader, entry: str) -> None:
        self.source, self.weights, self.rows = source, source.weights(entry), saved_rows(source.summary)
        replaced = entry != _TRAINED and bool(source.weights(_TRAINED))  # an average has no masters
        self.masters = {path[3]: item for path, item in source.items.items() if path[4:] == (MASTER,) and not replaced}
        self.base: PublishedBase | None = None

    def nbytes(self, output: Output) -> int:
        shape = self.rows[output.name]["shape"] if output.in_base else self.weights[output.name].shape
        return math.prod(shape) * output.dtype.itemsize

    def read(self, output: Output, advance: Callable[[int], object]) -> Tensor:
        if not (output.steps or output.in_base):
            return self._read_stored(output, advance)
        if self.base and output.in_base:
            row = self.rows[output.name]
            held = row.get("arrived", "float32") if row.get("lowered") else row["storage"]
            value = self.base.read(output.in_base, output.name, getattr(torch, held))
        else:
            value = self._fp32(output.name)
        for step in output.steps:
            value = apply(step, value, self._fp32)
        rounded = value.to(output.dtype)
        _check_range(output, value, rounded)
        advance(rounded.nbytes)
        return rounded

    def _fp32(self, name: str) -> Tensor:
        return self._read_stored(Output(name, torch.float32), lambda _: None)

    def _read_stored(self, output: Output, advance: Callable[[int], object]) -> Tensor:
        stored = self.weights[output.name]
        result = host_empty(stored.shape, output.dtype)
        step = max(1, _BLOCK_ELEMENTS // max(1, math.prod(stored.shape[1:])))
        for first in range(0, stored.shape[0] if stored.shape else 1, step):
            block = self.source.rows(stored, first, step)
            if (master := self._master(output, stored)) is not None:
                block = master_of(block, {MASTER: self.source.rows(master, first, step)})
            part = (result[first : first + step] if stored.shape else result).copy_(block)
            if block.dtype != part.dtype and not holds_exactly(part.dtype, block.dtype):
                _check_range(output, block, part)
            advance(part.nbytes)
        return result

    def _master(self, output: Output, stored: Stored) -> Stored | None:
        master = self.masters.get(self.rows.get(output.name, {}).get("name", output.name))
        useful = stored.dtype in HALF_DTYPES and output.dtype != stored.dtype
        return master if useful and master is not None and master.shape == stored.shape else None


def _check_range(output: Output, block: Tensor, rounded: Tensor) -> None:
    if rounded.isinf().any() and (lost := rounded.isinf() & block.isfinite()).any():
        raise CheckpointError(
            f"{output.name} holds {float(block[lost].abs().max()):g}, and the largest {dtype_name(output.dtype)}"
            f" value is {torch.finfo(output.dtype).max:g}. Nothing was written. Export with a wider dtype."
        )


def _write_folder(path: Path, folder: Folder, values: _Values, limit: int, advance: Callable[[int], object]) -> None:
    from safetensors.torch import save_file

    path.mkdir(parents=True, exist_ok=True)
    for name, document in folder.documents.items():
        _write_json(path / name, document)
    for name, content in folder.files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    convert = None if folder.convert_with is None else _converter(folder.convert_with, path)
    groups = [list(keys) for _, keys in itertools.groupby(folder.tensors, _layer_of if convert else None)]
    shards: list[list[list[str]]] = []
    size = total = 0
    for group in groups:
        nbytes = sum(values.nbytes(folder.tensors[key]) for key in group)
        # PEFT reads an adapter from one file.
        if not shards or (size + nbytes > limit and folder.stem in ("model", "diffusion_pytorch_model")):
            shards.append([])
            size = 0
        shards[-1].append(group)
        size, total = size + nbytes, total + nbytes
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        tensors: dict[str, Tensor] = {}
        for group in shard:
            read = {key: values.read(folder.tensors[key], advance) for key in group}
            tensors.update(read if convert is None else convert(read))
            del read
        name = folder.stem + (f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else "") + ".safetensors"
        try:
            save_file(tensors, path / name, metadata={"format": "pt", **folder.metadata})
        except Exception as error:
            raise CheckpointError(f"Writing {name} failed, and nothing was exported: {error}") from error
        # safetensors makes its files private to the user, whatever the umask.
        (path / name).chmod(path.stat().st_mode & 0o666)
        weight_map.update(dict.fromkeys(tensors, name))
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        _write_json(path / f"{folder.stem}.safetensors.index.json", index)


def _write_json(path: Path, document: Any) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _layer_of(key: str) -> str:
    """transformers may fuse the tensors of one layer into one, so it must see them together."""
    numbered = re.match(r".*?\.\d+\.", key)
    return numbered[0] if numbered else key.rsplit(".", 2)[0]


def _converter(config: dict[str, Any], folder: Path) -> Callable[[dict[str, Tensor]], dict[str, Tensor]] | None:
    """transformers' own way back to the names in published files. It also loads the names that its modules use."""
    if importlib.util.find_spec("transformers") is None:
        return None
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    architecture = getattr(transformers, config["architectures"][0], None)
    if architecture is None:
        return None
    with torch.device("meta"):
        model = architecture(architecture.config_class.from_pretrained(folder))

    def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        # Parts cut from one tensor share its memory, which safetensors refuses.
        return {
            key: part if part.is_contiguous() and part.untyped_storage().nbytes() == part.nbytes else _own_copy(part)
            for key, part in revert_weight_conversion(model, tensors).items()
        }

    return convert


def _own_copy(tensor: Tensor) -> Tensor:
    return host_empty(tensor.shape, tensor.dtype).copy_(tensor)


# Merging LoRA into its base, one tensor at a time and in fp32.


def apply(step: Mapping[str, Any], weight: Tensor, read: Callable[[str], Tensor]) -> Tensor:
    """One step of `describe_merge`. `weight` may be changed in place."""
    tensors = {role: read(name) for role, name in step["tensors"].items()}
    if "rows" in tensors:
        return weight.index_copy_(0, torch.tensor(step["indices"], device="cpu"), tensors["rows"])
    if "bias" in tensors:
        return weight.add_(tensors["bias"], alpha=step["scale"])
    by_output = weight.T if step["transposed"] else weight.flatten(1)  # a view
    by_output.addmm_(tensors["B"].flatten(1), tensors["A"].flatten(1), alpha=step["scale"])
    if "magnitude" in tensors:
        by_output.mul_((tensors["magnitude"] / by_output.norm(dim=1)).unsqueeze(1))
    return weight


class PublishedBase:
    """The frozen weights that a checkpoint leaves out, read from where the run found them."""

    def __init__(self, model: Mapping[str, Any], omitted: Mapping[str, Mapping[str, Any]], trusted: bool) -> None:
        self._source = model["source"]
        self._entries = {name: entry for entry in omitted.values() for name in entry["names"]}
        options = {"revision": model["revision"], "trust_remote_code": trusted}
        architecture = None if model["code"] else model["config"]["architectures"][0]
        try:
            if not self._source:
                raise OSError("it was not loaded from a folder or the Hub")
            self._weights = from_pretrained(self._source, architecture, dtype=torch.float32, **options).state_dict()
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"The checkpoint leaves out the base's weights, and the base {self._source!r} cannot be opened: {error}"
                "\nPut it back, or save a checkpoint without save_trainable_only. A base with its own code needs"
                " weights_only=False (--trust on the command line)."
            ) from error

    def read(self, key: str, name: str, held: torch.dtype) -> Tensor:
        """`key` is the weight's name in the base, and `name` in the checkpoint. The run had it in the dtype `held`."""
        # Through a copy, or the base would keep every weight that has been read.
        value = copy.deepcopy(self._weights[key]).clone() if key in self._weights else None
        if value is None or differing({name: value.to(held)}, self._entries, checkpoint_ranks()):
            raise CheckpointError(
                f"{key} in {self._source} is not the weight that the adapter was trained on. Nothing was written."
                " Restore that base, or save a checkpoint without save_trainable_only."
            )
        return value
