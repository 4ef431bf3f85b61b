"""Describing the transformers and PEFT models inside a module, so that export needs neither the module nor its code."""

import json
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.lightning import rank_zero_warn
from lightning_mixedprec.core.names import canonical, lineage, modules_by_path

_RENAMES_ON_SAVE: "weakref.WeakKeyDictionary[nn.Module, bool]" = weakref.WeakKeyDictionary()


def describe_models(root: nn.Module) -> dict[str, dict[str, Any]]:
    """The outermost such models, by path."""
    # A library that was never imported has made none of the modules.
    transformers, peft = sys.modules.get("transformers.modeling_utils"), sys.modules.get("peft")
    found: dict[str, dict[str, Any]] = {}
    if transformers is None:
        return found
    seen: set[nn.Module] = set()
    for path, module in modules_by_path(root).items():
        adapted = peft is not None and (isinstance(module, peft.PeftModel) or "peft_config" in vars(module))
        if not (adapted or isinstance(module, transformers.PreTrainedModel)):
            continue
        if module in seen or any(parent in found for parent in lineage(path)):
            continue
        seen.add(module)
        try:
            # Through JSON, so that no object of either library reaches the pickle.
            found[path] = json.loads(json.dumps(_adapters(module) if adapted else _model(module), default=_plain))
        except Exception as error:
            # A checkpoint is worth more than its export.
            rank_zero_warn(f"The model at {path!r} will export without its configuration: {error!r}")
    return found


def _plain(value: object) -> object:
    return sorted(value) if isinstance(value, (set, frozenset)) else str(value).removeprefix("torch.")


def _stand_ins(model: nn.Module) -> dict[str, Tensor]:
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {canonical(name): torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors}


def _model(model: Any) -> dict[str, Any]:
    from transformers.core_model_loading import revert_weight_conversion

    if model not in _RENAMES_ON_SAVE:
        tensors = _stand_ins(model)
        _RENAMES_ON_SAVE[model] = set(revert_weight_conversion(model, tensors)) != set(tensors)
    # Sharding gives a module a subclass of its own.
    name = next(cls.__name__ for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP"))
    generation = model.generation_config if model.can_generate() else None
    return {
        "config": {**json.loads(model.config.to_json_string()), "architectures": [name]},
        "generation_config": generation and json.loads(generation.to_json_string()),
        "published_dtype": getattr(model, "_mixedprec_published_dtype", None) or model.config.dtype,
        "tied": getattr(model, "all_tied_weights_keys", {}),
        "fp32_always": getattr(model, "_keep_in_fp32_modules_strict", None) or [],
        "fp32_in_fp16": getattr(model, "_keep_in_fp32_modules", None) or [],
        "renames_on_save": _RENAMES_ON_SAVE[model],
    }


def _adapters(model: Any) -> dict[str, Any]:
    import peft

    tensors = _stand_ins(model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    wrapped = isinstance(model, peft.PeftModel)
    base = model.get_base_model() if wrapped else model
    # PEFT's files name tensors as a PeftModel would.
    lead = "" if wrapped else "base_model.model."
    adapters = {}
    for adapter, config in model.peft_config.items():
        if config.is_prompt_learning:
            raise NotImplementedError("prompt-learning adapters are computed, not stored")
        kept = peft.get_peft_model_state_dict(model, dict(tensors), adapter, save_embedding_layers=False)
        settings = {**config.to_dict(), "inference_mode": True}
        settings["base_model_name_or_path"] = config.base_model_name_or_path or vars(base).get("name_or_path") or None
        adapters[adapter] = {"config": settings, "keys": {lead + key: names[id(value)] for key, value in kept.items()}}
    return {"adapters": adapters, "key_prefix": lead}
