"""What the strategy checks of 16-bit weights by itself: at the start, after a thaw, and after an edit by hand."""

from collections.abc import Set

from torch import Tensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import Trainer, rank_zero_warn
from lightning_mixedprec.compat.modules import times_written
from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.core.names import parameter_names, some
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.precision.master_check import check_masters


class MasterCheck:
    """Made at set-up. Where there is a `MasterWeightGuard`, decisions are left to it."""

    def __init__(self, trainer: Trainer) -> None:
        self._guarded = is_guarded(trainer)
        frozen = [p for p in trainer.lightning_module.parameters() if not p.requires_grad and p.dtype in HALF_DTYPES]
        self._frozen = set() if self._guarded else set(frozen)
        # Counted from the first step on, because a checkpoint is written into the weights before that.
        self._writes: dict[Tensor, int | None] = dict.fromkeys(frozen)

    def at_start(self, trainer: Trainer) -> None:
        if self._guarded:
            return
        messages = (check_masters(trainer, optimizer)[0] for optimizer in trainer.optimizers)
        if message := next(filter(None, messages), None):
            rank_zero_warn(f"{message}\nAdd the MasterWeightGuard callback to stop such a run, or to accept it.")

    def before_batch(self, trainer: Trainer) -> None:
        self._check_writes(trainer)
        if thawed := {parameter for parameter in self._frozen if parameter.requires_grad}:
            for optimizer in trainer.optimizers:
                self._check_thawed(trainer, optimizer, thawed.intersection(parameters_of(optimizer)))

    def _check_thawed(self, trainer: Trainer, optimizer: Optimizer, thawed: Set[Tensor]) -> None:
        if not thawed:
            return
        self._frozen -= thawed
        message, is_error = check_masters(trainer, optimizer, counts=lambda found: found.parameter in thawed)
        if is_error:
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


def is_guarded(trainer: Trainer) -> bool:
    return any(getattr(callback, "guards_master_weights", False) for callback in trainer.callbacks)  # type: ignore[attr-defined]
