"""The parts of Transformer Engine's layers that have no public name."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.versions import require

_PASSES = ("scaling_fwd", "scaling_bwd")
_FIELDS = ("scale", "amax_history")


class GlobalScales:
    """The library's one list of the layers under delayed scaling, whose maxima it all-reduces as one tensor."""

    def __init__(self) -> None:
        self._manager = import_module("transformer_engine.pytorch.quantization").FP8GlobalStateManager
        require(self._manager, "add_fp8_tensors_to_global_buffer", "is_first_fp8_module")
        require(self._manager, "reduce_and_update_fp8_tensors")

    def enlist(self, layer: Any) -> None:
        """Do what the layer's first call would. Needs the library's `autocast`."""
        require(layer, "init_fp8_metadata", "init_fp8_meta_tensors")
        layer.init_fp8_metadata(num_gemms=getattr(layer, "num_gemms", 2 if hasattr(layer, "fc2_weight") else 1))
        for name in _PASSES:
            require(layer.fp8_meta[name], *_FIELDS)
        self._manager.add_fp8_tensors_to_global_buffer(layer.fp8_meta)

    def claim_backward_update(self) -> None:
        """The first layer to ask this in an `autocast` would make the update, in its own backward pass."""
        self._manager.is_first_fp8_module()

    def update(self, forward: bool) -> None:
        """A collective, if the list has any layer."""
        self._manager.reduce_and_update_fp8_tensors(forward=forward)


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
    if not getattr(layer, "is_fsdp2", False):
        require(type(layer), "_is_fsdp2")


def scaling_state(layer: Any) -> dict[str, Tensor]:
    """Empty unless the layer is under delayed scaling. Plain tensors, where `get_extra_state` gives a pickle."""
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
