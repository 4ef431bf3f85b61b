"""Measuring lost updates: weights that had a gradient and a learning rate, and came out of the step as they went in."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.compat.operations import measuring, readable
from lightning_mixedprec.core.dtypes import HALF_DTYPES, dtype_name
from lightning_mixedprec.core.names import parameter_names
from lightning_mixedprec.diagnostics.audit.measurements import Measured
from lightning_mixedprec.diagnostics.training import weights_without_master
from lightning_mixedprec.planning.optimizer_state import MASTER_WORDS

STOCHASTIC = "stochastic"
# Larger shards are sampled evenly, so that a watched step needs no second copy of the model.
_SAMPLE = 2**16


@contextmanager
def measuring_updates(module: LightningModule, measured: defaultdict[str, Measured]) -> Iterator[None]:
    names, before = parameter_names(module), dict[Tensor, dict[str, Tensor]]()

    def before_step(optimizer: Optimizer, *unused: Any) -> None:
        with measuring():
            before.update({weight: _held(optimizer, weight) for weight in _moving(optimizer) if weight in names})

    def after_step(optimizer: Optimizer, *unused: Any) -> None:
        if getattr(optimizer, "found_inf", False):  # a fused optimizer that a stock scaler told to skip
            return
        exposed = weights_without_master(optimizer)
        with measuring():
            for weight in _moving(optimizer):
                earlier, gradient = before.pop(weight, None), _sample(weight.grad)
                if earlier and gradient is not None:
                    owner = measured[names[weight].rpartition(".")[0]]
                    _count(owner, weight, gradient, earlier, _held(optimizer, weight), weight in exposed)

    with ExitStack() as hooks:
        for optimizer in module.trainer.optimizers:
            hooks.enter_context(optimizer.register_step_pre_hook(before_step))
            hooks.enter_context(optimizer.register_step_post_hook(after_step))
        yield


def _moving(optimizer: Optimizer) -> list[Tensor]:
    groups = [group for group in optimizer.param_groups if group.get("lr") != 0]
    return [weight for group in groups for weight in group["params"] if weight.requires_grad]


def _sample(value: Any) -> Tensor | None:
    tensor = readable(value)
    return None if tensor is None else tensor.reshape(-1)[:: tensor.numel() // _SAMPLE | 1].clone()


def _held(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """The weight, and any state in which a small update can wait: a master, a remainder or a Kahan term."""
    state = optimizer.state.get(weight, {})
    kept = {name: value for name, value in state.items() if any(word in str(name).lower() for word in MASTER_WORDS)}
    tensors = {name: value for name, value in kept.items() if getattr(value, "shape", None) == weight.shape}
    return {name: sample for name, value in {"": weight, **tensors}.items() if (sample := _sample(value)) is not None}


def _count(
    owner: Measured, weight: Tensor, gradient: Tensor, earlier: dict[str, Tensor], now: dict[str, Tensor], exposed: bool
) -> None:
    due = gradient != 0
    lost = due.clone()
    for name, value in now.items():
        # State that this step made starts as a copy of the weight, or else as zero.
        lost &= value == earlier[name] if name in earlier else (value == earlier[""].to(value.dtype)) | (value == 0)
    shard = readable(weight)
    each = (0 if shard is None else shard.numel()) / gradient.numel()
    owner.updates += each * int(torch.count_nonzero(due))
    owner.lost_updates += each * int(torch.count_nonzero(lost))
    if weight.dtype in HALF_DTYPES and len(now) == 1:
        owner.notes["lost_update"] = dtype_name(weight.dtype) if exposed else STOCHASTIC
