"""What each family of optimizers keeps for a parameter, read from its settings."""

from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.optim.formats import MOMENTS

# The attributes that mark an optimizer whose masters the strategy keeps, and one that it steps with our kernels.
GIVEN_MASTERS, OUR_KERNELS = "_mixedprec_given_masters", "_mixedprec_our_kernels"


class Family(Enum):
    """Each value is the package that defines the optimizer. Class names mislead: several have a `FusedAdam`."""

    OURS = "lightning_mixedprec.optim.adamw"
    TRANSFORMER_ENGINE = "transformer_engine"
    TORCHAO = "torchao"
    OPTIMI = "optimi"
    DEEPSPEED = "deepspeed"
    BITSANDBYTES = "bitsandbytes"
    TORCH = "torch.optim"
    UNKNOWN = ""


def family_of(optimizer: Optimizer) -> Family:
    return _family_of_class(type(optimizer))  # type: ignore[arg-type]


@cache
def _family_of_class(kind: type) -> Family:
    for base in kind.__mro__:
        for family in Family:
            if base is not Optimizer and f"{base.__module__}.".startswith(f"{family.value}."):
                return family
    return Family.UNKNOWN


def runs_our_kernels(optimizer: Optimizer) -> bool:
    return family_of(optimizer) is Family.OURS or OUR_KERNELS in vars(optimizer)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def group_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any] | None:
    return next((group for group in optimizer.param_groups if id(parameter) in map(id, group["params"])), None)


def master_dtype(optimizer: Optimizer, group: Mapping[str, Any], dtype: torch.dtype) -> torch.dtype | None:
    """What makes a weight of `dtype` an exact fp32 value: an int16 remainder, an fp32 master, or nothing."""
    return own_master_dtype(optimizer, group, dtype) or given_master_dtype(optimizer, group, dtype)


def given_master_dtype(optimizer: Optimizer, group: Mapping[str, Any], dtype: torch.dtype) -> torch.dtype | None:
    """The same, for a master that is kept on the optimizer's behalf. See Note [Stand-ins]."""
    if dtype not in HALF_DTYPES or not vars(optimizer).get(GIVEN_MASTERS) or own_master_dtype(optimizer, group, dtype):
        return None
    return torch.int16 if dtype == torch.bfloat16 else torch.float32


def own_master_dtype(optimizer: Optimizer, group: Mapping[str, Any], dtype: torch.dtype) -> torch.dtype | None:
    family = family_of(optimizer)
    if family is Family.OURS:
        settings = group
    elif family is Family.TRANSFORMER_ENGINE and getattr(optimizer, "master_weight_dtype", None) == torch.float32:
        settings = vars(optimizer)
    else:
        return None
    if dtype not in HALF_DTYPES or not settings["master_weights"]:
        return None
    return torch.int16 if dtype == torch.bfloat16 and settings["store_param_remainders"] else torch.float32


def moment_dtypes(optimizer: Optimizer, group: Mapping[str, Any]) -> dict[str, torch.dtype]:
    """The dtype of each moment, for the optimizers that choose it apart from the parameter's."""
    settings = vars(optimizer) if family_of(optimizer) is Family.TRANSFORMER_ENGINE else group
    found = {name: settings.get(f"{name}_dtype") for name in MOMENTS}
    return {name: dtype for name, dtype in found.items() if isinstance(dtype, torch.dtype)}
