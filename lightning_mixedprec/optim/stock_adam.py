"""Stepping torch's Adam or AdamW with `MasterAdamW`'s kernels, where its weights need masters.

The optimizer stays the user's, and its state is what stand-ins would make. Only no fp32 copy exists during the step.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_mixedprec.compat.optim import has_wrapped_step, replace_step
from lightning_mixedprec.optim.adamw import step_with_kernels
from lightning_mixedprec.optim.families import OUR_KERNELS, parameters_of

_FORMAT = {
    "master_weights": True,
    "store_param_remainders": True,
    "exp_avg_dtype": torch.float32,
    "exp_avg_sq_dtype": torch.float32,
    "bias_correction": True,
}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def suits_our_kernels(optimizer: Optimizer, tested: str | None) -> bool:
    """`tested` is the algorithm whose step it takes unchanged."""
    return (
        tested in ("torch.Adam", "torch.AdamW")
        and not has_wrapped_step(optimizer)
        and not any(group["amsgrad"] or group["differentiable"] for group in optimizer.param_groups)
        and all(parameter.dtype in _DTYPES for parameter in parameters_of(optimizer) if parameter.requires_grad)
    )


def use_our_kernels(optimizer: Optimizer) -> None:
    vars(optimizer)[OUR_KERNELS] = True
    replace_step(optimizer, MethodType(Optimizer.profile_hook_step(_step), optimizer))


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    step_with_kernels(optimizer, list(map(_as_ours, optimizer.param_groups)))
    return loss


def _as_ours(group: dict[str, Any]) -> dict[str, Any]:
    if group["amsgrad"]:
        raise ValueError("A group with amsgrad=True was added during the run. Give it to the optimizer from the start.")
    return {**group, **_FORMAT, "adam_w_mode": group["decoupled_weight_decay"], "fused": None}
