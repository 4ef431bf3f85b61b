"""The parts of Transformer Engine's layers that have no public name."""

from typing import Any

import torch
from torch import Tensor, nn

_PASSES = ("scaling_fwd", "scaling_bwd")
_FIELDS = ("scale", "amax_history")


def call_with(layer: nn.Module, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run a `Linear` that was built on the meta device with another module's weights."""
    lent = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    vars(layer).update(lent)
    try:
        return layer(inputs)
    finally:
        for name in lent:
            del vars(layer)[name]


def mark_sharded(layer: nn.Module) -> None:
    """Otherwise the layer keeps a whole FP8 copy of its weight from forward to backward."""
    vars(layer)["_is_fsdp2"] = True


def scaling_state(layer: Any) -> dict[str, Tensor]:
    """Empty unless the layer has run under delayed scaling. Plain tensors, where `get_extra_state` gives a pickle."""
    states = {name: layer.fp8_meta.get(name) for name in _PASSES}
    return {
        f"{name}.{field}": getattr(state, field).to("cpu", copy=True)
        for name, state in states.items()
        for field in _FIELDS
        if hasattr(state, "amax_history")
    }


@torch.no_grad()
def load_scaling_state(layer: Any, saved: dict[str, Tensor], recipe: Any) -> None:
    # Three scales go into each matmul's forward pass.
    layer.fp8_meta.update(recipe=recipe, num_gemms=len(saved["scaling_fwd.scale"]) // 3)
    layer.init_fp8_meta_tensors(recipe)
    for name in _PASSES:
        state, history = layer.fp8_meta[name], saved[f"{name}.amax_history"]
        state.scale.copy_(saved[f"{name}.scale"])
        # Row 0 is the step in progress and the newest rows are last, which is what another length must keep.
        kept = min(len(history), len(state.amax_history)) - 1
        state.amax_history.zero_()[0].copy_(history[0])
        state.amax_history[len(state.amax_history) - kept :].copy_(history[len(history) - kept :])
