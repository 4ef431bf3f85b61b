"""The paths by which pickles and configs of earlier releases name what now lives elsewhere."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# The old module, its new home, and the names that users may have stored.
_MOVED = {
    "callbacks.audit.measurements": ("diagnostics.audit.measurements", {"Measured"}),
    "callbacks.audit.timeline": ("diagnostics.audit.timeline", {"Timeline"}),
    "callbacks.non_finite_tracer": ("diagnostics.tracer.callback", {"NonFiniteTracer"}),
    "callbacks.precision_audit": ("diagnostics.audit.callback", {"PrecisionAudit"}),
    "precision.overrides": ("core.overrides", {"_Override"}),
    "strategy.activation_checkpointing": ("parallelize.activation_checkpointing", {"_checkpointed"}),
    "strategy.gates": ("precision.direct_calls", {"DirectCalls", "_autocast_gate"}),
    "strategy.mesh": ("distributed.mesh", {"MeshRequest"}),
    "strategy.pretrained": ("weights.pretrained", {"from_pretrained"}),
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        home, names = _MOVED.get(self.__name__.partition(".")[2], ("", set()))
        if name not in names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__package__}.{home}"), name)


def keep_moved_paths() -> None:
    for path in ("callbacks.audit", *_MOVED):
        sys.modules[f"{__package__}.{path}"] = _MovedModule(f"{__package__}.{path}")
