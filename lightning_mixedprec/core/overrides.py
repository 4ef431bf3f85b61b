"""Running code around a module's `forward` without a wrapper module, so that names and classes stay as they are."""

from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

from torch import nn

Forward = Callable[..., Any]


class _Override(partial[Any]):
    """Called as `around(inner_forward, *arguments)`. A partial, so that a copy of the module calls its own."""

    had_own: bool

    def as_method(self, /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)


def override_forward(module: nn.Module, around: Callable[..., Any], *settings: Any) -> None:
    """Make `module.forward(...)` call `around(forward, *settings, ...)`."""
    override = _Override(around, module.forward, *settings)
    update_wrapper(override, module.forward, assigned=("__doc__",), updated=())
    override.had_own = "forward" in vars(module)
    vars(module)["forward"] = override


def make_methods(modules: Iterable[nn.Module]) -> None:
    """torch.compile tells replaced `forward`s apart by identity, but methods only by their code."""
    for module in modules:
        if isinstance(override := _own_forward(module), _Override):
            vars(module)["forward"] = override.as_method


def _own_forward(module: nn.Module) -> Any:
    forward = vars(module).get("forward")
    return getattr(forward, "__self__", forward)


def remove_overrides(root: nn.Module) -> None:
    for module in root.modules():
        while isinstance(override := _own_forward(module), _Override):
            vars(module)["forward"] = override.args[0]
            if not override.had_own:
                del vars(module)["forward"]
