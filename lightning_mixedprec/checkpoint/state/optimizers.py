"""Matching saved optimizer state to the live optimizers' parameters, by name wherever the checkpoint has names."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.format.shards import fitted
from lightning_mixedprec.checkpoint.format.tree import RECORD
from lightning_mixedprec.core.names import canonical, parameter_aliases, some
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.masters import load_state

_WEIGHTS_ALONE = "To start a new optimizer from these weights, use load_from_checkpoint(consolidate(path, file))."
_TELLING_SETTINGS = ("betas", "dampening", "centered", "rho", "lr_decay", "ns_steps", "beta2_decay")


def detached_state(state_dict: dict[str, Any]) -> dict[str, Any]:
    """torch returns the optimizer's own per-parameter dicts, so a hook that edited them would change the run."""
    entries = state_dict.get("state", {})
    return {**state_dict, "state": {key: dict(e) if type(e) is dict else e for key, e in entries.items()}}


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
        names = described[number]["parameters"] if number < len(described) else None
        _check_algorithm(optimizer, saved, described[number]["class"] if names is not None else "another optimizer")
        lines += _load(optimizer, saved, names, aliases, weights)
    return lines


def _check_algorithm(optimizer: Optimizer, saved: Mapping[str, Any], saved_class: str) -> None:
    """torch would take the saved settings as they are, and fail at the first step for want of its own."""
    for group in saved["param_groups"] if saved_class != type(optimizer).__name__ else ():
        if any((key in group) != (key in optimizer.param_groups[0]) for key in _TELLING_SETTINGS):
            raise CheckpointError(
                f"The checkpoint holds the state of {saved_class}, which {type(optimizer).__name__} cannot continue."
                f" Resume with the optimizer that wrote it. {_WEIGHTS_ALONE}"
            )


def _load(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    names: list[str | None] | None,
    aliases: Mapping[Tensor, tuple[str, ...]],
    weights: Mapping[str, Any],
) -> list[str]:
    kind = type(optimizer).__name__
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        raise CheckpointError(
            f"The saved optimizer has {len(saved['param_groups'])} parameter group(s) and this {kind} has"
            f" {len(optimizer.param_groups)}. Build it with the same groups. {_WEIGHTS_ALONE}"
        )
    parameters = parameters_of(optimizer)
    keys = _saved_keys(optimizer, saved, names, aliases)
    state: dict[Any, Any] = {}
    saved_weights, groups, lines = {}, [], []
    for index, (parameter, key) in enumerate(zip(parameters, keys, strict=True)):
        name = aliases.get(parameter, (f"parameter {index}",))[0]
        if entry := saved["state"].get(key):
            state[index] = {field: _fit(parameter, name, field, value) for field, value in entry.items()}
        weight = weights.get(name)
        if isinstance(weight, Tensor) and weight.shape == parameter.shape:
            saved_weights[index] = weight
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
    try:
        return lines + load_state(optimizer, {**saved, "state": state, "param_groups": groups}, saved_weights)
    except ValueError as error:
        raise CheckpointError(f"{kind} cannot resume from this checkpoint. {error}") from error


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


def _fit(parameter: Tensor, name: str, field: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.shape == parameter.shape and (part := fitted(parameter, value)) is not value:
        return part
    if field in ("exp_avg", "exp_avg_sq", "momentum_buffer") and value.ndim and value.shape != parameter.shape:
        raise CheckpointError(
            f"The saved {field} for {name} has shape {tuple(value.shape)}, not {tuple(parameter.shape)}."
            " Give the optimizer the same parameters, in the same order, as in the saved run."
        )
    return value
