"""Random number generators' states, as values that `weights_only` loading accepts."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_mixedprec.compat.fit_loop import wrapped_sampler
from lightning_mixedprec.compat.lightning import DistributedSamplerWrapper


def capture(device: torch.device, loaders: Sequence[Any] = ()) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    legacy: Any = np.random.get_state(legacy=False)
    state = {
        "torch": torch.get_rng_state(),
        "python": (version, torch.tensor(words, dtype=torch.int64, device="cpu"), gauss),
        "loaders": [generator.get_state() for generator in _generators(loaders)],
    }
    if legacy["bit_generator"] == "MT19937":
        key = torch.from_numpy(legacy["state"]["key"].astype(np.int64))
        state["numpy"] = (key, int(legacy["state"]["pos"]), int(legacy["has_gauss"]), float(legacy["gauss"]))
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device, loaders: Sequence[Any] = ()) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    torch.set_rng_state(state["torch"].clone())
    if "numpy" in state:
        key, position, has_gauss, cached = state["numpy"]
        np.random.set_state(("MT19937", key.numpy().astype(np.uint32), position, has_gauss, cached))
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].clone(), device)
    for generator, saved in zip(_generators(loaders), state["loaders"], strict=False):
        generator.set_state(saved.clone())


def seeds_drawn_by(loaders: Iterable[Any]) -> int:
    """How many numbers these loaders take from torch's generator when they start another pass."""
    return sum(
        isinstance(loader, DataLoader) and loader.generator is None and not loader.persistent_workers
        for loader in loaders
    )


def draw_seeds(count: int) -> None:
    for _ in range(count):
        torch.empty((), dtype=torch.int64, device="cpu").random_()


def sampler_of(loader: Any) -> Any:
    """The sampler that decides the order, inside a batch sampler and Lightning's wrapper for several ranks."""
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batches is None else batches, "sampler", None)
    return wrapped_sampler(sampler) if type(sampler) is DistributedSamplerWrapper else sampler


def _generators(loaders: Sequence[Any]) -> list[torch.Generator]:
    owners = [owner for loader in loaders for owner in (loader, getattr(loader, "sampler", None))]
    found = [getattr(owner, "generator", None) for owner in (*owners, *map(sampler_of, loaders))]
    return [generator for generator in found if isinstance(generator, torch.Generator)]
