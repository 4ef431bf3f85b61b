"""The check for weights or moments that an optimizer would round away, and its message."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.core.names import parameter_names, some
from lightning_mixedprec.optim.safety import RoundingRisk, find_rounding_risks
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.settings import ARRIVED_FROZEN, FROZEN_FOR_GOOD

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


def check_masters(
    trainer: Trainer,
    optimizer: Optimizer,
    *,
    stepped: bool = False,
    counts: Callable[[RoundingRisk], bool] = lambda risk: True,
) -> tuple[str | None, bool]:
    """What is wrong with `optimizer`, if anything, and whether that is bad enough to stop for."""
    risks = list(filter(counts, find_rounding_risks(optimizer, stepped)))
    errors = [risk for risk in risks if risk.severity == "error"]
    if not risks:
        return None, False
    names = parameter_names(trainer.lightning_module)
    return _describe(optimizer, errors or risks, names, trainer.precision_plugin), bool(errors)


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
        fix = f"{fix}\nFSDP2Strategy(master_weights=True) keeps fp32 masters for any optimizer."
    return (
        f"{type(optimizer).__name__} is updating {found} parameters with no fp32 master ({some(listed)}).\n"
        f"Small updates will round away. Likely cause: {cause}.\n{fix}"
    )
