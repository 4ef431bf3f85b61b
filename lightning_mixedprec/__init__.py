"""FSDP2 mixed precision for PyTorch Lightning: 16-bit speed with fp32 results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_mixedprec.compat.checkpoint_lookup import load_folders_with
from lightning_mixedprec.compat.namespaces import register_strategy
from lightning_mixedprec.stored import keep_moved_paths
from lightning_mixedprec.weights.meta_writes import record_meta_writes

if TYPE_CHECKING:
    from lightning_mixedprec.callbacks.freeze_parameters import FreezeParameters
    from lightning_mixedprec.callbacks.gradient_monitor import GradientMonitor
    from lightning_mixedprec.callbacks.master_weight_guard import MasterWeightGuard
    from lightning_mixedprec.callbacks.speed_monitor import SpeedMonitor
    from lightning_mixedprec.callbacks.token_weighted_loss import TokenWeightedLoss
    from lightning_mixedprec.checkpoint import consolidate, export
    from lightning_mixedprec.diagnostics import NonFiniteTracer, PrecisionAudit
    from lightning_mixedprec.loss.cross_entropy import linear_cross_entropy
    from lightning_mixedprec.optim import ChainedOptimizer, MasterAdamW
    from lightning_mixedprec.planning.freeze import FreezeConfig, ModuleSelector
    from lightning_mixedprec.planning.rules import make_plan
    from lightning_mixedprec.precision.full_precision import full_precision
    from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
    from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy
    from lightning_mixedprec.weights.pretrained import from_pretrained

# Each name is imported on first use, because torch's FSDP2 and DTensor are slow to import.
_HOMES = {
    "ChainedOptimizer": "optim",
    "FSDP2Strategy": "strategy.fsdp2",
    "FreezeConfig": "planning.freeze",
    "FreezeParameters": "callbacks.freeze_parameters",
    "GradientMonitor": "callbacks.gradient_monitor",
    "MasterAdamW": "optim",
    "MasterWeightGuard": "callbacks.master_weight_guard",
    "MixedPrecisionPlugin": "precision.plugin",
    "ModuleSelector": "planning.freeze",
    "NonFiniteTracer": "diagnostics",
    "PrecisionAudit": "diagnostics",
    "SpeedMonitor": "callbacks.speed_monitor",
    "TokenWeightedLoss": "callbacks.token_weighted_loss",
    "consolidate": "checkpoint",
    "export": "checkpoint",
    "from_pretrained": "weights.pretrained",
    "full_precision": "precision.full_precision",
    "linear_cross_entropy": "loss.cross_entropy",
    "make_plan": "planning.rules",
}
__all__ = [
    "ChainedOptimizer",
    "FSDP2Strategy",
    "FreezeConfig",
    "FreezeParameters",
    "GradientMonitor",
    "MasterAdamW",
    "MasterWeightGuard",
    "MixedPrecisionPlugin",
    "ModuleSelector",
    "NonFiniteTracer",
    "PrecisionAudit",
    "SpeedMonitor",
    "TokenWeightedLoss",
    "consolidate",
    "export",
    "from_pretrained",
    "full_precision",
    "linear_cross_entropy",
    "make_plan",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]


def _load_folder(path: str, map_location: Any, weights_only: bool | None) -> dict[str, Any] | None:
    return import_module(f"{__name__}.checkpoint.loading").load_if_our_folder(path, map_location, weights_only)


keep_moved_paths()
record_meta_writes()
load_folders_with(_load_folder)
register_strategy()
