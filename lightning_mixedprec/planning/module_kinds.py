"""Recognising kinds of module that need care in 16 bits, without importing their libraries."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.core.names import canonical, join, lineage

METRIC_RULE = "part of a metric"

_NORM = re.compile(r"Norm(\dd|\d+|alization)?$", re.IGNORECASE)
_ROTARY = re.compile(r"Rotary|Ro[Pp][Ee]")
_ROUTER = re.compile(r"(Router|Gating|Mo[Ee]Gate)$")
_EXACT_BUFFER = re.compile(r"running_|freq|rope|rotary|(^|_)(cos|sin)(_|$)|amax|scale_inv|^_[uv]$|_[uv]$")


def declared(module: nn.Module, attribute: str) -> set[str]:
    """A list of names that the module itself declares. Wrappers forward `getattr`, so that would not do."""
    value = vars(module).get(attribute) or getattr(type(module), attribute, None)
    return {str(item) for item in value} if isinstance(value, (list, tuple, set, frozenset)) else set()


def _is_leaf(module: nn.Module) -> bool:
    return all(next(child.parameters(), None) is None for child in module.children())


def is_norm(module: nn.Module) -> bool:
    return any(_NORM.search(kind.__name__) for kind in type(module).__mro__) and _is_leaf(module)


def is_metric(module: nn.Module) -> bool:
    return any(kind.__module__ == "torchmetrics.metric" for kind in type(module).__mro__)


def is_of_diffusers(kind: type) -> bool:
    return any(base.__module__.startswith("diffusers.") for base in kind.__mro__)


def is_rotary(module: nn.Module) -> bool:
    has_table = any(name == "inv_freq" for name, _ in module.named_buffers(recurse=False))
    return (has_table or bool(_ROTARY.search(type(module).__name__))) and _is_leaf(module)


def is_exact_buffer(name: str, owner: nn.Module) -> bool:
    """Running statistics, rotary tables and the like, which are never rounded."""
    return bool(_EXACT_BUFFER.search(name.rpartition(".")[2])) or is_norm(owner) or is_rotary(owner)


def is_bare(name: str, owner: nn.Module) -> bool:
    """Whether a parameter is neither a norm's, nor the weight or bias of a layer with a matrix."""
    of_layer = re.search("weight|bias", name.rpartition(".")[2]) and any(
        parameter.ndim >= 2 for parameter in owner.parameters(recurse=False)
    )
    return not (of_layer or is_norm(owner))


def is_reparametrized(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether a weight is computed from this parameter, as under `spectral_norm` and `weight_norm`."""
    path, _, leaf = name.rpartition(".")
    base, _, suffix = leaf.rpartition("_")
    return "parametrizations" in path.split(".") or (suffix in ("orig", "g", "v") and base in vars(modules[path]))


def routers(modules: Mapping[str, nn.Module]) -> set[str]:
    """The paths of mixture-of-experts routers, and of bare router weights."""
    found: set[str] = set()
    for path, module in modules.items():
        children = dict(module.named_children())
        if any("experts" in name for name in children):
            own = [*children, *dict(module.named_parameters(recurse=False))]
            found.update(join(path, name) for name in own if name in ("gate", "router", "gating", "gating_network"))
        elif path and _ROUTER.search(type(module).__name__):
            found.add(path)
    return found


def declared_fp32(modules: Mapping[str, nn.Module], names: list[str], compute: torch.dtype) -> set[str]:
    """What published models ask to keep in fp32, matched by whole path segments below the declaring model."""
    found = set()
    for path, module in modules.items():
        wanted = declared(module, "_keep_in_fp32_modules_strict")
        # To transformers this list is for fp16 alone, and to diffusers for any 16 bits.
        if compute == torch.float16 or is_of_diffusers(type(module)):
            wanted |= declared(module, "_keep_in_fp32_modules")
        if not wanted:
            continue
        prefix = f"{path}." if path else ""
        endings = tuple(f".{segments}" for segments in wanted)
        for name in (*modules, *names):
            if name.startswith(prefix) and f".{name[len(prefix) :]}".endswith(endings):
                found.add(name)
    return found


def is_adapter(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether the parameter belongs to a LoRA or other PEFT adapter. `modules_to_save` do not."""
    for path in lineage(name)[1:]:
        parent, _, segment = path.rpartition(".")
        tuner = modules[parent]
        if segment == "prompt_encoder" and _is_peft_model(tuner):
            return True
        if segment.startswith("lora_") or (
            segment in declared(tuner, "adapter_layer_names") and join(parent, "base_layer") in modules
        ):
            return True
    return False


def peft_models(modules: Mapping[str, nn.Module]) -> set[str]:
    return {path for path, module in modules.items() if _is_peft_model(module)}


def _is_peft_model(module: nn.Module) -> bool:
    # Prompt and prefix tuning keep their configs under the second name.
    return bool(vars(module).get("peft_config") or vars(module).get("_peft_config"))


# Finding the output heads of transformers' language models.


def language_models(root: nn.Module) -> dict[str, tuple[nn.Module, nn.Module]]:
    """Each model that has an output head, and that head, by the model's path. Of nested models, the outermost."""
    found: dict[nn.Module, tuple[str, nn.Module]] = {}
    model: Any
    for path, model in root.named_modules():
        if hasattr(type(model), "get_output_embeddings") and isinstance(
            head := model.get_output_embeddings(), nn.Module
        ):
            found.setdefault(head, (canonical(path), model))
    return {path: (model, head) for head, (path, model) in found.items()}


def plain_layers(head: nn.Module) -> list[nn.Module]:
    """The linear layers that alone give a head's result: itself, or peft's trainable copies of it."""
    copies = dict(head.named_children()).get("modules_to_save")
    layers = [head] if copies is None else list(copies.children())
    return [layer for layer in layers if isinstance(layer, nn.Linear)]
