"""Which of Lightning's two namespaces this is bound to, and what to say to a Trainer of the other."""

import sys
from functools import partial
from importlib import import_module
from typing import NoReturn

from typing_extensions import override

from lightning_mixedprec.compat.lightning import Callback, LightningModule, Trainer

_OUR_NAMES = {"lightning.pytorch": "lightning_mixedprec", "pytorch_lightning": "lightning_mixedprec.pytorch_lightning"}
NAMESPACE, OTHER_NAMESPACE = sorted(_OUR_NAMES, key=lambda namespace: not Trainer.__module__.startswith(namespace))
OTHER_PACKAGE = _OUR_NAMES[OTHER_NAMESPACE]

# Some libraries take a strategy only by name, and read their checkpoints with a bare `torch.load`.
STRATEGY_NAMES: dict[str, tuple[str, dict[str, str]]] = {
    "mixedprec_fsdp2": ("FSDP2 with fp32 master weights", {}),
    "mixedprec_fsdp2_full_checkpoints": ("The same, with each checkpoint in one file", {"checkpoint_format": "full"}),
}


class OtherNamespaceError(Exception):
    """The work is for `OTHER_PACKAGE`."""


def register_strategy() -> None:
    """With each namespace that has been imported. Importing the other would slow every program's start."""
    for namespace, package in _OUR_NAMES.items():
        strategies = sys.modules.get(f"{namespace}.strategies")
        if strategies is None:
            continue
        for name, (description, arguments) in STRATEGY_NAMES.items():
            make = partial(_make_strategy, package, **arguments)
            strategies.StrategyRegistry.register(name, make, description=description, override=True)


def _make_strategy(package: str, **arguments: str) -> object:
    return import_module(package).FSDP2Strategy(**arguments)


def check_module_class(kind: object) -> None:
    other = sys.modules.get(OTHER_NAMESPACE)
    bases = getattr(kind, "__mro__", ())
    if other and other.LightningModule in bases and LightningModule not in bases:
        raise OtherNamespaceError(f"{kind} is a LightningModule of {OTHER_NAMESPACE}.")


def right_import(instance: object) -> str:
    """For a `repr` too: that is all that the other Trainer prints of a strategy or a plugin which it refuses."""
    name = next(kind.__name__ for kind in type(instance).__mro__ if kind.__module__.startswith("lightning_mixedprec."))
    return (
        f"{type(instance).__name__} for {NAMESPACE}. A Trainer of {OTHER_NAMESPACE} needs "
        f"`from {OTHER_PACKAGE} import {name}`, and Fabric is not supported"
    )


class CheckedCallback(Callback):
    """The base of our callbacks. The other Trainer would run them, and they would not know its strategy or plugin."""

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer, Trainer):
            raise TypeError(f"This is the {right_import(self)}.")

    def __getitem__(self, index: int) -> NoReturn:
        """The other Trainer takes a single callback for a list of them."""
        raise TypeError(f"This is the {right_import(self)}.")
