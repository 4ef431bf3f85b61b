"""NeMo AutoModel's freeze switches guess modules by their names. We do not guess, but say what to write."""

import json
from collections.abc import Mapping

from torch import nn

from lightning_mixedprec.core.names import lineage

# The words in a module's name by which each switch finds it.
_WORDS = {
    "freeze_vision_tower": ("vision", "visual", "image_encoder"),
    "freeze_audio_tower": ("audio", "speech", "sound"),
    "freeze_language_model": ("language", "text", "llm"),
    "freeze_video_embedder": ("video_embedder",),
}
SWITCHES = (*_WORDS, "freeze_embeddings")


def translation(switches: Mapping[str, bool], modules: Mapping[str, nn.Module]) -> str:
    """The error for a freeze config that has `switches`, with the selectors that mean the same in this model."""
    lines, selected = [], []
    for switch, on in {"freeze_vision_tower": True, **switches}.items():
        paths = _outermost(_matching(switch, modules)) if on else []
        selected += paths
        if switch in switches:
            meaning = ", ".join(paths) or ("nothing in this model" if on else "nothing")
            lines.append(f"  {switch}: {str(on).lower()} freezes {meaning}")
        elif paths:
            lines.append(f"  {switch}, which NeMo takes as true when it is left out, freezes {', '.join(paths)}")
    selectors = json.dumps(_outermost(selected), ensure_ascii=False)
    fix = f"In their place write\n  freeze_modules: {selectors}" if selected else "Remove them."
    return "\n".join(["The freeze config has NeMo's switches, and takes only exact selectors. Here:", *lines, fix])


def _matching(switch: str, modules: Mapping[str, nn.Module]) -> list[str]:
    if switch not in _WORDS:
        return [path for path, module in modules.items() if path and isinstance(module, nn.Embedding)]
    named = [path for path in modules if any(word in path.rpartition(".")[2].lower() for word in _WORDS[switch])]
    # The attribute that holds the whole model is no part of NeMo's paths, whatever it is called.
    everything = len(list(modules[""].parameters()))
    return [path for path in named if 0 < len(list(modules[path].parameters())) < everything]


def _outermost(paths: list[str]) -> list[str]:
    known = set(paths)
    return [path for path in dict.fromkeys(paths) if known.isdisjoint(lineage(path)[:-1])]
