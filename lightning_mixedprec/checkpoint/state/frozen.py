"""Leaving untouched frozen weights out of a checkpoint, and checking on a resume that they are still the same."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_mixedprec.checkpoint.errors import CheckpointError
from lightning_mixedprec.checkpoint.state.fingerprint import Fingerprint, fingerprints
from lightning_mixedprec.core.dtensors import exact_dtype
from lightning_mixedprec.core.names import canonical, parameter_aliases, some
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.planning.plan import Plan

# The names of each module's own parameters that any run has trained or loaded. It outlives a Trainer.
_NOT_AS_BUILT: "WeakKeyDictionary[nn.Module, set[str]]" = WeakKeyDictionary()


class TrainedWeights:
    """Notes every parameter that is trainable at some batch of a run."""

    def __init__(self, module: nn.Module) -> None:
        self._frozen = list(_owned_parameters(module))
        self.look()

    def look(self) -> None:
        if any(parameter.requires_grad for _, _, parameter in self._frozen):
            _note(entry for entry in self._frozen if entry[2].requires_grad)
            self._frozen = [entry for entry in self._frozen if not entry[2].requires_grad]


def note_loaded(module: nn.Module, names: Iterable[str]) -> None:
    """These have a checkpoint's values, and nothing is known of those that they were built with."""
    wanted = set(map(canonical, names))
    loaded = {parameter for parameter, aliases in parameter_aliases(module).items() if wanted.intersection(aliases)}
    _note(entry for entry in _owned_parameters(module) if entry[2] in loaded)


def _owned_parameters(module: nn.Module) -> Iterable[tuple[nn.Module, str, Tensor]]:
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False):
            yield owner, name, parameter


def _note(entries: Iterable[tuple[nn.Module, str, Tensor]]) -> None:
    for owner, name, _ in entries:
        _NOT_AS_BUILT.setdefault(owner, set()).add(name)


def baseline(module: nn.Module, rank_group: RankGroup) -> dict[str, Fingerprint]:
    """Fingerprints of the weights that are as the user's code built them."""
    changed = {p for owner, name, p in _owned_parameters(module) if name in _NOT_AS_BUILT.get(owner, ())}
    built = {names[0]: parameter for parameter, names in parameter_aliases(module).items() if parameter not in changed}
    return fingerprints(built, rank_group, {})


def omissions(
    module: nn.Module, built: Mapping[str, Fingerprint], plan: Plan | None, rank_group: RankGroup
) -> dict[str, dict[str, Any]]:
    """The frozen parameters that a new run will build again. One that was trained, averaged or loaded is not."""
    aliases = parameter_aliases(module)
    frozen = {names[0]: p for p, names in aliases.items() if not p.requires_grad and names[0] in built}
    found = {name: now for name, now in fingerprints(frozen, rank_group, {}).items() if built[name] == now}
    edited = {parameter for name, parameter in frozen.items() if name not in found}
    _note(entry for entry in _owned_parameters(module) if entry[2] in edited)
    # At another world size a frozen weight may be stored in the compute dtype, so that is the one to compare in.
    compute = {row.name: row.compute for row in (plan.rows if plan is not None else ())}
    dtypes = {name: (frozen[name].is_floating_point() and compute.get(name)) or frozen[name].dtype for name in found}
    found |= fingerprints(
        {name: frozen[name] for name in found if dtypes[name] != exact_dtype(frozen[name])}, rank_group, dtypes
    )
    return {
        name: {"names": list(aliases[frozen[name]]), "dtype": str(dtypes[name]).removeprefix("torch."), **now._asdict()}
        for name, now in found.items()
    }


def without(state: dict[str, Any], omitted: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    kept = copy.copy(state)
    names = {name for entry in omitted.values() for name in entry["names"]}
    for key in [key for key in kept if canonical(key) in names]:
        del kept[key]
    return kept


def fill_in(state: dict[str, Any], omitted: Mapping[str, Mapping[str, Any]], module: nn.Module) -> None:
    """Give `state` the module's own values of what it leaves out."""
    names = {name for entry in omitted.values() for name in entry["names"]}
    for key, value in module.state_dict().items() if names else ():
        if canonical(key) in names:
            state.setdefault(key, value)


def differing(
    tensors: Mapping[str, Tensor], omitted: Mapping[str, Mapping[str, Any]], rank_group: RankGroup
) -> list[str]:
    """Those of `tensors` that are not the ones left out."""
    found = fingerprints(tensors, rank_group, {name: getattr(torch, omitted[name]["dtype"]) for name in tensors})
    saved = {name: Fingerprint(omitted[name]["sum"], omitted[name].get("hash", found[name].hash)) for name in tensors}
    return [name for name in tensors if found[name] != saved[name]]


def check_omitted(module: nn.Module, omitted: Mapping[str, Mapping[str, Any]], rank_group: RankGroup) -> None:
    live = {name: parameter for parameter, names in parameter_aliases(module).items() for name in names}
    if different := differing({name: live[name] for name in omitted if name in live}, omitted, rank_group):
        raise CheckpointError(
            f"The checkpoint leaves out its frozen weights, and {len(different)} of this model's differ from those that"
            f" it was trained with ({some(different)}). Build the model from the same base weights, with the same"
            " precision, as in the saved run."
        )
