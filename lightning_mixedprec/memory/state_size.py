"""What a rank holds whatever the batch: weights, gradients and the optimizers' state."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.core.names import parameter_names
from lightning_mixedprec.memory.limits import Limit
from lightning_mixedprec.planning.budget import Assignment, Budget
from lightning_mixedprec.planning.plan import Plan

LESS_STATE = ["more ranks", "an optimizer with less state", "LoRA"]


def optimizers_in(value: Any) -> list[Optimizer]:
    """In what `configure_optimizers` returns."""
    if isinstance(value, Optimizer):
        return [value]
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return [optimizer for item in items for optimizer in optimizers_in(item)]


def sized(plan: Plan, module: LightningModule, optimizers: Sequence[Optimizer], **options: Any) -> Budget | None:
    """None where an optimizer's state cannot be told before its first step."""
    with suppress(ValueError):
        return plan.budget(Assignment(optimizers, parameter_names(module)), **options)
    return None


def needs_cpu_offload(plan: Plan, module: LightningModule, limit: Limit, **options: Any) -> bool:
    """Before the model is placed. The module is asked for its optimizers only if AdamW's state would not fit."""

    def fits(budget: Budget) -> bool:
        working_copy = budget.working_copy if plan.mesh.sharded else 0
        return max(budget.resident, budget.weights + budget.gradients + working_copy) <= limit.planned

    if fits(plan.budget("AdamW", **options)):
        return False
    optimizers = []
    with suppress(Exception):  # it may need a model that is placed
        optimizers = optimizers_in(module.configure_optimizers())
    own = sized(plan, module, optimizers, **options) if optimizers else None
    return own is None or not fits(own)
