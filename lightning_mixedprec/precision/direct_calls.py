"""On one device, a call of the model from outside a step runs under autocast too."""

import weakref
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.compat.trainer import trainer_of
from lightning_mixedprec.core.autocast import computing_in, device_for
from lightning_mixedprec.core.names import lineage
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.planning.callable_modules import callable_modules
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.stored import stored

_OWNER = "_mixedprec_gates"


def autocast_direct_calls(root: nn.Module, plan: Plan) -> "DirectCalls":
    """On one device: a direct call of the model, or of a module down to a block, runs under autocast too."""
    calls, blocks = DirectCalls(plan.autocast), set(plan.blocks)
    if not plan.autocast:
        return calls
    for module, path in callable_modules(root, plan).items():
        if blocks.isdisjoint(lineage(path)[:-1]):
            override_forward(module, _direct_call, calls, module)
    _Owner(root, calls)
    return calls


def forget_direct_calls(root: nn.Module) -> None:
    vars(root).pop(_OWNER, None)


@stored
class DirectCalls:
    """What the overrides of one model share. A layer that is pickled takes it along, but not the LightningModule."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self.root: weakref.ref[nn.Module] | None = None
        self.inside = False  # a step, a backward pass or an outer call has settled autocast

    def __getstate__(self) -> dict[str, Any]:
        return {"dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.dtype, self.root, self.inside = state["dtype"], None, False
        if "root" in state:  # older pickles hold it
            _Owner(state["root"], self)

    @property
    def wanted(self) -> bool:
        """False once a Trainer with another precision plugin has taken the module over."""
        root = None if self.root is None else self.root()
        trainer = None if root is None else trainer_of(root)
        return trainer is None or isinstance(trainer.precision_plugin, MixedPrecisionPlugin)


@stored
class _Owner:
    """Sits on the LightningModule, so that in a copy of all of it the overrides know their root again."""

    def __init__(self, root: nn.Module, calls: DirectCalls) -> None:
        self._root, self._calls = root, calls
        calls.root, vars(root)[_OWNER] = weakref.ref(root), self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Owner, (self._root, self._calls)


def _direct_call(forward: Forward, calls: DirectCalls, module: nn.Module | None, /, *args: Any, **kwargs: Any) -> Any:
    if calls.inside or not calls.wanted:
        return forward(*args, **kwargs)
    calls.inside = True
    try:
        with computing_in(calls.dtype, device_for(module, args, kwargs).type):
            return forward(*args, **kwargs)
    finally:
        calls.inside = False


def _autocast_gate(forward: Forward, calls: DirectCalls, /, *args: Any, **kwargs: Any) -> Any:
    """Older pickles name this."""
    return _direct_call(forward, calls, None if calls.root is None else calls.root(), *args, **kwargs)
