"""The paths by which pickles and configs of earlier releases name what now lives elsewhere."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_MOVED = {
    "callbacks.audit.measurements.Measured": "diagnostics.audit.measurements.Measured",
    "callbacks.audit.timeline.Timeline": "diagnostics.history.Timeline",
    "callbacks.non_finite_tracer.NonFiniteTracer": "diagnostics.tracer.callback.NonFiniteTracer",
    "callbacks.precision_audit.PrecisionAudit": "diagnostics.audit.callback.PrecisionAudit",
    "precision.overrides._Override": "compat.patch.Wrapper",
    "strategy.activation_checkpointing._checkpointed": "parallelize.activation_checkpointing._checkpointed",
    "strategy.gates.DirectCalls": "precision.direct_calls.DirectCalls",
    "strategy.gates._autocast_gate": "precision.direct_calls._autocast_gate",
    "strategy.leaving._accept_whole_tensors": "fsdp.module_methods._accept_whole_tensors",
    "strategy.pretrained.from_pretrained": "weights.pretrained.from_pretrained",
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        old = f"{self.__name__}.{name}".removeprefix(f"{__package__}.")
        if old not in _MOVED:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        home, _, new_name = _MOVED[old].rpartition(".")
        return getattr(import_module(f"{__package__}.{home}"), new_name)


def keep_moved_paths() -> None:
    for path in {"callbacks.audit", *(old.rpartition(".")[0] for old in _MOVED)}:
        sys.modules[f"{__package__}.{path}"] = _MovedModule(f"{__package__}.{path}")
