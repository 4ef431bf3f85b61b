"""Saving and loading the state of an optimizer that may be a chain, or may step stand-ins."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_mixedprec.core.dtensors import laid_out_as, like, local
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.optim.chained import ChainedOptimizer
from lightning_mixedprec.optim.conversion import exact_value, shard_for
from lightning_mixedprec.optim.eight_bit import Blocks, unpacked
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.formats import MASTER
from lightning_mixedprec.optim.layouts import whole_copies
from lightning_mixedprec.optim.masters import load_state
from lightning_mixedprec.optim.stand_ins import Binding, StandIns

# Where a state dict that is not in torch's form gets its masters.
_MASTERS = "mixedprec_masters"


def has_torchs_form(saved: Mapping[str, Any]) -> bool:
    """Whether it is groups, and a dict of fields for each parameter."""
    if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
        return False
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    return all(isinstance(saved["state"].get(key, {}), Mapping) for key in keys)


def state_to_save(optimizer: Optimizer) -> dict[str, Any]:
    """A collective. Torch returns the optimizer's own dicts, so they are copied: a hook may edit them."""
    if isinstance(optimizer, ChainedOptimizer):
        return optimizer.join([state_to_save(member) for member in optimizer.optimizers])
    stand_ins = StandIns.of(optimizer)
    if stand_ins is None:
        return _copied(optimizer.state_dict())
    parameters = parameters_of(optimizer)
    with stand_ins.masters_taken_out() as masters:
        saved = _copied(optimizer.state_dict())
    by_index = {index: masters[parameter] for index, parameter in enumerate(parameters) if parameter in masters}
    if not has_torchs_form(saved):
        return {**saved, _MASTERS: by_index} if by_index else saved
    state = saved["state"]
    for index, parameter in enumerate(parameters):
        if index in state:
            layout = stand_ins.layout_of(parameter)
            state[index] = {name: layout.saved(value) for name, value in state[index].items()}
        if index in by_index:
            state.setdefault(index, {})[MASTER] = by_index[index]
    return saved


def _copied(value: Any) -> Any:
    """New dicts and lists around the same tensors."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value


def load_saved(optimizer: Optimizer, saved: Mapping[str, Any], weights: Mapping[int, Tensor]) -> list[str]:
    """`masters.load_state`, for what `state_to_save` gave."""
    if isinstance(optimizer, ChainedOptimizer):
        pairs = zip(optimizer.optimizers, optimizer.split(saved), strict=True)
        return [line for member, part in pairs for line in load_saved(member, part, weights)]
    if not has_torchs_form(saved):
        return _load_own_form(optimizer, dict(saved), weights)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    key_of = dict(zip(parameters_of(optimizer), keys, strict=False))
    state, weights = dict(saved["state"]), dict(weights)
    stand_ins = StandIns.of(optimizer)
    for parameter, key in key_of.items():
        if key in state and not (stand_ins and isinstance(stand_ins.layout_of(parameter), Blocks)):
            state[key] = {name: unpacked(value) for name, value in state[key].items()}
    if stand_ins is None:
        return load_state(optimizer, {**saved, "state": state}, weights)

    bindings = stand_ins.bindings(lambda p: p in key_of and (p.requires_grad or key_of[p] in state))
    exact, narrowed = {}, []
    for binding in bindings:
        parameter, layout, key = binding.parameter, binding.layout, key_of[binding.parameter]
        entry, weight = dict(state.get(key, {})), weights.pop(key, None)
        if binding.master_dtype is not None:
            stored = entry.pop(MASTER, None)
            exact[binding] = _exact(parameter, weight, stored)
            if weight is not None and weight.dtype == torch.float32:
                narrowed.append(parameter)
            weight = weight if stored is None else exact[binding]
        state[key] = {name: layout.loaded(value) for name, value in entry.items()}
        if weight is not None:
            weights[key] = layout.take(laid_out_as(parameter, weight))
    if stand_ins.whole:
        state |= whole_copies({key: value for key, value in state.items() if isinstance(key, str) and key not in keys})
        saved = whole_copies({**saved, "state": {}})
    with stand_ins.bound(bindings):
        lines = load_state(optimizer, {**saved, "state": state}, weights)
        _set_masters(exact)
    if narrowed:
        change = f"fp32 weights to {dtype_name(narrowed[0].dtype)} weights with masters"
        lines.append(f"Converted {change} exactly, for {len(narrowed)} parameter(s).")
    return lines


def _load_own_form(optimizer: Optimizer, saved: dict[str, Any], weights: Mapping[int, Tensor]) -> list[str]:
    """Only the optimizer can read it, so nothing is converted."""
    stand_ins, masters = StandIns.of(optimizer), saved.pop(_MASTERS, {})
    index_of = {parameter: index for index, parameter in enumerate(parameters_of(optimizer))}
    bindings = stand_ins.bindings(lambda p: p.requires_grad or index_of[p] in masters) if stand_ins else []
    exact = {}
    for binding in bindings:
        if binding.master_dtype is not None:
            index = index_of[binding.parameter]
            exact[binding] = _exact(binding.parameter, weights.get(index), masters.pop(index, None))
    if masters:
        raise ValueError("Its masters would be lost. Resume in the saved precision, without master_weights=False.")
    if stand_ins is None:
        optimizer.load_state_dict(saved)
        return []
    with stand_ins.bound(bindings):
        optimizer.load_state_dict(whole_copies(saved) if stand_ins.whole else saved)
        _set_masters(exact)
    return []


def _exact(parameter: Tensor, weight: Tensor | None, stored: Tensor | None) -> Tensor:
    """The saved fp32 value, laid out as `parameter` is."""
    # The model holds the saved weight already, and a hook may have edited it since.
    visible = parameter if weight is None or weight.dtype == parameter.dtype else weight
    value = exact_value(shard_for(parameter, visible), None if stored is None else shard_for(parameter, stored))
    return like(parameter, value.float())


@torch.no_grad()
def _set_masters(exact: Mapping[Binding, Tensor]) -> None:
    for binding, value in exact.items():
        local(binding.stand_in).copy_(local(binding.layout.take(value)))
