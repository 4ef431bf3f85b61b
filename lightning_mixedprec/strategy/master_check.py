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
from lightning_mixedprec.planning.freeze import is_quantized
from lightning_mixedprec.precision.master_check import check_masters


class MasterCheck:
    """Made at set-up. Where there is a `MasterWeightGuard`, decisions are left to it."""

    def __init__(self, trainer: Trainer) -> None:
        self._guarded = is_guarded(trainer)
        frozen = [p for p in trainer.lightning_module.parameters() if not p.requires_grad and p.dtype in HALF_DTYPES]
        frozen = [p for p in frozen if not is_quantized(p)]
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
        self.check_writes(trainer)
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

    def check_writes(self, trainer: Trainer) -> None:
        """No optimizer holds a moving average or a merged base, so nothing else would notice that it rounds."""
        before, self._writes = self._writes, {p: times_written(p) for p in self._writes if not p.requires_grad}
        written = [p for p, count in self._writes.items() if before[p] not in (None, count)]
        if not written:
            return
        self._writes = {}
        names = parameter_names(trainer.lightning_module)
        rank_zero_warn(
            f"{some(names[p] for p in written if p in names)}: frozen and stored in 16 bits, but changed in place "
            "during training. Every change is rounded, so a moving average stands still, and merging and unmerging "
            "an adapter makes the base drift.\nTo keep such weights in fp32, pass FSDP2Strategy(lower_frozen=False), "
            "and call .float() on those that arrive in 16 bits."
        )


def is_guarded(trainer: Trainer) -> bool:
    return any(getattr(callback, "guards_master_weights", False) for callback in trainer.callbacks)  # type: ignore[attr-defined]
