"""Running code around a module's `forward` without a wrapper module, so that names and classes stay as they are."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from lightning_mixedprec.compat.patch import MethodPatch, Wrapper, unwrap

Forward = Callable[..., Any]


def override_forward(module: nn.Module, around: Callable[..., Any], *settings: Any) -> None:
    """Make `module.forward(...)` call `around(forward, *settings, ...)`."""
    MethodPatch(module, "forward", around, *settings)


def make_methods(modules: Iterable[nn.Module]) -> None:
    """torch.compile tells replaced `forward`s apart by identity, but methods only by their code."""
    for module in modules:
        if isinstance(override := _own_forward(module), Wrapper):
            vars(module)["forward"] = override.as_method


def _own_forward(module: nn.Module) -> Any:
    forward = vars(module).get("forward")
    return getattr(forward, "__self__", forward)


def remove_overrides(root: nn.Module) -> None:
    for module in root.modules():
        while isinstance(override := _own_forward(module), Wrapper):
            unwrap(module, "forward", override)
