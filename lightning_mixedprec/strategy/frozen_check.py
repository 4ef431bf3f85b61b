"""Noticing when a frozen weight that is stored in 16 bits, with no master, is thawed or updated by hand."""

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_mixedprec.compat.modules import times_written
from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.core.names import parameter_names, some
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.safety import find_exposures
from lightning_mixedprec.precision.master_check import describe_exposures
from lightning_mixedprec.strategy.checks import is_guarded


class ThawCheck:
    """Made at set-up. Where there is a `MasterWeightGuard`, the decision on a thaw is left to it."""

    def __init__(self, trainer: Trainer) -> None:
        guarded = is_guarded(trainer)
        frozen = [p for p in trainer.lightning_module.parameters() if not p.requires_grad and p.dtype in HALF_DTYPES]
        self._frozen = set() if guarded else set(frozen)
        # Counted from the first step on, because a checkpoint is written into the weights before that.
        self._writes: dict[Tensor, int | None] = dict.fromkeys(frozen)

    def check(self, trainer: Trainer) -> None:
        self._check_writes(trainer)
        thawed = {parameter for parameter in self._frozen if parameter.requires_grad}
        for optimizer in trainer.optimizers if thawed else ():
            if taken := thawed.intersection(parameters_of(optimizer)):
                self._frozen -= taken
                exposures = [e for e in find_exposures(optimizer) if e.parameter in taken and e.severity == "error"]
                if exposures:
                    names = parameter_names(trainer.lightning_module)
                    message = describe_exposures(optimizer, exposures, names, trainer.precision_plugin)
                    raise SetupError(f'{message}\nTo accept it, add MasterWeightGuard(action="warn").')

    def _check_writes(self, trainer: Trainer) -> None:
        """No optimizer holds a moving average, so nothing else would notice that it stands still."""
        before, self._writes = self._writes, {p: times_written(p) for p in self._writes if not p.requires_grad}
        if written := [p for p, count in self._writes.items() if before[p] not in (None, count)]:
            self._writes = {}
            names = parameter_names(trainer.lightning_module)
            rank_zero_warn(
                f"{some(names[p] for p in written if p in names)}: frozen and stored in 16 bits, but changed in place "
                "during training. Small changes, such as those of a moving average, round away.\n"
                "To keep such weights in fp32, freeze them by requires_grad_(False) rather than by a rule, and call "
                '.float() on them or pass FSDP2Strategy(storage_dtype="float32").'
            )
