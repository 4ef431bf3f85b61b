"""`MasterWeightGuard`: no run trains 16-bit weights with nothing to catch the rounding."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from typing_extensions import override

from lightning_mixedprec.compat.lightning import LightningModule, Trainer, rank_zero_warn
from lightning_mixedprec.compat.namespaces import CheckedCallback
from lightning_mixedprec.core.names import canonical, lineage, nearest, parameter_aliases
from lightning_mixedprec.core.parsing import is_unset, parse_choice, parse_list
from lightning_mixedprec.errors import SetupError, as_setup_error
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.safety import RoundingRisk
from lightning_mixedprec.precision.master_check import check_masters

# A stock plugin does not say whether it skipped. An optimizer with no state after this many steps keeps none.
_PATIENCE = 32


class MasterWeightGuard(CheckedCallback):
    """Checks what each optimizer really holds: before its first step, after it, after a resume and after a thaw.

    It objects to 16-bit weights with no master, stochastic rounding or compensation, and warns of 16-bit moments that
    cannot decay.

    Args:
        action: "error" stops the run; "warn" lets it go on.
        allow: Globs of parameter or module names that are accepted in 16 bits.
    """

    guards_master_weights = True

    def __init__(self, action: str | None = "error", allow: Sequence[str] | str | None = None) -> None:
        with as_setup_error():
            self.action = parse_choice("error" if is_unset(action) else action, "action", ("error", "warn"))
            self.allow = tuple(parse_list(allow))
            if not all(isinstance(glob, str) for glob in self.allow):
                raise ValueError(f"allow={allow!r} must be a list of name globs.")
        self._trained: list[int] = []
        self._unstepped: set[int] = set()
        self._warned: set[str] = set()
        self._step_at_check = 0

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        paths = {path for names in parameter_aliases(pl_module).values() for name in names for path in lineage(name)}
        for glob in self.allow:
            if not any(fnmatchcase(path, canonical(glob)) for path in paths):
                raise SetupError(f"MasterWeightGuard: allow={glob!r} matches nothing. {nearest(glob, sorted(paths))}")
        self._trained, self._warned = [], set()
        self._check_if_changed(trainer, pl_module)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._check_if_changed(trainer, pl_module)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if not self._unstepped:
            return
        records = getattr(trainer.precision_plugin, "records", None)
        for index in sorted(self._unstepped):
            optimizer = trainer.optimizers[index]
            if records is None:
                stepped = bool(optimizer.state) or trainer.global_step > self._step_at_check + _PATIENCE
            else:
                stepped = any(record.optimizer is optimizer and not record.skipped for record in records)
            if stepped:
                self._unstepped.discard(index)
                self._check(trainer, pl_module, index, stepped=True)

    def _check_if_changed(self, trainer: Trainer, module: LightningModule) -> None:
        trained = [id(p) for optimizer in trainer.optimizers for p in parameters_of(optimizer) if p.requires_grad]
        if trained != self._trained:
            self._trained, self._step_at_check = trained, trainer.global_step
            self._unstepped = set(range(len(trainer.optimizers)))
            for index in range(len(trainer.optimizers)):
                self._check(trainer, module, index, stepped=False)

    def _check(self, trainer: Trainer, module: LightningModule, index: int, stepped: bool) -> None:
        aliases = parameter_aliases(module)

        def counts(found: RoundingRisk) -> bool:
            # An optimizer of unknown make may yet create its masters in its first step.
            certain = found.severity == "error" or found.what == "moments"
            return certain and not self._allows(aliases.get(found.parameter, ()))

        message, is_error = check_masters(trainer, trainer.optimizers[index], stepped=stepped, counts=counts)
        if message is None:
            return
        if is_error and self.action == "error":
            raise SetupError(f'{message}\nTo accept it, use MasterWeightGuard(allow=[...]) or action="warn".')
        if message not in self._warned:
            self._warned.add(message)
            rank_zero_warn(message)

    def _allows(self, aliases: Sequence[str]) -> bool:
        paths = [path for name in aliases for path in lineage(name)]
        return any(fnmatchcase(path, canonical(glob)) for glob in self.allow for path in paths)
