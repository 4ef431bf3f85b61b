"""Blocks that a rank may skip in training. Their weights join the root group, which every rank gathers and reduces."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from lightning_mixedprec.core.names import lineage

_LAYER_DROP = re.compile(r".*layer_?drop(out)?")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def optional_blocks(blocks: Sequence[str], modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """The reason for each, by path."""
    reasons = {path: _layer_drop(path, modules) or _other_modality(path, modules) for path in blocks}
    return {path: reason for path, reason in reasons.items() if reason}


def _layer_drop(path: str, modules: Mapping[str, nn.Module]) -> str | None:
    caller = next(modules[up] for up in reversed(lineage(path)[:-1]) if not up or type(modules[up]) not in _CONTAINERS)
    # A config also holds the rates of the model's other stacks, so it counts only if the module has none.
    for owner in (caller, vars(caller).get("config")):
        settings = getattr(owner, "__dict__", {}).items()
        if rates := [
            rate for name, rate in settings if _LAYER_DROP.fullmatch(name) and isinstance(rate, (int, float, tuple))
        ]:
            return "LayerDrop" if any(any(rate) if isinstance(rate, tuple) else rate for rate in rates) else None
    return None


def _other_modality(path: str, modules: Mapping[str, nn.Module]) -> str | None:
    """In a transformers model that generates text, all but the text model runs only on batches with images or sound."""
    models: list[Any] = [modules[up] for up in lineage(path)[:-1] if hasattr(type(modules[up]), "can_generate")]
    outer = next((model for model in models if getattr(model.config, "sub_configs", None)), None)
    if outer is None:
        return None
    text = outer.config.get_text_config()
    of_text = type(models[-1].config) is type(text) and "CrossAttention" not in type(modules[path]).__name__
    return None if of_text or (text is outer.config and not _has_other_inputs(outer)) else "other inputs than text"


def _has_other_inputs(model: Any) -> bool:
    modalities = getattr(model, "input_modalities", "text")
    return not isinstance(modalities, str) and "text" in modalities and len(modalities) > 1
