"""Running code around a module's `forward` without a wrapper module, so that names and classes stay as they are."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from lightning_mixedprec.compat.patch import MethodPatch, Wrapper, unwrap
from lightning_mixedprec.stored import stored

Forward = Callable[..., Any]


def override_forward(module: nn.Module, around: Callable[..., Any], *settings: Any) -> None:
    """Make `module.forward(...)` call `around(forward, *settings, ...)`."""
    MethodPatch(module, "forward", around, *settings)


def make_methods(modules: Iterable[nn.Module]) -> None:
    """torch.compile tells replaced `forward`s apart by identity, but methods only by their code."""
    for module in modules:
        if isinstance(override := _own(module), Wrapper):
            vars(module)["forward"] = override.as_method


def _own(module: nn.Module, name: str = "forward") -> Any:
    method = vars(module).get(name)
    return getattr(method, "__self__", method)


def remove_overrides(root: nn.Module) -> None:
    for module in root.modules():
        for name in ("forward", "train"):
            while isinstance(override := _own(module, name), Wrapper):
                unwrap(module, name, override)


@stored
class Overrides:
    """Those below `root` as they are now. Other code may assign a `forward` later, and so drop them."""

    def __init__(self, root: nn.Module) -> None:
        self._installed = {
            module: vars(module)["forward"] for module in root.modules() if isinstance(_own(module), Wrapper)
        }

    def restore(self) -> None:
        """Put them around whichever `forward` each module has now."""
        for module, installed in self._installed.items():
            if module.__dict__.get("forward") is installed or isinstance(_own(module), Wrapper):
                continue
            wrappers = [getattr(installed, "__self__", installed)]
            while isinstance(wrappers[-1].inner, Wrapper):
                wrappers.append(wrappers[-1].inner)
            for wrapper in reversed(wrappers):
                override_forward(module, wrapper.func, *wrapper.args[1:])
            if installed is not wrappers[0]:
                make_methods([module])


def keep_overrides(root: nn.Module) -> Overrides:
    """Call this once all are in place, and `restore` the result before each step.

    A `train` of the model's own, which may run within a step, restores them too: transformers' swaps kernels there.
    """
    for module in root.modules():
        if type(module).train is not nn.Module.train and any(isinstance(_own(m), Wrapper) for m in module.modules()):
            MethodPatch(module, "train", _then_restoring, Overrides(module))
    return Overrides(root)


def _then_restoring(train: Callable[..., Any], overrides: Overrides, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return train(*args, **kwargs)
    finally:
        overrides.restore()
