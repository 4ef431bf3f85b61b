"""Finding the weights and moments that an optimizer would round away."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.optim.chained import ChainedOptimizer
from lightning_mixedprec.optim.families import (
    Family,
    family_of,
    given_master_dtype,
    master_dtype,
    moment_dtypes,
    runs_our_kernels,
)
from lightning_mixedprec.optim.formats import MOMENTS

Severity = Literal["error", "warning"]

# Parts of the names under which other optimizers keep an fp32 copy, or the error of their last rounding.
_MASTER_WORDS = ("master", "fp32", "main_param")
_COMPENSATION_WORDS = ("kahan", "compensation")
_MOMENTS_FOLLOW_WEIGHT = (Family.TORCH, Family.TORCHAO, Family.OPTIMI, Family.DEEPSPEED)


@dataclass(frozen=True, eq=False)
class RoundingRisk:
    """A trainable weight, or its moments, held in 16 bits with nothing to catch what rounding drops."""

    parameter: Tensor
    what: Literal["weight", "moments"]
    dtype: torch.dtype
    severity: Severity


def find_rounding_risks(optimizer: Optimizer, stepped: bool = False) -> list[RoundingRisk]:
    """Every risk, from the real state where there is some and from the settings where there is none.

    An optimizer of unknown make may yet create a master, so its 16-bit weights are warnings until it has state or
    the caller says that it has `stepped`. Beside a safe weight, 16-bit moments are a warning if they cannot decay.
    """
    if isinstance(optimizer, ChainedOptimizer):
        return [risk for member in optimizer.optimizers for risk in find_rounding_risks(member, stepped)]
    judged = stepped or family_of(optimizer) is not Family.UNKNOWN
    found = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if not parameter.requires_grad:
                continue
            state = optimizer.state.get(parameter, {})
            exposed = parameter.dtype in HALF_DTYPES and not _guards_weight(optimizer, group, parameter, state)
            severity: Severity = "error" if exposed and (judged or state) else "warning"
            if exposed:
                found.append(RoundingRisk(parameter, "weight", parameter.dtype, severity))
            for name, dtype in _moments(optimizer, group, parameter, state).items():
                if dtype in HALF_DTYPES and (exposed or _stalls(group, name, dtype)):
                    found.append(RoundingRisk(parameter, "moments", dtype, severity))
                    break
    return found


def unscales_in_fp32(optimizer: Optimizer) -> bool:
    """Whether it keeps masters and unscales after widening, so that small fp16 gradients survive."""
    return runs_our_kernels(optimizer) and all(
        master_dtype(optimizer, group, parameter.dtype) is not None
        for group in optimizer.param_groups
        for parameter in group["params"]
        if parameter.requires_grad and parameter.dtype == torch.float16
    )


def _guards_weight(optimizer: Optimizer, group: Mapping[str, Any], parameter: Tensor, state: Mapping) -> bool:
    family = family_of(optimizer)
    if family is Family.OURS or given_master_dtype(optimizer, group, parameter.dtype):
        return True
    if family is Family.TRANSFORMER_ENGINE:
        return master_dtype(optimizer, group, parameter.dtype) is not None
    if family is Family.TORCHAO:
        return parameter.dtype == torch.bfloat16 and getattr(optimizer, "bf16_stochastic_round", False)
    if family is Family.OPTIMI and "kahan_comp" not in state:
        return group.get("kahan_sum", False) in (None, True)
    return any(
        _named(name, _COMPENSATION_WORDS) or (_named(name, _MASTER_WORDS) and value.dtype not in HALF_DTYPES)
        for name, value in state.items()
        if isinstance(value, Tensor) and value.is_floating_point() and value.shape == parameter.shape
    )


def _moments(
    optimizer: Optimizer, group: Mapping[str, Any], parameter: Tensor, state: Mapping
) -> dict[str, torch.dtype]:
    """The dtypes of the moments that are rounded to nearest."""
    family = family_of(optimizer)
    if family is Family.OURS:
        return {}
    held = {
        name: value.dtype
        for name, value in state.items()
        if isinstance(value, Tensor) and not _named(name, ("step", *_MASTER_WORDS, *_COMPENSATION_WORDS))
    }
    if known := held or moment_dtypes(optimizer, group):
        return known
    plain_sgd = "SGD" in type(optimizer).__name__ and not group.get("momentum")
    if family not in _MOMENTS_FOLLOW_WEIGHT or plain_sgd or given_master_dtype(optimizer, group, parameter.dtype):
        return {}
    return dict.fromkeys(MOMENTS if "betas" in group or "beta2" in group else ("momentum",), parameter.dtype)


def _stalls(group: Mapping[str, Any], name: str, dtype: torch.dtype) -> bool:
    """Whether one step of decay is too small to survive rounding to nearest."""
    first, second = group.get("betas", (group.get("beta1", group.get("momentum")), group.get("beta2")))[:2]
    beta = second if name == "exp_avg_sq" else first
    # Squared gradients also underflow fp16, whatever beta is.
    underflows = name == "exp_avg_sq" and dtype == torch.float16
    return beta is None or underflows or 1 - float(beta) <= torch.finfo(dtype).eps / 2


def _named(name: object, words: tuple[str, ...]) -> bool:
    return any(word in str(name).lower() for word in words)
