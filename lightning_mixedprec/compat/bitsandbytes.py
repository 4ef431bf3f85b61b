"""bitsandbytes' quantized layers, which keep scales and codes in attributes that no module registers.

Nothing here imports the library.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def quantized_layers(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """Each with its path. PEFT's layers forward `weight`, so only a module's own counts."""
    for path, module in root.named_modules():
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and (_has_4_bits(weight) or _has_8_bits(weight)):
            yield path, module


def _has_4_bits(weight: Tensor) -> bool:
    return "bnb_quantized" in vars(weight)


def _has_8_bits(weight: Tensor) -> bool:
    return vars(weight).get("has_fp16_weights") is False


def describe_weight(weight: Any) -> tuple[str, int, list[Tensor]] | None:
    """Its kind, how many parameters it stands for, and its scales. None unless it has been quantized."""
    if _has_4_bits(weight) and (state := weight.quant_state) is not None:
        nested = [state.offset, state.state2.absmax, state.state2.code] if state.nested else []
        return f"bitsandbytes {state.quant_type}", torch.Size(state.shape).numel(), [state.absmax, state.code, *nested]
    if _has_8_bits(weight) and weight.dtype == torch.int8:
        return "bitsandbytes int8", weight.numel(), [] if weight.SCB is None else [weight.SCB]
    return None


def quantize_on(root: nn.Module, device: torch.device, keep_there: bool) -> None:
    """A layer is quantized by its first move to a device, which a sharded model never makes."""
    for _, layer in quantized_layers(root):
        weight = layer.weight
        if describe_weight(weight) is None and not weight.is_meta:
            home = weight.device
            weight.to(device)
            if not keep_there:
                weight.data = weight.data.to(home)
                vars(weight).update({"CB": weight.data} if _has_8_bits(weight) else {})
        recall_scales(layer)


def recall_scales(layer: Any) -> None:
    """An 8-bit layer's first call takes the scales off its weight, where a checkpoint is loaded to."""
    if _has_8_bits(layer.weight) and layer.weight.SCB is None and hasattr(layer, "state"):
        layer.weight.SCB = layer.state.SCB


def prepare_for_shards(layer: Any, device: torch.device) -> list[Tensor]:
    """Move the scales, and return them. Let go of what would keep all the codes on every rank."""
    weight = layer.weight
    described = describe_weight(weight)
    if described is None:
        return []
    if _has_4_bits(weight):
        weight.quant_state.to(device)
        return describe_weight(weight)[2]  # type: ignore[index]
    weight.CB, weight.SCB = None, weight.SCB.to(device)
    if holds_own_codes(layer):
        layer.state.CB, layer.state.SCB = None, weight.SCB
    return [weight.SCB]


def holds_own_codes(layer: Any) -> bool:
    return _has_8_bits(layer.weight) and hasattr(layer, "state")


def with_gathered_codes(forward: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An 8-bit layer multiplies by its state's codes, not by its weight."""
    layer.state.CB = layer.weight.data
    return forward(*args, **kwargs)


def restore_whole(root: nn.Module) -> None:
    """After the shards have been gathered to the CPU."""
    for _, layer in quantized_layers(root):
        if holds_own_codes(layer):
            layer.weight.CB, layer.weight.SCB = layer.weight.data, layer.weight.SCB.cpu()
            layer.state.CB = layer.state.SCB = None


def load_scales(root: nn.Module, state_dict: Mapping[str, Any]) -> list[str]:
    """A 4-bit layer saves its scales and cannot load them. Returns the keys that were used."""
    used: list[str] = []
    for path, layer in quantized_layers(root):
        recall_scales(layer)
        state = vars(layer.weight).get("quant_state")
        if state is None:
            continue
        prefix = f"{path}.weight."
        keys = [key for key in state_dict if key.startswith(prefix)]
        if keys:
            saved = {key.removeprefix(prefix): state_dict[key].clone() for key in keys}
            # In place, because the layer and the working copy hold the same object.
            vars(state).update(vars(type(state).from_dict(saved, state.absmax.device)))
            used += keys
    return used
