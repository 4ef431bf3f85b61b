"""`MasterWeightGuard`: no run trains 16-bit weights with nothing to catch the rounding."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_mixedprec.compat.lightning import LightningModule, Trainer, rank_zero_warn
from lightning_mixedprec.compat.namespaces import CheckedCallback
from lightning_mixedprec.compat.patch import do_nothing
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.core.names import canonical, lineage, nearest, parameter_aliases, parameter_names, some
from lightning_mixedprec.core.parsing import is_unset, parse_choice, parse_list
from lightning_mixedprec.errors import SetupError, as_setup_error
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.safety import RoundingRisk, find_rounding_risks
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.settings import ARRIVED_FROZEN, FROZEN_FOR_GOOD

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
            for optimizer in trainer.optimizers:  # the strategy may have masters for what has thawed
                getattr(trainer.precision_plugin, "before_update", do_nothing)(optimizer)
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

        optimizer = trainer.optimizers[index]
        risks = list(filter(counts, find_rounding_risks(optimizer, stepped)))
        if not risks:
            return
        errors = [risk for risk in risks if risk.severity == "error"]
        message = _describe(optimizer, errors or risks, parameter_names(module), trainer.precision_plugin)
        if errors and self.action == "error":
            raise SetupError(f'{message}\nTo accept it, use MasterWeightGuard(allow=[...]) or action="warn".')
        if message not in self._warned:
            self._warned.add(message)
            rank_zero_warn(message)

    def _allows(self, aliases: Sequence[str]) -> bool:
        paths = [path for name in aliases for path in lineage(name)]
        return any(fnmatchcase(path, canonical(glob)) for glob in self.allow for path in paths)


_BOTH_FIXES = 'Use precision="bf16-mixed" for fp32 storage, or MasterAdamW to keep 16-bit storage.'
_CAUSES = {
    "lora_dtype": (
        "lora_dtype stores the adapters in 16 bits",
        "Leave lora_dtype out for fp32 adapters, or use MasterAdamW.",
    ),
    "storage_dtype": (
        "storage_dtype keeps or puts them in 16 bits",
        'Leave storage_dtype out under precision="bf16-mixed" for fp32 storage, or use MasterAdamW.',
    ),
    "parts": (
        "their entry in parts stores them in 16 bits",
        'Give that part storage_dtype="float32", or use MasterAdamW.',
    ),
    ARRIVED_FROZEN: (
        "they were frozen and in 16 bits at set-up, and have been thawed since",
        'Use FSDP2Strategy(storage_dtype="float32") for fp32 storage, or MasterAdamW to keep 16-bit storage.',
    ),
    FROZEN_FOR_GOOD: (
        "a freeze rule or PEFT froze them for good, which stores them in 16 bits, and they have been thawed since",
        "Take them out of the freeze rules, or load the model in fp32 and use FSDP2Strategy(lower_frozen=False), for "
        "fp32 storage; or use MasterAdamW to keep 16-bit storage.",
    ),
}


def _describe(optimizer: Optimizer, risks: Sequence[RoundingRisk], names: Mapping[Tensor, str], plugin: object) -> str:
    """What was found, why it matters, the likely cause, and both fixes."""
    weights = [risk for risk in risks if risk.what == "weight"]
    shown = weights or risks
    listed = [names.get(risk.parameter, "a parameter outside the module") for risk in shown]
    found = f"{len(shown)} {dtype_name(shown[0].dtype)}"
    if not weights:
        return (
            f"{type(optimizer).__name__} keeps the moments of {len(shown)} parameters in {dtype_name(shown[0].dtype)}, "
            f"rounded to nearest ({some(listed)}).\nWith beta this near 1 they cannot decay.\n"
            "Keep the moments in fp32, or use MasterAdamW, which rounds bf16 moments stochastically."
        )
    plan: Plan | None = getattr(plugin, "plan", None)
    precision = str(getattr(plugin, "precision", ""))
    usual = f"precision={precision!r} stores weights in 16 bits"
    if not precision.endswith("16-true"):
        usual = "the model was loaded in or cast to 16 bits, as transformers does for a model published in bf16"
    rule = plan[listed[0]].rule if plan and listed[0] in plan else ""
    cause, fix = _CAUSES.get(rule, (usual, _BOTH_FIXES))
    if plan is None and not precision.endswith("16-true"):
        fix = f"{fix} Without FSDP2Strategy or MixedPrecisionPlugin, fp32 storage also needs model.float()."
    if shown[0].dtype == torch.bfloat16:
        fix = f"{fix}\nFSDP2Strategy keeps fp32 masters for any optimizer, unless it is given master_weights=False."
    return (
        f"{type(optimizer).__name__} is updating {found} parameters with no fp32 master ({some(listed)}).\n"
        f"Small updates will round away. Likely cause: {cause}.\n{fix}"
    )
