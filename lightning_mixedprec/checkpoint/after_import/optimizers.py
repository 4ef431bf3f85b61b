"""Giving each live parameter the state and the settings that another trainer saved for it.

Note [State with no names]
    `Optimizer.state_dict()` only numbers its parameters, and state on the wrong one of two alike trains on in silence.
    Neither the files nor a batch's gradients tell alike layers apart for certain, so `import` has the user say how the
    saved run listed them: by their names, in the model's order, or as the live optimizer does. Shapes then check that.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, compress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.core.names import lineage, parameter_aliases, some
from lightning_mixedprec.optim.chained import ChainedOptimizer, members_of
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.saved_kinds import check_kind

# The key of our record's entry. Each optimizer's state is below it too, so that no other strategy loads that by order.
IMPORTED = "imported"
# Which code runs is this run's choice.
_SWITCHES = ("foreach", "fused", "capturable", "differentiable")
AS_MODEL, AS_OPTIMIZER = "model", "optimizer"
_MOST_READINGS = 1000
_FRESH = "To start a new optimizer, import with --no-optimizer."

Shape = tuple[int, ...] | None


def shape_of(entry: Mapping[str, Any] | None) -> Shape:
    """That of the parameter, if its state shows it."""
    shapes = [tuple(value.shape) for name, value in (entry or {}).items() if hasattr(value, "shape") and name != "step"]
    return max(shapes, key=lambda shape: (math.prod(shape), len(shape)), default=None)


def fit_optimizers(
    module: nn.Module,
    optimizers: Sequence[Optimizer],
    states: Sequence[Mapping[str, Any]],
    imported: Mapping[str, Any],
    scheduled: Collection[Optimizer],
) -> tuple[list[dict[str, Any]], list[list[float | None]], list[str]]:
    """A state dict as each of `optimizers` would have written it, its groups' saved learning rates, and lines to print.

    Those in `scheduled` keep their own learning rates, for their schedulers to go on from.
    """
    saved, aliases = [state[IMPORTED] for state in states], parameter_aliases(module)
    if not saved:
        return [], [], []
    if len(saved) == len(optimizers):
        takers = [[optimizer] for optimizer in optimizers]
    elif len(saved) == 1:  # torchtitan saves several as one
        takers = [list(optimizers)]
    else:
        raise CheckpointError(
            f"The checkpoint has {len(saved)} optimizers and this run has {len(optimizers)}. {_FRESH}"
        )
    prefixes = imported["prefixes"]
    in_model = [p for p, names in aliases.items() if any(not set(prefixes).isdisjoint(lineage(n)) for n in names)]
    results, rates, lines = [], [], []
    for source, live in zip(saved, takers, strict=True):
        keys = [key for group in source["param_groups"] for key in group["params"]]
        if all(isinstance(key, str) for key in keys):
            by_name = {name: parameter for parameter, names in aliases.items() for name in names}
            owners = [by_name.get(key) for key in keys]
        else:
            live_groups = [group for each in live for group in each.param_groups]
            owners = [*_by_order(source, imported.get("order"), live_groups, list(aliases), in_model)]
        held = {parameter for optimizer in live for parameter in parameters_of(optimizer)}
        pairs = list(zip(keys, owners, strict=True))
        if lost := [aliases[p][0] if p in aliases else str(k) for k, p in pairs if p not in held and _has(source, k)]:
            raise CheckpointError(
                f"The checkpoint has optimizer state for {len(lost)} parameter(s) that this run's optimizer does not"
                f" hold ({some(lost)}). Give them to it under these names, frozen or not. {_FRESH}"
            )
        groups = [group for group in source["param_groups"] for _ in group["params"]]
        found = {p: (source["state"].get(key), g) for (key, p), g in zip(pairs, groups, strict=True) if p is not None}
        if fresh := [names[0] for p, names in aliases.items() if p in held and p.requires_grad and p not in found]:
            lines.append(f"{len(fresh)} parameter(s) are new to the optimizer and start with no state: {some(fresh)}.")
        for optimizer in live:
            parts = [_state_for(member, found, aliases, optimizer in scheduled) for member in members_of(optimizer)]
            results.append(optimizer.join(parts) if isinstance(optimizer, ChainedOptimizer) else parts[0])
            own = [[found[p][1].get("lr") for p in _stepped(g, found)] for g in optimizer.param_groups]
            rates.append([float(each[0]) if each and each[0] is not None else None for each in own])
    return results, rates, lines


def _has(source: Mapping[str, Any], key: Any) -> bool:
    return bool(source["state"].get(key))


def _stepped(group: Mapping[str, Any], found: Mapping[Tensor, Any]) -> list[Tensor]:
    return [p for p in group["params"] if p in found and (p.requires_grad or found[p][0])]


def _state_for(
    optimizer: Optimizer, found: Mapping[Tensor, Any], aliases: Mapping[Tensor, tuple[str, ...]], is_scheduled: bool
) -> dict[str, Any]:
    index = {parameter: number for number, parameter in enumerate(parameters_of(optimizer))}
    groups = []
    for live in optimizer.param_groups:
        members = _stepped(live, found)
        settings = found[members[0]][1] if members else live
        for parameter in members[1:]:
            other = found[parameter][1]
            if differing := [k for k in settings if k != "params" and _differ(settings[k], other.get(k, settings[k]))]:
                name, first, second = differing[0], aliases[members[0]][0], aliases[parameter][0]
                raise CheckpointError(
                    f"The saved run had {name}={settings[name]} for {first} and {name}={other[name]} for {second}, but"
                    " this optimizer has both in one group. Build the same groups in configure_optimizers."
                )
        kept = [key for key in live if key not in optimizer.defaults and (is_scheduled or key not in settings)]
        own = {key: live[key] for key in (*kept, *_SWITCHES, *(["lr"] if is_scheduled else [])) if key in live}
        groups.append({**settings, **own, "params": [index[parameter] for parameter in live["params"]]})
        if "decoupled_weight_decay" in live and "amsgrad" in settings:
            groups[-1].setdefault("decoupled_weight_decay", live["decoupled_weight_decay"])
    state = {"state": {index[p]: found[p][0] for p in index if p in found and found[p][0]}, "param_groups": groups}
    try:
        check_kind(optimizer, state, {})
    except ValueError as error:
        raise CheckpointError(f"{error} {_FRESH}") from error
    return state


def _differ(first: Any, second: Any) -> bool:
    """Text only labels a group."""
    return not isinstance(first, str) and bool(first != second)


def _by_order(
    source: Mapping[str, Any],
    order: str | None,
    live: Sequence[Mapping[str, Any]],
    everything: list[Tensor],
    in_model: list[Tensor],
) -> tuple[Tensor, ...]:
    """The parameter for each saved number. See Note [State with no names]."""
    saved = [group for group in source["param_groups"] if group["params"]]
    shapes = [[shape_of(source["state"].get(key)) for key in group["params"]] for group in saved]
    groups = [group for group in live if group["params"]]
    own = tuple(parameter for group in groups for parameter in group["params"])
    readings = [own] if _has_same_groups(saved, shapes, groups) else []
    # Where the live groups fit they place the parameters that never had a gradient, whose shapes were not saved.
    matters = [[shape is not None or not readings for shape in group] for group in shapes]
    how, other = "do not fit this optimizer's groups", AS_MODEL
    if order != AS_OPTIMIZER:
        held = set(own)
        candidates = ([p for p in everything if p in held], in_model, [p for p in in_model if p.requires_grad])
        dealt = [_dealt(each, shapes, matters) for each in candidates if len(each) == sum(map(len, shapes))]
        how = "fit this model in more than one way" if any(dealt) else "do not fit this model's in its order"
        # A live optimizer of the same shapes in another order was likely copied from the saved run's.
        readings += [found[0] for found in dealt if found]
        readings, other = readings if max(map(len, dealt), default=0) == 1 else [], AS_OPTIMIZER
    if len({tuple(map(id, compress(reading, chain(*matters)))) for reading in readings}) == 1:
        return readings[0]
    raise CheckpointError(
        f"The imported optimizer only numbers its parameters, in groups of {[len(group) for group in shapes]}, and"
        f" their shapes {how}. Import it again with one of these, if it is true:\n{orders(other)}"
    )


def orders(*words: str) -> str:
    """The lines that offer these values of --order, and a file."""
    meanings = {
        AS_MODEL: "each group followed model.parameters(), as the optimizer that transformers' Trainer makes does",
        AS_OPTIMIZER: "configure_optimizers lists the same parameters in the same groups and order as that run did",
        "FILE": "the file has their names in the saved optimizer's order, one a line",
    }
    return "\n".join(f"  --order {word:<10} {meanings[word]}" for word in (*words, "FILE"))


def _fits(parameter: Tensor, shape: Shape) -> bool:
    return shape is None or shape == tuple(parameter.shape)


def _dealt(parameters: list[Tensor], shapes: list[list[Shape]], matters: list[list[bool]]) -> list[tuple[Tensor, ...]]:
    """Ways to deal `parameters` out to the groups in their order: none, the only one, or two that stand for many.

    Ways count as one if they agree in each place that `matters`.
    """
    # By how many each group has taken: the choices that led there, and a hash of them, or None if others did too.
    reached: dict[tuple[int, ...], tuple[Any, int | None]] = {(0,) * len(shapes): (None, 0)}
    for index, parameter in enumerate(parameters):
        following: dict[tuple[int, ...], tuple[Any, int | None]] = {}
        for taken, (choices, before) in reached.items():
            for number, (count, group) in enumerate(zip(taken, shapes, strict=True)):
                if count < len(group) and _fits(parameter, group[count]):
                    after = (*taken[:number], count + 1, *taken[number + 1 :])
                    way = (
                        before if before is None or not matters[number][count] else hash((before, index, number, count))
                    )
                    is_only = after not in following or following[after][1] == way
                    following[after] = ((number, choices), way if is_only else None)
        if len(reached := following) > _MOST_READINGS:
            return [(), ()]
    if not reached:
        return []
    ((choices, way),) = reached.values()
    groups: list[list[Tensor]] = [[] for _ in shapes]
    for parameter in reversed(parameters):
        number, choices = choices
        groups[number].append(parameter)
    return [tuple(parameter for group in groups for parameter in reversed(group))] * (1 + (way is None))


def _has_same_groups(saved: Sequence[Any], shapes: list[list[Shape]], live: Sequence[Mapping[str, Any]]) -> bool:
    """Groups of the same shapes could have changed places, unless their settings tell them apart."""

    def fits(number: int, group: Mapping[str, Any]) -> bool:
        return len(group["params"]) == len(shapes[number]) and all(map(_fits, group["params"], shapes[number]))

    def settings(group: Mapping[str, Any]) -> tuple[Any, ...]:
        return group.get("initial_lr", group.get("lr")), group.get("weight_decay")

    for number, group in enumerate(live):
        alike = [other for other in range(len(saved)) if fits(other, group)]
        if len(alike) > 1:
            alike = [other for other in alike if settings(saved[other]) == settings(group)]
        if alike != [number]:
            return False
    return len(live) == len(saved)
