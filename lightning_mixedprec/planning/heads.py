"""Finding the output heads of transformers' language models."""

from typing import Any

from torch import nn

from lightning_mixedprec.core.names import canonical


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
    return [layer for layer in layers if type(layer).forward is nn.Linear.forward]
