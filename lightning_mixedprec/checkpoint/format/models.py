"""Describing the transformers, diffusers and PEFT models in a module, so that export needs none of its code."""

import json
import os
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mixedprec.checkpoint.format import model_files
from lightning_mixedprec.checkpoint.format.merge_recipe import describe_merge
from lightning_mixedprec.compat.lightning import rank_zero_warn
from lightning_mixedprec.core.names import canonical, join, lineage, modules_by_path
from lightning_mixedprec.planning.module_kinds import is_of_diffusers

_RENAMES_ON_SAVE: "weakref.WeakKeyDictionary[nn.Module, bool]" = weakref.WeakKeyDictionary()
_OWN_CODE: "weakref.WeakKeyDictionary[nn.Module, dict[str, str]]" = weakref.WeakKeyDictionary()
_PUBLISHED_VOCABULARY: "weakref.WeakKeyDictionary[nn.Module, int | None]" = weakref.WeakKeyDictionary()


def describe_models(root: nn.Module) -> dict[str, dict[str, Any]]:
    """The outermost such models, by path."""
    # A library that was never imported has made none of the modules.
    describers = {
        getattr(sys.modules[home], name): describe
        for home, name, describe in (
            ("peft", "PeftModel", _adapters),
            ("transformers.modeling_utils", "PreTrainedModel", _model),
            ("diffusers.models.modeling_utils", "ModelMixin", _diffusion_model),
        )
        if home in sys.modules
    }
    found: dict[str, dict[str, Any]] = {}
    seen: dict[nn.Module, str] = {}
    for path, module in modules_by_path(root).items():
        describe: Any = next((describe for kind, describe in describers.items() if isinstance(module, kind)), None)
        if "peft" in sys.modules and "peft_config" in vars(module):
            describe = _adapters
        if describe is None:
            continue
        if module in seen or not set(seen.values()).isdisjoint(lineage(path)):
            continue
        seen[module] = path
        try:
            # Through JSON, so that no object of either library reaches the pickle.
            found[path] = json.loads(json.dumps(describe(module), default=_plain))
        except Exception as error:
            # A checkpoint is worth more than its export.
            rank_zero_warn(f"The model at {path!r} will export without its configuration: {error!r}")
    return found


def adapter_tensors(models: Mapping[str, Mapping[str, Any]]) -> set[str]:
    """The names of all that the adapters of these models are exported with."""
    adapters = [(path, adapter) for path, model in models.items() for adapter in model.get("adapters", {}).values()]
    return {join(path, name) for path, adapter in adapters for name in adapter["keys"].values()}


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, (set, frozenset)) else str(value).removeprefix("torch.")


def _stand_ins(model: nn.Module) -> dict[str, Tensor]:
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {canonical(name): torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors}


