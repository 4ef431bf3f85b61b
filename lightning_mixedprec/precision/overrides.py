"""Running code around a module's `forward` without a wrapper module, so that names and classes stay as they are."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import nn


class _Override(partial[Any]):
    """Called as `around(inner_forward, *arguments)`. A partial, so that a copy of the module calls its own."""

    had_own: bool


def override_forward(module: nn.Module, around: Callable[..., Any], *settings: Any) -> None:
    """Make `module.forward(...)` call `around(forward, *settings, ...)`."""
    override = _Override(around, module.forward, *settings)
    update_wrapper(override, module.forward, assigned=("__doc__",), updated=())
    override.had_own = "forward" in vars(module)
    vars(module)["forward"] = override


def remove_overrides(root: nn.Module) -> None:
    for module in root.modules():
        while isinstance(override := vars(module).get("forward"), _Override):
            vars(module)["forward"] = override.args[0]
            if not override.had_own:
                del vars(module)["forward"]
