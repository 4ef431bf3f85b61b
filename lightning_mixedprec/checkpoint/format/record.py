"""Our own entry in a checkpoint: the format version, the plan, and what resuming and export need."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_mixedprec.checkpoint.errors import FORMAT_VERSION
from lightning_mixedprec.checkpoint.format.models import describe_models
from lightning_mixedprec.checkpoint.format.tree import PREPROCESSORS, RECORD
from lightning_mixedprec.core.names import parameter_aliases, parameter_names
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.planning.optimizer_kinds import kinds_of
from lightning_mixedprec.planning.plan import Plan

_NOT_IN_SUMMARY = ("ranks", "window", PREPROCESSORS)


def make_record(
    module: nn.Module, plan: Plan | None, optimizers: Sequence[Optimizer], world_size: int
) -> dict[str, Any]:
    names = parameter_names(module)
    return {
        "format": FORMAT_VERSION,
        "world_size": world_size,
        "plan": None if plan is None else _describe_plan(module, plan),
        "optimizers": [
            {
                "class": type(optimizer).__name__,
                "kinds": kinds_of(type(optimizer)),
                "parameters": [names.get(p) for p in parameters_of(optimizer)],
            }
            for optimizer in optimizers
        ],
        "models": describe_models(module),
    }


def _describe_plan(module: nn.Module, plan: Plan) -> dict[str, Any]:
    # A parameter may have been frozen or thawed by hand since the plan was made.
    trainable = {names[0]: parameter.requires_grad for parameter, names in parameter_aliases(module).items()}
    rows = [
        {
            "name": row.name,
            "aliases": list(row.aliases),
            "kind": row.kind,
            "shape": list(row.shape),
            "trainable": trainable.get(row.name, row.trainable),
            **{
                role: str(getattr(row, role)).removeprefix("torch.")
                for role in ("arrived", "storage", "compute", "reduce")
            },
            "protected": row.protected,
            "lowered": row.lowered,
            "rule": row.rule,
            **({"quantized": row.quantized.format, "packed": row.quantized.packed} if row.quantized else {}),
        }
        for row in plan.rows
    ]
    return {"precision": plan.precision, "rows": rows}


def saved_rows(record: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The rows of a saved plan, under each of their names."""
    rows = (record.get("plan") or {}).get("rows", [])
    return {name: row for row in rows for name in (row["name"], *row["aliases"])}


def summarize(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """What can be said of a checkpoint in JSON. A stock one has only its step and scale."""
    record = {key: value for key, value in checkpoint.get(RECORD, {}).items() if key not in _NOT_IN_SUMMARY}
    plugins = [value for key, value in checkpoint.items() if "Precision" in str(key) and isinstance(value, dict)]
    scales = [float(state["scale"]) for state in plugins if "scale" in state]
    counts = {key: int(checkpoint[key]) for key in ("epoch", "global_step") if key in checkpoint}
    return {**record, **counts, "loss_scale": scales[0] if scales else None}
