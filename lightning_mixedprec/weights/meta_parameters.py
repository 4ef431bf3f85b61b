"""Building a model whose parameters take no memory, where its constructor needs the values of other tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers keep the values that a constructor gives them."""

    def to_meta(module: nn.Module, name: str, value: nn.Parameter) -> Any:
        return None if value.is_meta else nn.Parameter(value.to("meta"), value.requires_grad)

    with register_module_parameter_registration_hook(to_meta):
        yield
