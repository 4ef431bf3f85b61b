"""Stopping a run that thaws a weight which is stored in 16 bits and has no master."""

from lightning.pytorch import Trainer

from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.optim.safety import find_exposures
from lightning_mixedprec.planning.dtypes import HALF_DTYPES
from lightning_mixedprec.planning.names import parameter_names
from lightning_mixedprec.precision.exposures import describe_exposures
from lightning_mixedprec.precision.gradients import parameters_of


class ThawCheck:
    """Made at set-up. Where there is a `MasterWeightGuard`, the decision is left to it."""

    def __init__(self, trainer: Trainer) -> None:
        guarded = any(getattr(callback, "guards_master_weights", False) for callback in trainer.callbacks)  # type: ignore[attr-defined]
        parameters = () if guarded else trainer.lightning_module.parameters()
        self._frozen = {p for p in parameters if not p.requires_grad and p.dtype in HALF_DTYPES}

    def check(self, trainer: Trainer) -> None:
        thawed = {parameter for parameter in self._frozen if parameter.requires_grad}
        for optimizer in trainer.optimizers if thawed else ():
            if taken := thawed.intersection(parameters_of(optimizer)):
                self._frozen -= taken
                exposures = [e for e in find_exposures(optimizer) if e.parameter in taken and e.severity == "error"]
                if exposures:
                    names = parameter_names(trainer.lightning_module)
                    message = describe_exposures(optimizer, exposures, names, trainer.precision_plugin)
                    raise SetupError(f'{message}\nTo accept it, add MasterWeightGuard(action="warn").')
