"""A plan that has been applied to a model. The strategy and the plugin share one, and neither keeps a copy."""

from torch import nn

from lightning_mixedprec.core.names import parameter_names
from lightning_mixedprec.core.overrides import Overrides
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.precision.master_seeds import MasterSeeds


class AppliedPlan:
    def __init__(self, root: nn.Module, plan: Plan, seeds: MasterSeeds) -> None:
        self.plan, self.seeds, self.names = plan, seeds, parameter_names(root)
        self.overrides: Overrides | None = None  # once all are in place

    def current(self) -> Plan:
        """The plan after any freezes and thaws since. They change no dtype."""
        trainable = {name for parameter, name in self.names.items() if parameter.requires_grad}
        if trainable != {row.name for row in self.plan.rows if row.trainable}:
            self.plan = self.plan.with_trainable(trainable)
        return self.plan