def _model(model: Any, tensors: dict[str, Tensor] | None = None) -> dict[str, Any]:
    from transformers.core_model_loading import revert_weight_conversion

    if model not in _RENAMES_ON_SAVE:
        tensors = tensors or _stand_ins(model)
        _RENAMES_ON_SAVE[model] = set(revert_weight_conversion(model, tensors)) != set(tensors)
    # Sharding gives a module a subclass of its own.
    kind = next(cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP"))
    config = {**json.loads(model.config.to_json_string()), "architectures": [kind.__name__]}
    # transformers notes on a class from outside the library which Auto class loads it.
    classes: list[Any] = [kind, type(model.config)]
    foreign = [cls for cls in classes if cls._auto_class and cls.__module__ != "__main__"]
    if foreign:
        own = {cls._auto_class: f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}" for cls in foreign}
        config["auto_map"] = {**config.get("auto_map", {}), **own}
    if model not in _OWN_CODE:
        _OWN_CODE[model] = model_files.own_code(foreign)
    generation = model.generation_config if model.can_generate() else None
    return {
        "config": config,
        "code": _OWN_CODE[model],
        "source": _source_of(model),
        "revision": getattr(model.config, "_commit_hash", None),
        "generation_config": generation and json.loads(generation.to_json_string()),
        "published_dtype": getattr(model, "_mixedprec_published_dtype", None) or model.config.dtype,
        "tied": getattr(model, "all_tied_weights_keys", {}),
        "fp32_always": getattr(model, "_keep_in_fp32_modules_strict", None) or [],
        "fp32_in_fp16": getattr(model, "_keep_in_fp32_modules", None) or [],
        "renames_on_save": _RENAMES_ON_SAVE[model],
    }


def _diffusion_model(model: Any) -> dict[str, Any]:
    from diffusers import ConfigMixin

    kind = next(cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP"))
    config = json.loads(model.to_json_string()) if isinstance(model, ConfigMixin) else {}
    return {
        "library": "diffusers",
        "config": {**config, "_class_name": kind.__name__},
        "fp32_always": getattr(model, "_keep_in_fp32_modules", None) or [],
    }


def _adapters(model: Any) -> dict[str, Any]:
    import peft

    tensors = _stand_ins(model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    wrapped = isinstance(model, peft.PeftModel)
    base = model.get_base_model() if wrapped else model
    # PEFT's files name tensors as a PeftModel would.
    lead = "" if wrapped else "base_model.model."
    base_path = next(path for path, module in modules_by_path(model).items() if module is base)
    is_transformers = isinstance(base, sys.modules["transformers.modeling_utils"].PreTrainedModel)
    embeddings = _resized_embeddings(base, base_path, tensors) if is_transformers else []
    adapters = {}
    for adapter, config in model.peft_config.items():
        if config.is_prompt_learning:
            raise NotImplementedError("prompt-learning adapters are computed, not stored")
        kept = peft.get_peft_model_state_dict(model, dict(tensors), adapter, save_embedding_layers=False)
        settings = {**config.to_dict(), "inference_mode": True}
        settings["base_model_name_or_path"] = config.base_model_name_or_path or vars(base).get("name_or_path") or None
        keys = {lead + key: names[id(value)] for key, value in kept.items()}
        adapters[adapter] = {"config": settings, "keys": {**keys, **{lead + name: name for name in embeddings}}}
    described = {"adapters": adapters, "key_prefix": lead}
    if is_of_diffusers(type(base)):
        described["library"] = "diffusers"
    if not is_transformers:
        return {**described, "unmergeable": "its base is not a transformers model"}
    try:
        recipes = describe_merge(base, base_path)
        merged = {name: tensors[recipe["source"]] for name, recipe in recipes.items()}
        return {**described, "base": _model(base, merged), "merged": recipes}
    except Exception as error:  # the adapter itself still exports
        published = {"source": _source_of(base), "revision": getattr(base.config, "_commit_hash", None)}
        return {**described, "base": published, "unmergeable": str(error)}


def _source_of(model: Any) -> str | None:
    source = model.name_or_path
    return os.path.abspath(source) if os.path.isdir(source) else source or None


def _resized_embeddings(base: Any, base_path: str, tensors: Mapping[str, Tensor]) -> list[str]:
    """Their new rows are random, so the base cannot supply them. PEFT's own test for this would ask the Hub."""
    if base not in _PUBLISHED_VOCABULARY:
        folder = model_files.published_folder(_source_of(base), getattr(base.config, "_commit_hash", None))
        has_config = folder is not None and (folder / "config.json").is_file()
        published = type(base.config).from_pretrained(folder).get_text_config() if has_config else None
        _PUBLISHED_VOCABULARY[base] = getattr(published, "vocab_size", None)
    before, now = _PUBLISHED_VOCABULARY[base], getattr(base.config.get_text_config(), "vocab_size", None)
    if now is None or now == before:
        return []
    try:
        layers = [base.get_input_embeddings(), base.get_output_embeddings()]
    except NotImplementedError:  # then they cannot have been resized either
        return []
    if before is None:  # with nothing to compare, only those that the adapter itself has wrapped
        layers = [layer for layer in layers if type(layer).__module__.startswith("peft.")]
    paths = [join(base_path, path) for path, module in modules_by_path(base).items() if module in layers]
    inner = ("", ".base_layer", ".token_adapter.base_layer")
    names = [f"{path}{part}.{field}" for path in paths for part in inner for field in ("weight", "bias")]
    return [name for name in names if name in tensors]
