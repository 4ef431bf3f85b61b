"""How pickles name the package's private classes and functions, which may move from one release to the next.

Note [Stored names]
    A pickle holds `restore` and a key, and neither ever changes. To move or rename something, change its line in
    `_HOMES`. The arguments and fields that it was pickled with must still be taken. Older pickles hold paths instead.
"""

import copyreg
import sys
from functools import partial
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, TypeVar

_HOMES = {
    "position": "checkpoint.resume.position.Position",
    "saver": "checkpoint.saving.Saver",
    "override": "compat.patch.Wrapper",
    "pass_through": "compat.patch._call",
    "overrides": "core.overrides.Overrides",
    "restoring_overrides": "core.overrides._then_restoring",
    "true_fp32": "core.tf32.without_tf32",
    "measured": "diagnostics.audit.measurements.Measured",
    "span": "diagnostics.audit.measurements.Span",
    "timeline": "diagnostics.history.Timeline",
    "mesh_request": "distributed.mesh.MeshRequest",
    "recomputed": "parallelize.activation_checkpointing.recomputed",
    "recomputer": "parallelize.recomputer.Recomputer",
    "recomputed_as": "parallelize.recomputer._call",
    "recomputation": "planning.recomputation.Recomputation",
    "memory_limit": "planning.memory_limit.MemoryLimit",
    "compiled": "parallelize.compile._Compiled",
    "graphed": "parallelize.compile._as_graph",
    "checked": "parallelize.compile._checked",
    "graph_steps": "parallelize.cuda_graphs.GraphSteps",
    "graph_shapes": "parallelize.cuda_graphs.RecurringShapes",
    "loss_calls": "parallelize.fused_loss._Calls",
    "loss_head": "parallelize.fused_loss._head_forward",
    "loss_model": "parallelize.fused_loss._model_forward",
    "matcher": "planning.matching.Matcher",
    "plan": "planning.plan.Plan",
    "quantized": "planning.plan.Quantized",
    "row": "planning.plan.Row",
    "preset": "planning.presets.Preset",
    "mesh_shape": "planning.settings.MeshShape",
    "policy": "planning.settings.Policy",
    "settings": "planning.settings.Settings",
    "direct_calls": "precision.direct_calls.DirectCalls",
    "direct_calls_owner": "precision.direct_calls._Owner",
    "direct_call": "precision.direct_calls._direct_call",
    "fp8_matmul": "compat.torchao._matmul",
    "fp8_torchao": "precision.fp8._Torchao",
    "in_fp8": "precision.fp8._in_fp8",
    "fp8_settings": "planning.fp8.Fp8Settings",
    "unit_scale": "precision.scale.UnitScale",
    "fp8": "precision.fp8.Fp8",
    "step_counts": "precision.record.StepCounts",
    "in_dtype": "precision.regions._in_dtype",
    "in_half": "precision.regions._in_half",
    "recurrent": "precision.regions._recurring_as_asked",
    "exact_angles": "precision.regions._with_exact_angles",
    "fp32_statistics": "precision.regions._with_fp32_statistics",
    "inputs_in": "precision.regions._with_inputs_in",
    "weights_in": "precision.regions._with_weights_in",
    "dynamic_scale": "precision.scale.DynamicScale",
    "token_weights": "precision.token_weights.TokenWeights",
    "checkpoint_hooks": "strategy.checkpoint_hooks.CheckpointHooks",
}
_KEYS = {home: key for key, home in _HOMES.items()}
_TWINS = "pytorch_lightning."  # see Note [Two namespaces]
_Class = TypeVar("_Class", bound=type)


def restore(key: str, how: str | None = None, *arguments: Any) -> Any:
    """What `key` stands for. With `how`, an instance of it: "new" is blank, and "call" is from the constructor."""
    prefix = _TWINS if key.startswith(_TWINS) else ""
    found = _at(prefix + _HOMES[key.removeprefix(prefix)])
    return found if how is None else found(*arguments) if how == "call" else found.__new__(found, *arguments)


def stored(kind: _Class) -> _Class:
    """For a class in `_HOMES`: its instances are pickled through `restore`, and so are the functions that they hold."""
    key = _key_of(kind)
    assert key is not None, f"{kind} is not in _HOMES"

    def reduce(value: Any) -> Any:
        make, arguments, *rest = value.__reduce_ex__(2)
        how, arguments = ("call", arguments) if make is kind else ("new", arguments[1:])
        return restore, (key, how, *_named(arguments)), *_named(tuple(rest))

    copyreg.pickle(kind, reduce)
    return kind


def _key_of(named: Any) -> str | None:
    path = f"{named.__module__}.{named.__qualname__}".removeprefix(f"{__package__}.")
    key = _KEYS.get(path.removeprefix(_TWINS))
    return key and (_TWINS + key if path.startswith(_TWINS) else key)


class _Reduced:
    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _named(value: Any) -> Any:
    kind = type(value)
    if kind is tuple:
        return tuple(map(_named, value))
    if kind is dict:
        return {name: _named(item) if type(item) in (FunctionType, partial) else item for name, item in value.items()}
    if kind is partial and not value.keywords:
        return _Reduced(partial, _named((value.func, *value.args)))
    return _Reduced(restore, (key,)) if kind is FunctionType and (key := _key_of(value)) else value


def _at(path: str) -> Any:
    home, _, name = path.rpartition(".")
    return getattr(import_module(f"{__package__}.{home}"), name)


# The paths in older pickles and configs.

_MOVED = {
    "callbacks.audit.measurements.Measured": "diagnostics.audit.measurements.Measured",
    "callbacks.audit.timeline.Timeline": "diagnostics.history.Timeline",
    "callbacks.non_finite_tracer.NonFiniteTracer": "diagnostics.tracer.callback.NonFiniteTracer",
    "callbacks.precision_audit.PrecisionAudit": "diagnostics.audit.callback.PrecisionAudit",
    "planning.quantization.Quantized": "planning.plan.Quantized",
    "precision.applied_plan.AppliedPlan": "precision.master_seeds.AppliedPlan",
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
        return _at(_MOVED[old])


def keep_moved_paths() -> None:
    for path in {"callbacks.audit", *(old.rpartition(".")[0] for old in _MOVED)}:
        sys.modules[f"{__package__}.{path}"] = _MovedModule(f"{__package__}.{path}")
