"""Putting exact fp32 values into an optimizer and getting them out again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.optim import casting_state_on_load
from lightning_mixedprec.core.dtensors import like, local
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.optim.chained import members_of
from lightning_mixedprec.optim.conversion import Conversion, exact_value, shard_for
from lightning_mixedprec.optim.families import Family, family_of, group_of, master_dtype, own_master_dtype
from lightning_mixedprec.optim.formats import MASTER, split
from lightning_mixedprec.optim.kernels.pages import empty_state


def keeps_master(optimizer: Optimizer, parameter: Tensor) -> bool:
    """Whether `parameter` is a 16-bit weight of `optimizer` for which it holds an exact fp32 value."""
    return _stored_dtype(optimizer, parameter) is not None


@torch.no_grad()
def seed_master(optimizer: Optimizer, parameter: Tensor, value: Tensor) -> None:
    """Make `value` the master of `parameter`, and its rounding the visible weight."""
    stored_dtype = _stored_dtype(optimizer, parameter)
    if stored_dtype is None:
        raise ValueError(
            f"{type(optimizer).__name__} keeps no master for this {dtype_name(parameter.dtype)} parameter, so there "
            "is none to seed. Give a 16-bit parameter to MasterAdamW with master_weights=True."
        )
    weight, stored = split(shard_for(parameter, value).float(), parameter.dtype, stored_dtype)
    local(parameter).copy_(weight)
    optimizer = next(member for member in members_of(optimizer) if group_of(member, parameter) is not None)
    state = optimizer.state.setdefault(parameter, {})
    is_engine = family_of(optimizer) is Family.TRANSFORMER_ENGINE
    if is_engine and not state and own_master_dtype(optimizer, {}, parameter.dtype):
        # It creates its moments only for a parameter that has no state at all.
        optimizer.initialize_state(parameter, stored_dtype == torch.int16)  # type: ignore[attr-defined]
    optimizer.state[parameter][MASTER] = like(parameter, empty_state(local(parameter), stored_dtype).copy_(stored))


@torch.no_grad()
def master_of(weight: Tensor, state: Mapping[str, Any] | None) -> Tensor:
    """The exact value of `weight`, given its entry in an optimizer's state: fp32, unless the weight is wider."""
    stored = (state or {}).get(MASTER)
    return like(weight, exact_value(local(weight).detach(), None if stored is None else shard_for(weight, stored)))


def load_state(
    optimizer: Optimizer, state_dict: Mapping[str, Any], saved_weights_by_index: Mapping[int, Tensor]
) -> list[str]:
    """Load `state_dict` without losing a bit, and return one line for each kind of conversion that this took.

    The saved weights come in their saved dtypes, under the indices that `state_dict` uses; the model must hold them
    already, rounded or not. Tensors may be whole or DTensors, and the optimizer takes them over without a copy where
    it can. Call this on every rank. A `ValueError` means that bits would be lost, and that nothing has changed.
    """
    conversion = Conversion(optimizer, state_dict, saved_weights_by_index)
    if family_of(optimizer) is Family.TRANSFORMER_ENGINE:
        with casting_state_on_load():
            optimizer.load_state_dict(conversion.state_dict)
    elif family_of(optimizer) is Family.OURS:
        Optimizer.load_state_dict(optimizer, {**conversion.state_dict, "state": {}})
        conversion.install_state()
    else:
        with casting_state_on_load():
            optimizer.load_state_dict(conversion.state_dict)
        conversion.undo_casts()
    conversion.install_weights()
    return conversion.lines()


def _stored_dtype(optimizer: Optimizer, parameter: Tensor) -> torch.dtype | None:
    for member in members_of(optimizer):
        if (group := group_of(member, parameter)) is not None:
            return master_dtype(member, group, parameter.dtype)
    return None
