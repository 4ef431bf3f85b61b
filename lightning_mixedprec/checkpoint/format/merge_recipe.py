"""How a LoRA model's tensors become those of its base with the adapters merged in."""

from typing import Any

from torch import nn

from lightning_mixedprec.compat.modules import child_table
from lightning_mixedprec.core.names import canonical, join


def describe_merge(base: nn.Module, prefix: str) -> dict[str, dict[str, Any]]:
    """By each tensor's name in the merged model: its `source` below `prefix`, and the `steps` that change it.

    Raises `NotImplementedError` for an adapter that is more than a sum of matrices.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    recipes: dict[str, dict[str, Any]] = {}

    def visit(module: Any, path: str, merged_path: str) -> None:
        if isinstance(module, ModulesToSaveWrapper):
            copies = [f"modules_to_save.{name}" for name in module.active_adapters if name in module.modules_to_save]
            inner = next(iter(copies), "original_module")
            visit(module.get_submodule(inner), join(path, inner), merged_path)
        elif isinstance(module, TrainableTokensWrapper):
            visit(module.token_adapter, join(path, "token_adapter"), merged_path)
        elif isinstance(module, BaseTunerLayer):
            visit(module.base_layer, join(path, "base_layer"), merged_path)
            for adapter in module.active_adapters:
                for field, step in _steps(module, canonical(path), adapter).items():
                    if canonical(join(merged_path, field)) not in recipes:
                        raise NotImplementedError(f"{merged_path} has no {field} to merge into")
                    recipes[canonical(join(merged_path, field))]["steps"].append(step)
        else:
            for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                recipes[canonical(join(merged_path, name))] = {"source": canonical(join(path, name)), "steps": []}
            for name, child in child_table(module).items():  # `named_children` leaves out a module that is used twice
                if child is not None:
                    visit(child, join(path, name), join(merged_path, name))

    visit(base, prefix, "")
    return recipes


def _steps(layer: Any, path: str, adapter: str) -> dict[str, dict[str, Any]]:
    """For the base layer's `weight` and `bias`. Each step names its `tensors`."""
    from peft.tuners.lora import layer as lora
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    if adapter in layer.merged_adapters:
        return {}
    if isinstance(layer, TrainableTokensLayer):
        if adapter not in layer.trainable_tokens_delta:
            return {}
        tensors = {"rows": f"{path}.trainable_tokens_delta.{adapter}"}
        return {"weight": {"tensors": tensors, "indices": list(layer.token_indices[adapter])}}
    is_convolution = isinstance(layer, (lora.Conv1d, lora.Conv2d, lora.Conv3d))
    is_plain = isinstance(layer, (lora.Linear, lora.Embedding)) or (is_convolution and layer.base_layer.groups == 1)
    if not is_plain:
        raise NotImplementedError(f"{path} is a {type(layer).__module__}.{type(layer).__name__}")
    if adapter not in layer.scaling:
        return {}
    is_dora = layer.use_dora.get(adapter) and isinstance(layer, lora.Linear) and len(layer.active_adapters) == 1
    if adapter in layer.lora_variant and not is_dora:
        raise NotImplementedError(f"{path} uses {type(layer.lora_variant[adapter]).__name__}")
    scale = float(layer.scaling[adapter])
    if isinstance(layer, lora.Embedding):
        tensors = {side: f"{path}.lora_embedding_{side}.{adapter}" for side in "AB"}
        return {"weight": {"tensors": tensors, "scale": scale, "transposed": True}}
    tensors = {side: f"{path}.lora_{side}.{adapter}.weight" for side in "AB"}
    if is_dora:
        tensors["magnitude"] = f"{path}.lora_magnitude_vector.{adapter}.weight"
    steps = {"weight": {"tensors": tensors, "scale": scale, "transposed": getattr(layer, "fan_in_fan_out", False)}}
    if layer.lora_bias.get(adapter):
        steps["bias"] = {"tensors": {"bias": f"{path}.lora_B.{adapter}.bias"}, "scale": scale}
    return steps
