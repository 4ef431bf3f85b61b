"""Loaders with `state_dict` and `load_state_dict`.

Lightning loads their state before it tells the sampler the epoch, or not at all. It also saves a stream's state one
batch late, because it reads ahead to learn which batch is the last.
"""

import copy
from typing import Any

import torch
from torch.utils.data import IterableDataset

from lightning_mixedprec.checkpoint.resume import randomness

_CPU = torch.device("cpu")
_END = object()


def stateful(loaders: list[Any]) -> list[Any]:
    return [loader for loader in loaders if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")]


def before_reading_ahead(loaders: list[Any]) -> dict[str, Any]:
    return {"states": [_copied(loader.state_dict()) for loader in stateful(loaders)], "rng": randomness.capture(_CPU)}


def _copied(state: Any) -> Any:
    """Not a deep copy: this runs for every batch, and a state may hold a whole shuffle buffer."""
    if type(state) is dict:
        return {key: _copied(value) for key, value in state.items()}
    return state.clone() if isinstance(state, torch.Tensor) else copy.copy(state)


def leave_pass(loader: Any, state: dict[str, Any]) -> None:
    """Load a state from the end of an epoch, so that the loader's next pass is the next epoch's."""
    loader.load_state_dict(copy.deepcopy(state))
    rest = iter(loader)
    # torchdata would go on with a pass that Lightning left unfinished, which an unbroken run drops.
    if isinstance(state, dict) and state.get("_iterator_finished") is False:
        if not isinstance(loader.dataset, IterableDataset):
            next(rest, None)  # a sampler takes up its state at its first index
    elif next(rest, _END) is not _END:
        loader.load_state_dict(state)
