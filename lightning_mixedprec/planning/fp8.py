"""The FP8 settings, and the rule for which layers multiply in FP8."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.core.names import join, lineage, modules_by_path
from lightning_mixedprec.core.parsing import is_auto, is_unset, parse_choice, parse_count
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.module_kinds import is_adapter
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.stored import stored

ENGINE, TORCHAO = "transformer-engine", "torchao"
RECIPES = {
    ENGINE: ("tensorwise", "delayed", "mxfp8", "blockwise"),
    TORCHAO: ("tensorwise", "rowwise", "rowwise_with_gw_hp"),
}
_WIDTH_THAT_GAINS = 3000
_HEAD_NAMES = {"head", "classifier", "score", "logits", "unembed"}


@stored
@dataclass(frozen=True)
class Fp8Settings:
    backend: str | None = None  # None for whichever can run
    recipe: Any = "tensorwise"  # a name, or the back end's own object
    exclude: Matcher = field(default_factory=lambda: Matcher("fp8_exclude"))
    min_width: int = 0

    @classmethod
    def parse(cls, backend: object, recipe: object, exclude: object, min_width: object = None) -> "Fp8Settings":
        text = "auto" if is_unset(backend) else str(backend).replace("_", "-")
        chosen = parse_choice(text, "fp8_backend", ("auto", *RECIPES))
        if is_unset(recipe) or isinstance(recipe, str):
            names = list(dict.fromkeys(name for names in RECIPES.values() for name in names))
            recipe = cls.recipe if is_unset(recipe) else parse_choice(recipe, "fp8_recipe", names)
            able = [name for name in RECIPES if recipe in RECIPES[name]]
        else:
            packages = {kind.__module__.partition(".")[0].replace("_", "-") for kind in type(recipe).__mro__}
            able = [name for name in RECIPES if name in packages]
        if not able:
            raise ValueError(
                f"fp8_recipe={recipe!r} must be a name, a Transformer Engine recipe or a torchao Float8LinearConfig."
            )
        if chosen not in ("auto", *able):
            raise ValueError(
                f"fp8_recipe={recipe!r} needs fp8_backend={able[0]!r}. {chosen} has: {', '.join(RECIPES[chosen])}."
            )
        only = able[0] if len(able) == 1 else None
        if is_auto(min_width):
            min_width = _WIDTH_THAT_GAINS
        width = 0 if is_unset(min_width) else parse_count(min_width, "fp8_min_width", 0)
        return cls(only if chosen == "auto" else chosen, recipe, Matcher.parse(exclude, "fp8_exclude"), width)


def is_engine_layer(module: nn.Module) -> bool:
    """Whether the module is one of Transformer Engine's that multiplies by weights of its own."""
    return "fp8_meta" in vars(module) and any(p.ndim == 2 for p in module.parameters(recurse=False))


def may_choose_torchao(settings: Fp8Settings, root: nn.Module) -> bool:
    """Whether the back end is left open, and torchao could take it."""
    return settings.backend is None and bool(find_spec("torchao")) and not any(map(is_engine_layer, root.modules()))


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D`, whose weight is (in, out)."""
    return type(module).forward.__qualname__ == "Conv1D.forward" and hasattr(module, "nf")


def _is_linear(module: nn.Module) -> bool:
    # Attention reads the weight of its output projection and never calls it.
    called = not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
    return (type(module).forward is nn.Linear.forward and called) or is_transposed_linear(module)


def with_fp8(plan: Plan, root: nn.Module, exclude: Matcher, multiple: int = 16, min_width: int = 0) -> Plan:
    """`plan` with its FP8 layers. Both sizes of their weights are multiples of `multiple`."""
    modules = modules_by_path(root)
    layers = {path: module for path, module in modules.items() if _is_linear(module) or is_engine_layer(module)}
    left_out = exclude.select(modules) | _heads(modules, layers, plan)
    refused = {modules[path] for path in layers if not left_out.isdisjoint(lineage(path))}
    for path, module in layers.items():
        weights = {join(path, name): p for name, p in module.named_parameters(recurse=False) if p.ndim == 2}
        if not weights or any(
            plan[name].compute != torch.bfloat16
            or plan[name].quantized
            or is_adapter(name, modules)
            or any(size % multiple for size in plan[name].shape)
            for name in weights
        ):
            refused.add(module)
    chosen = tuple(path for path, module in layers.items() if module not in refused)
    if not chosen:
        raise ValueError(
            f'precision="transformer-engine" found no layer for FP8 among {len(layers)} linear layers. It takes those '
            f"whose two sizes are multiples of {multiple}, but not the output head, adapters, or what keep_fp32 or "
            'fp8_exclude names. Pad the sizes, or use precision="bf16-mixed".'
        )
    return replace(plan, fp8=tuple(path for path in chosen if _width(path, layers[path], plan) >= min_width))


def _width(path: str, layer: nn.Module, plan: Plan) -> float:
    """The harmonic mean of a weight's sizes: FP8 saves in proportion to their product, and casts cost their sum."""
    shapes = [plan[join(path, name)].shape for name, _ in layer.named_parameters(recurse=False)]
    return min(2 * math.prod(shape) / sum(shape) for shape in shapes if len(shape) == 2)


def _heads(modules: Mapping[str, nn.Module], layers: Mapping[str, nn.Module], plan: Plan) -> set[str]:
    """Errors in the last projection go straight into the loss, so it stays in bf16."""
    blocks = set(plan.blocks)
    outside = [path for path in layers if blocks.isdisjoint(lineage(path)[:-1])]
    embedded = {p for m in modules.values() if isinstance(m, nn.Embedding) for p in m.parameters(recurse=False)}
    heads = {path for path in outside if _HEAD_NAMES.intersection(path.lower().replace("_", ".").split("."))}
    heads.update(
        path for path in layers if path.endswith("lm_head") or embedded.intersection(layers[path].parameters())
    )
    return heads or set(outside[-1:])
