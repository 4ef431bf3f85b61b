"""Whether an optimizer can continue from another's state. Torch would take any, and fail later or never."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_mixedprec.optim.chained import MEMBERS, ChainedOptimizer
from lightning_mixedprec.optim.saved_groups import live_adam_family, saved_adam_family
from lightning_mixedprec.planning.optimizer_kinds import kinds_of

_ADAMS = {"torch.Adam", "MasterAdamW", "transformer_engine.FusedAdam"}
# Older releases of torch did not save these.
_LATER_SETTINGS = {"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"}


def check_kind(optimizer: Optimizer, saved: Mapping[str, Any], described: Mapping[str, Any]) -> list[str]:
    """Raises a `ValueError`, or returns a line for a change that is allowed.

    `described` has the saved "kinds", or only the "class", or nothing for a checkpoint of stock Lightning.
    """
    live, name = kinds_of(type(optimizer)), type(optimizer).__name__
    kinds = ["ChainedOptimizer"] if MEMBERS in saved else described.get("kinds")
    if isinstance(optimizer, ChainedOptimizer) and MEMBERS in saved:
        members = zip(optimizer.optimizers, optimizer.split(saved), saved[MEMBERS], strict=True)
        return [line for member in members for line in check_kind(*member)]
    if kinds[0] == live[0] if kinds else described.get("class") == name:
        return []

    saved_name = kinds[0].rpartition(".")[2] if kinds else described.get("class")
    if kinds and saved_name == name:
        saved_name, name = kinds[0], live[0]
    groups = saved.get("param_groups", [])
    both_adam = live_adam_family(optimizer) is not None and all(map(saved_adam_family, groups))
    if kinds:
        both_adam = both_adam and not _ADAMS.isdisjoint(kinds)
    related = not kinds or kinds[0] in live or live[0] in kinds
    if not (both_adam or (related and _same_settings(optimizer, groups))):
        raise ValueError(
            f"The checkpoint holds the state of {saved_name or 'another optimizer'}, which {name} cannot continue. "
            "Resume with the optimizer that wrote it."
        )
    for old, new in zip(groups, optimizer.param_groups, strict=False):
        decay = [group.get("decoupled_weight_decay") for group in (old, new)]
        if both_adam and None not in decay and decay[0] != decay[1] and old["weight_decay"]:
            raise ValueError(
                f"The checkpoint holds the state of {saved_name or 'an Adam'} with decoupled_weight_decay={decay[0]}, "
                f"which {name} cannot continue: it decays weights the other way. "
                "Resume with the optimizer that wrote it."
            )
    return [f"{name} continues from the state of {saved_name}."] if saved_name else []


def _same_settings(optimizer: Optimizer, groups: Sequence[Mapping[str, Any]]) -> bool:
    """Schedulers and users add keys to a group, so only the names of algorithms' settings tell."""
    if isinstance(optimizer, ChainedOptimizer):
        return False
    if not groups:
        return True
    saved, live = ({key for group in side for key in group} for side in (groups, optimizer.param_groups))
    return _torchs_settings().isdisjoint((saved - live) | (live - saved - _LATER_SETTINGS))


@cache
def _torchs_settings() -> frozenset[str]:
    kinds = [kind for kind in vars(torch.optim).values() if isinstance(kind, type) and issubclass(kind, Optimizer)]
    return frozenset(name for kind in kinds for name in inspect.signature(kind).parameters)
