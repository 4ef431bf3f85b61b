"""Translating saved parameter groups between torch's Adam, Transformer Engine's and ours."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_mixedprec.optim.families import Family, family_of

# These say how state is held and which code runs, so they come from the live optimizer and never from a file.
_LIVE_SETTINGS = ("master_weights", "store_param_remainders", "exp_avg_dtype", "exp_avg_sq_dtype", "fused")
_DIALECT = (
    *_LIVE_SETTINGS,
    *("adam_w_mode", "amsgrad", "bias_correction", "capturable", "decoupled_weight_decay"),
    *("differentiable", "foreach", "maximize", "step"),
)


def saved_adam_family(group: Mapping[str, Any]) -> Family | None:
    """Which of the three wrote `group`, if any did."""
    if "betas" not in group:
        return None
    if "adam_w_mode" in group and "master_weights" in group:
        return Family.OURS
    if "amsgrad" in group and "maximize" in group:
        return Family.TORCH
    is_lamb = "grad_averaging" in group
    return Family.TRANSFORMER_ENGINE if "bias_correction" in group and not is_lamb else None


def live_adam_family(optimizer: Optimizer) -> Family | None:
    family = family_of(optimizer)
    if family is Family.TRANSFORMER_ENGINE:
        return family if hasattr(optimizer, "adam_w_mode") else None
    return family if family is Family.OURS or isinstance(optimizer, torch.optim.Adam) else None


def translate_group(optimizer: Optimizer, live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """`saved` as `optimizer` would have written it."""
    source, target, name = saved_adam_family(saved), live_adam_family(optimizer), type(optimizer).__name__
    if (source is Family.OURS and target is None) or (source is None and target is Family.OURS):
        raise ValueError(
            f"The saved optimizer state comes from another algorithm than {name}'s, so it cannot be converted. "
            "Resume with the optimizer that wrote it, or load the weights alone."
        )
    if source is target is Family.TORCH and not saved["weight_decay"]:
        return {**saved, "decoupled_weight_decay": live["decoupled_weight_decay"]}
    if source is None or target is None or source is target is not Family.OURS:
        return dict(saved)

    group = {key: value for key, value in live.items() if key != "step"}
    group |= {key: value for key, value in saved.items() if key not in _DIALECT}
    if isinstance(live["lr"], torch.Tensor):
        # A capturable optimizer reads its learning rate from the device.
        group["lr"] = torch.full_like(live["lr"], float(group["lr"]))
    theirs = _behaviour(saved)
    if target is Family.OURS:
        group |= {key: value for key, value in theirs.items() if key != "amsgrad"}
    ours = _behaviour({**vars(optimizer), **group})
    for key, value in theirs.items():
        if value != ours[key] and (key != "adam_w_mode" or group["weight_decay"]):
            raise ValueError(
                f"The optimizer state was saved with {key}={value}, but {name} runs with {key}={ours[key]}, so the "
                "run would not continue as it was. Resume with an optimizer that has the saved setting."
            )
    return group


def _behaviour(group: Mapping[str, Any]) -> dict[str, bool]:
    """The switches that change the update. Transformer Engine keeps `adam_w_mode` as an attribute, unsaved."""
    found = {
        "amsgrad": group.get("amsgrad", False),
        "maximize": group.get("maximize", False),
        "bias_correction": group.get("bias_correction", True),
        "adam_w_mode": group.get("adam_w_mode", group.get("decoupled_weight_decay")),
    }
    return {key: bool(value) for key, value in found.items() if value is not None}
