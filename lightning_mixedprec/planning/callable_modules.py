"""The modules through which a call can enter a model."""

from torch import nn

from lightning_mixedprec.core.names import canonical, lineage
from lightning_mixedprec.planning.module_kinds import METRIC_RULE
from lightning_mixedprec.planning.plan import Plan


def callable_modules(root: nn.Module, plan: Plan) -> dict[nn.Module, str]:
    """The callable modules that have parameters at or below them, each with its path."""
    rows = [row for row in plan.parameters if row.rule != METRIC_RULE]
    above = {path for row in rows for alias in row.aliases for path in lineage(alias)[:-1]}
    paths = {module: canonical(path) for path, module in root.named_modules()}
    return {m: path for m, path in paths.items() if path in above and _is_callable(m)}


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)
