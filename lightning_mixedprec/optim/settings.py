"""Reading `MasterAdamW`'s settings, which may come from YAML."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.core.dtypes import dtype_name, parse_dtype
from lightning_mixedprec.core.parsing import is_unset, parse_bool, parse_float, parse_list

_SWITCHES = ("maximize", "adam_w_mode", "bias_correction", "master_weights", "store_param_remainders")
_UNSUPPORTED = {
    "amsgrad": "Use torch.optim.AdamW with fp32 storage for AMSGrad.",
    "foreach": "Leave it out: the fused kernels already take all tensors in one pass.",
    "capturable": "Leave it out, and keep the optimizer step outside the CUDA graph.",
    "differentiable": "Use torch.optim.AdamW to differentiate through a step.",
    "use_decoupled_grad": "Leave it out: for fp32 gradients on a 16-bit weight, set the parameter's grad_dtype.",
}


def read_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` with the known settings checked and parsed. Others, such as a group's name, pass through."""
    settings = dict(given)
    for name, advice in _UNSUPPORTED.items():
        value = settings.pop(name, None)
        if parse_bool(value, name, default=False):
            raise ValueError(f"MasterAdamW does not support {name}=True. {advice}")
    if parse_dtype(settings.pop("master_weight_dtype", torch.float32), "master_weight_dtype") != torch.float32:
        raise ValueError("MasterAdamW's masters are fp32. Leave master_weight_dtype out, or use master_weights=False.")
    for name, value in settings.items():
        if name in ("lr", "eps", "weight_decay"):
            settings[name] = _non_negative(value, name)
        elif name in ("exp_avg_dtype", "exp_avg_sq_dtype"):
            settings[name] = moment_dtype(value, name)
        elif name == "betas":
            settings[name] = parse_betas(value)
        elif name == "fused":
            settings[name] = None if is_unset(value) else parse_bool(value, name)
        elif name in _SWITCHES:
            settings[name] = parse_bool(value, name)
    return settings


def check_weight_dtype(group: Mapping[str, Any], dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(
            f"MasterAdamW computes in fp32 and cannot update a {dtype_name(dtype)} parameter. "
            "Store it in fp32, bf16 or fp16, or use torch.optim.AdamW."
        )
    if dtype == torch.float16 and not group["master_weights"]:
        raise ValueError(
            "master_weights=False rounds bf16 weights stochastically, but this parameter is fp16. "
            "Use master_weights=True, or bf16 storage."
        )


def _non_negative(value: Any, name: str) -> float | Tensor:
    number = parse_float(value, name)
    if number < 0:
        raise ValueError(f"{name}={value!r} must not be negative.")
    # Schedulers fill a tensor learning rate in place.
    return value if isinstance(value, Tensor) and name == "lr" else number


def moment_dtype(value: object, name: str) -> torch.dtype:
    dtype = parse_dtype(value, name)
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f'MasterAdamW cannot keep moments in {dtype_name(dtype)}. Use {name}="float32" or "bfloat16".')
    return dtype


def parse_betas(value: object) -> tuple[float, ...]:
    items = parse_list(value.strip("()[] ") if isinstance(value, str) else value)
    betas = tuple(parse_float(item, "betas") for item in items)
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas={value!r} must be two numbers, each at least 0 and below 1, such as (0.9, 0.999).")
    return betas
