"""Matching saved optimizer state to the live optimizers' parameters, by name wherever the checkpoint has names."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.format.tree import RECORD
from lightning_mixedprec.core.dtensors import laid_out_as, local
from lightning_mixedprec.core.names import canonical, parameter_aliases, parameter_names, some
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.saved_kinds import check_kind
from lightning_mixedprec.optim.saved_state import has_torchs_form, load_saved
from lightning_mixedprec.planning.optimizer_kinds import tested_kind

_WEIGHTS_ALONE = "To start a new optimizer from these weights, use load_from_checkpoint(consolidate(path, file))."


def load_optimizers(module: nn.Module, optimizers: Sequence[Optimizer], checkpoint: Mapping[str, Any]) -> list[str]:
    """Restore every optimizer, and return a line for each conversion that this took."""
    states = checkpoint["optimizer_states"]
    # Emptying the list in on_load_checkpoint is the usual way to ask for fresh optimizers.
    if states and len(states) != len(optimizers):
        raise CheckpointError(
            f"The checkpoint has {len(states)} optimizer(s) and this run has {len(optimizers)}. {_WEIGHTS_ALONE}"
        )
    described = checkpoint.get(RECORD, {}).get("optimizers", [])
    # WeightAveraging saves the average as "state_dict", and the trained weights under this key.
    weights = checkpoint.get("current_model_state", checkpoint["state_dict"])
    weights = {canonical(name): value for name, value in weights.items()}
    aliases = parameter_aliases(module)
    lines = []
    for number, (optimizer, saved) in enumerate(zip(optimizers, states, strict=False)):
        description = described[number] if number < len(described) else {}
        try:
            lines += check_kind(optimizer, saved, description)
        except ValueError as error:
            raise CheckpointError(f"{error} {_WEIGHTS_ALONE}") from error
        try:
            lines += _load(optimizer, saved, description.get("parameters"), aliases, weights)
        except ValueError as error:
            raise CheckpointError(f"{type(optimizer).__name__} cannot resume from this checkpoint. {error}") from error
    return lines


def _load(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    names: list[str | None] | None,
    aliases: Mapping[Tensor, tuple[str, ...]],
    weights: Mapping[str, Any],
) -> list[str]:
    kind, parameters = type(optimizer).__name__, parameters_of(optimizer)
    live_names = [aliases.get(parameter, (f"parameter {index}",))[0] for index, parameter in enumerate(parameters)]
    saved_weights = {
        index: weights[name]
        for index, name in enumerate(live_names)
        if isinstance(weights.get(name), Tensor) and weights[name].shape == parameters[index].shape
    }
    if not has_torchs_form(saved):
        return load_saved(optimizer, saved, saved_weights)
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        raise CheckpointError(
            f"The saved optimizer has {len(saved['param_groups'])} parameter group(s) and this {kind} has"
            f" {len(optimizer.param_groups)}. Build it with the same groups. {_WEIGHTS_ALONE}"
        )
    keys = _saved_keys(optimizer, saved, names, aliases)
    state: dict[Any, Any] = {}
    groups, lines = [], []
    # Others may give the same names to state of any shape.
    checks_shapes = tested_kind(type(optimizer), {}) is not None
    for index, (parameter, key) in enumerate(zip(parameters, keys, strict=True)):
        if entry := saved["state"].get(key):
            if checks_shapes:
                _check_shapes(parameter, live_names[index], entry)
            state[index] = {field: _fit(parameter, value) for field, value in entry.items()}
    first = 0
    for live, old in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        indices = range(first, first := first + len(live["params"]))
        groups.append({key: value for key, value in old.items() if key != "param_names"} | {"params": list(indices)})
        if "param_names" in live:
            groups[-1]["param_names"] = live["param_names"]
        members = set(old["params"])
        if moved := [aliases[parameters[i]][0] for i in indices if keys[i] is not None and keys[i] not in members]:
            lines.append(f"{some(moved)} moved to another parameter group, and took its settings.")
    if fresh := [aliases[p][0] for p, key in zip(parameters, keys, strict=True) if key is None and p in aliases]:
        lines.append(f"{len(fresh)} parameter(s) are new to {kind} and start with no state: {some(fresh)}.")
    listed = {key for group in saved["param_groups"] for key in group["params"]}
    state |= {key: value for key, value in saved["state"].items() if isinstance(key, str) and key not in listed}
    return lines + load_saved(optimizer, {**saved, "state": state, "param_groups": groups}, saved_weights)


def _saved_keys(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    names: list[str | None] | None,
    aliases: Mapping[Tensor, tuple[str, ...]],
) -> list[Any]:
    """For each live parameter, its key in the saved state, or None if the saved optimizer did not have it."""
    parameters = parameters_of(optimizer)
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    sizes = [[len(group["params"]) for group in side] for side in (saved["param_groups"], optimizer.param_groups)]
    by_name: dict[str, Any] = {}
    if all(isinstance(key, str) for key in keys):
        by_name = {canonical(key): key for key in keys}
    elif names is not None and None not in names and all(key in range(len(names)) for key in keys):
        by_name = {str(names[key]): key for key in keys}
    known = {name for listed in aliases.values() for name in listed}
    # Names that the model lacks were renamed by on_load_checkpoint, which leaves only the order to go by.
    if sizes[0] == sizes[1] and (not by_name or not known.issuperset(by_name)):
        return keys
    if keys and not by_name:
        raise CheckpointError(
            f"The saved optimizer has groups of {sizes[0]} parameters and this one has {sizes[1]}, and the checkpoint"
            f" does not name them. Freeze the same parameters as in the saved run. {_WEIGHTS_ALONE}"
        )
    matched = [next((by_name[name] for name in aliases.get(p, ()) if name in by_name), None) for p in parameters]
    used = set(matched)
    if lost := [name for name, key in by_name.items() if key not in used and saved["state"].get(key)]:
        raise CheckpointError(
            f"The checkpoint has optimizer state for {len(lost)} parameter(s) that this {type(optimizer).__name__}"
            f" does not hold ({some(lost)}), and resuming would lose it. Give them to the optimizer, frozen or not."
            f" {_WEIGHTS_ALONE}"
        )
    return matched


def _fit(parameter: Tensor, value: Any) -> Any:
    fits = (type(value) in (Tensor, nn.Parameter) or isinstance(value, DTensor)) and value.shape == parameter.shape
    return laid_out_as(parameter, value, move=False) if fits else value


def _check_shapes(parameter: Tensor, name: str, entry: Mapping[str, Any]) -> None:
    for field in ("exp_avg", "exp_avg_sq", "momentum_buffer"):
        value = entry.get(field)
        if isinstance(value, Tensor) and value.ndim and value.shape != parameter.shape:
            raise CheckpointError(
                f"The saved {field} for {name} has shape {tuple(value.shape)}, not {tuple(parameter.shape)}."
                " Give the optimizer the same parameters, in the same order, as in the saved run."
            )


# The gradients of an accumulation window that a save interrupts.


def describe_window(
    module: nn.Module, scale: float, sums: Mapping[Tensor, Tensor], rank_group: RankGroup
) -> dict[str, Any]:
    """Gradients of parameters that are not sharded have not been averaged yet, so each rank's are kept."""
    named = {name: sums[p].detach() for p, name in parameter_names(module).items() if p in sums}
    own = {name: total.cpu() for name, total in named.items() if not isinstance(total, DTensor)}
    # A parameter that no rank used has zeros from joining the reduction. Restored, they would count as a use.
    used = set().union(*rank_group.all_gather({name for name, total in named.items() if local(total).any()}))
    sharded = {name: total for name, total in named.items() if name not in own and name in used}
    return {"scale": scale, "sharded": sharded, "by_rank": rank_group.gather(own)}


def window_sums_for(module: nn.Module, saved: dict[str, Any], rank_group: RankGroup) -> dict[Tensor, Tensor]:
    """This rank's gradient sums, by live parameter."""
    by_rank = saved["by_rank"]
    if len(by_rank) == rank_group.size:
        own = by_rank[rank_group.rank]
    else:  # their mean is what the step will take
        own = {name: sum(sums.get(name, 0) for sums in by_rank) / len(by_rank) for sums in by_rank for name in sums}
    named = {**saved["sharded"], **own}
    return {
        parameter: laid_out_as(parameter, named[name], move=False).to(parameter.device, copy=True)
        for parameter, name in parameter_names(module).items()
        if name in named and parameter.requires_grad
    }
