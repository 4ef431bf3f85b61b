"""Deciding what an export holds: which tensors, under which names and in which dtypes, and the files beside them."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.format.chunks import Stored
from lightning_mixedprec.checkpoint.format.record import saved_rows
from lightning_mixedprec.compat.lightning import rank_zero_info, rank_zero_warn
from lightning_mixedprec.core.names import canonical, join, lineage, nearest, some

OUTSIDE = "outside_the_model"
# A tensor's name in the checkpoint, and the steps that merge adapters into it.
Source = tuple[str, tuple[dict[str, Any], ...]]


class Output(NamedTuple):
    name: str  # in the checkpoint
    dtype: torch.dtype
    steps: tuple[dict[str, Any], ...] = ()  # that merge adapters into it
    in_base: str | None = None  # its name in the published model, if the checkpoint leaves it out


@dataclass
class Folder:
    tensors: dict[str, Output]
    documents: dict[str, Any] = field(default_factory=dict)
    stem: str = "model"
    # Set when transformers' files name or split the tensors otherwise than its modules do.
    convert_with: dict[str, Any] | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)


def choose_model(summary: dict[str, Any], prefix: str | None) -> str:
    """The path of the submodule to export."""
    models = summary.get("models", {})
    if prefix is not None:
        return canonical(prefix.strip().strip("."))
    trained = {parent for name, row in saved_rows(summary).items() if row.get("trainable") for parent in lineage(name)}
    # A frozen transformers model may be what a run is for, under a head of the module's own. Beside a frozen
    # diffusers model it only encodes the text for a denoiser of the module's own.
    is_diffusion = any(model.get("library") == "diffusers" for model in models.values())
    models = [path for path in models if path in trained] or ([] if is_diffusion else list(models))
    if len(models) > 1:
        raise CheckpointError(
            f"The checkpoint holds several models: {', '.join(models)}. Choose one with prefix, or pass an empty prefix"
            " for all tensors under their own names."
        )
    return next(iter(models), "")


def select(
    weights: Mapping[str, Stored], summary: dict[str, Any], prefix: str | None, dtype: torch.dtype | None, merge: bool
) -> dict[str, Folder]:
    """The folders to write, by their path below the output: the model's, further adapters', and that of the rest."""
    folders = _select_model(weights, summary, prefix, dtype, merge)
    rows, path = saved_rows(summary), choose_model(summary, prefix)
    inside = {stored for name, stored in weights.items() if name.startswith(f"{path}.")}
    outside = [name for name, stored in weights.items() if stored not in inside]
    if prefix is None and path and any(rows.get(name, {}).get("trainable") for name in outside):
        rank_zero_info(f"The tensors outside {path!r}, such as {outside[0]}, go to the folder {OUTSIDE}.")
        tensors = _select_model({name: weights[name] for name in outside}, {"plan": summary["plan"]}, "", dtype, False)
        folders[OUTSIDE] = tensors[""]
    return folders


def _select_model(
    weights: Mapping[str, Stored], summary: dict[str, Any], prefix: str | None, dtype: torch.dtype | None, merge: bool
) -> dict[str, Folder]:
    models, rows, path = summary.get("models", {}), saved_rows(summary), choose_model(summary, prefix)
    inside = {name.removeprefix(f"{path}."): name for name in weights if not path or name.startswith(f"{path}.")}
    if not inside:
        known = dict.fromkeys(parent for name in weights for parent in lineage(name)[:-1])
        raise CheckpointError(f"No tensor of the checkpoint is below {path!r}. {nearest(path, known)}")
    trained = [name for name in weights if rows.get(name, {}).get("trainable")]

    def output(name: str, wanted: torch.dtype | None) -> Output:
        row = rows.get(name, {})
        stored = weights[name].dtype if name in weights else getattr(torch, row["storage"])
        assert stored is not None
        if row.get("lowered"):  # as it would be with no freeze rule
            stored = getattr(torch, row.get("arrived", "float32"))
        if row.get("packed"):
            raise CheckpointError(
                f"{name} is quantized by torchao, which only a checkpoint can hold. Export the adapter alone, and load "
                "or merge it with PEFT over the original base."
            )
        keep = (
            not stored.is_floating_point or stored.itemsize == 1 or row.get("protected") or row.get("kind") == "buffer"
        )
        return Output(name, stored if keep or wanted is None else wanted)

    model = models.get(path, {})
    if merge:
        omitted_names = {name for entry in summary.get("omitted", {}).values() for name in entry["names"]}
        sources = _merged_sources(model, path, {*weights, *omitted_names}, rows)
        return {"": _model_folder(model["base"], sources, weights, rows, dtype, output)}
    if "adapters" in model:
        folders = _adapter_folders(model, path, inside, set(trained))
        found = {
            place: Folder({key: output(name, dtype) for key, name in keys.items()}, documents, "adapter_model")
            for place, (keys, documents) in folders.items()
        }
        for place, folder in list(found.items()) if model.get("library") == "diffusers" else ():
            # diffusers takes the scale from the file's own metadata, and guesses it without.
            tensors = {key.removeprefix("base_model.model."): value for key, value in folder.tensors.items()}
            settings = {"lora_adapter_metadata": json.dumps(folder.documents["adapter_config.json"])}
            found[f"{place or '.'}/"] = Folder(tensors, stem="pytorch_lora_weights", metadata=settings)
        return found
    if not model:
        if omitted := [name for name in summary.get("omitted", {}) if not path or name.startswith(f"{path}.")]:
            rank_zero_warn(f"The checkpoint leaves out frozen weights, so the export does too: {some(omitted)}.")
        return {"": Folder({key: output(name, dtype) for key, name in inside.items()})}

    parameters = [name for name, row in rows.items() if row["kind"] == "parameter" and path in lineage(name)]
    if absent := [name for name in parameters if name not in weights]:
        raise CheckpointError(
            f"The checkpoint leaves out {len(absent)} of the model's weights ({some(absent)}), so the exported model"
            " would start them at random. Save one with every weight, or pass an empty prefix for the tensors alone."
        )
    if model.get("library") == "diffusers":
        kept = {key: torch.float32 for key in inside if dtype is not None and _is_named(key, model["fp32_always"])}
        tensors = {key: output(name, kept.get(key, dtype)) for key, name in inside.items()}
        return {"": Folder(tensors, {"config.json": model["config"]}, "diffusion_pytorch_model")}
    sources = {key: (name, ()) for key, name in inside.items()}
    return {"": _model_folder(model, sources, weights, rows, dtype, output)}


def _model_folder(
    model: dict[str, Any],
    sources: Mapping[str, Source],
    weights: Mapping[str, Stored],
    rows: Mapping[str, Mapping[str, Any]],
    dtype: torch.dtype | None,
    output: Callable[[str, torch.dtype | None], Output],
) -> Folder:
    """For `from_pretrained`."""
    if dtype is None:
        names = [name for name, _ in sources.values() if rows.get(name, {}).get("kind") != "buffer"]
        stored = [output(name, None).dtype for name in names]
        dtype = (
            getattr(torch, model["published_dtype"]) if model["published_dtype"] else max(set(stored), key=stored.count)
        )
    protected = [*model["fp32_always"], *(model["fp32_in_fp16"] if dtype == torch.float16 else ())]

    def value_of(key: str) -> object:
        name, steps = sources.get(key, ("", ()))
        return weights.get(name, name), steps

    tied = {alias for alias, source in model["tied"].items() if value_of(alias) == value_of(source)}
    tensors = {
        key: output(name, torch.float32 if _is_named(key, protected) else dtype)._replace(
            steps=steps, in_base=None if name in weights else key
        )
        for key, (name, steps) in sources.items()
        if key not in tied
    }
    config = _with_dtype(model["config"], str(dtype).removeprefix("torch."))
    if config.get("tie_word_embeddings", True) and model["tied"] and not tied:  # an adapter has changed one of them
        config = _untied(config)
    documents = {"config.json": config}
    if model["generation_config"]:
        documents["generation_config.json"] = model["generation_config"]
    code = {name: text.encode() for name, text in model.get("code", {}).items()}
    return Folder(tensors, documents, convert_with=config if model["renames_on_save"] else None, files=code)


def _merged_sources(
    model: dict[str, Any], path: str, available: set[str], rows: Mapping[str, Mapping[str, Any]]
) -> dict[str, Source]:
    if "adapters" not in model:
        raise CheckpointError(f"The checkpoint has no adapter to merge at {path!r}. Export it without merge.")
    by_hand = "Export the adapter, and call merge_and_unload() on the model that PeftModel.from_pretrained gives."
    if "merged" not in model:
        reason = model.get("unmergeable", "the checkpoint does not describe its base")
        raise CheckpointError(f"The adapter cannot be merged here, because {reason}. {by_hand}")

    def first_name(name: str) -> str:
        """Tied tensors then compare equal."""
        return rows.get(join(path, name), {}).get("name", join(path, name))

    sources: dict[str, Source] = {}
    for key, recipe in model["merged"].items():
        name = first_name(recipe["source"])
        if rows.get(name, {}).get("quantized"):
            raise CheckpointError(f"The adapter cannot be merged here, because {name} is quantized. {by_hand}")
        steps = tuple(
            {**step, "tensors": {role: first_name(part) for role, part in step["tensors"].items()}}
            for step in recipe["steps"]
        )
        needed = [name, *(part for step in steps for part in step["tensors"].values())]
        if not (absent := [part for part in needed if part not in available]):
            sources[key] = name, steps
        elif rows.get(absent[0], {}).get("kind") == "parameter":  # a buffer may be one that is never saved
            raise CheckpointError(f"The checkpoint leaves out {absent[0]}, so nothing can be merged. {by_hand}")
    return sources


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    parts = {key: _untied(part) for key, part in config.items() if isinstance(part, dict) and "model_type" in part}
    return {**config, **parts, "tie_word_embeddings": False}


def _adapter_folders(
    model: dict[str, Any], path: str, inside: Mapping[str, str], trained: set[str]
) -> dict[str, tuple[dict[str, str], dict[str, Any]]]:
    claimed = {key for adapter in model["adapters"].values() for key in adapter["keys"].values()}
    if absent := [join(path, key) for key in claimed if key not in inside]:
        raise CheckpointError(f"The checkpoint leaves out adapter weights ({some(absent)}). Save one that has them.")
    # PEFT also loads base weights that it finds in an adapter's file, so a thawed norm travels with the adapter.
    thawed = {model["key_prefix"] + key: name for key, name in inside.items() if name in trained and key not in claimed}
    return {
        "" if name == "default" or len(model["adapters"]) == 1 else name: (
            {**{key: inside[source] for key, source in adapter["keys"].items()}, **thawed},
            {"adapter_config.json": adapter["config"]},
        )
        for name, adapter in model["adapters"].items()
    }


def _is_named(key: str, modules: list[str]) -> bool:
    return any(re.search(rf"(^|\.){re.escape(module)}($|\.)", key) for module in modules)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The parts of a composite model have a dtype each, which would win over the outer one."""
    parts = {
        key: _with_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict) and "dtype" in part
    }
    return {**config, **{key: part for key, part in parts.items() if "model_type" in part}, "dtype": dtype}
