"""The order in which an epoch goes through its samples, on all ranks together.

Ranks take turns through that order, so what they have trained on is always a prefix of it. A checkpoint holds the few
facts from which the order can be drawn again; a run with another layout regroups what follows the prefix.
"""

import copy
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from lightning_mixedprec.checkpoint.resume import randomness

_KINDS = {
    data.SequentialSampler: "sequential",
    data.DistributedSampler: "sequential",
    data.RandomSampler: "random",
    data.SubsetRandomSampler: "subset",
    data.WeightedRandomSampler: "weighted",
}


@dataclass(frozen=True)
class Batching:
    """How samples become steps. With `replicas` 1 among several ranks, each rank has data of its own."""

    replicas: int
    rank: int
    batch_size: int
    accumulate: int

    @property
    def samples_per_batch(self) -> int:
        return self.replicas * self.batch_size

    @property
    def samples_per_step(self) -> int:
        return self.samples_per_batch * self.accumulate


@dataclass(frozen=True)
class Order:
    """A sampler, and the `DistributedSampler` that shuffles what it draws, if `shuffle_seed` is set."""

    kind: str
    rows: int
    samples: int
    shuffle_seed: int | None = None
    replacement: bool = False
    own_generator: bool = False
    # These decide at which moment the sampler draws.
    draws_when_iterated: bool = False
    workers: bool = False
    starts_workers: bool = True
    shares_loaders_generator: bool = True


def has_fixed_order(loader: Any) -> bool:
    """Whether seeds alone decide the batches, so that nobody else can have arranged to skip some."""
    if not isinstance(loader, data.DataLoader) or hasattr(loader, "load_state_dict"):
        return False
    is_plain = type(loader.batch_sampler) in (data.BatchSampler, type(None))
    return is_plain and type(randomness.sampler_of(loader)) in _KINDS


def outer_sampler(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(loader if batches is None else batches, "sampler", None)


def layout_of(loaders: list[Any], accumulate: int) -> Batching | None:
    """None unless this is one loader that cuts a sampler's indices into batches of one size."""
    if len(loaders) != 1 or not isinstance(loader := loaders[0], data.DataLoader):
        return None
    batches, sampler = loader.batch_sampler, outer_sampler(loader)
    is_plain = batches is None or type(batches) is data.BatchSampler or _is_torchdatas(batches)
    if isinstance(loader.dataset, data.IterableDataset) or not is_plain:
        return None
    place = (sampler.num_replicas, sampler.rank) if isinstance(sampler, data.DistributedSampler) else (1, 0)
    return Batching(*place, getattr(batches, "batch_size", 1), accumulate)


def order_of(loader: Any, starts_workers: bool = True) -> Order | None:
    """For a loader with a layout. None if its sampler is not one of torch's."""
    outer, sampler = outer_sampler(loader), randomness.sampler_of(loader)
    kind = _kind_of(sampler)
    if kind is None or not hasattr(loader.dataset, "__len__"):
        return None
    # Lightning's wrapper and torchdata's sampler draw at once. Only torch's batch sampler puts that off.
    is_eager = outer is not sampler or _is_torchdatas(sampler)
    is_passed_on = loader.batch_sampler is None or _is_torchdatas(loader.batch_sampler)
    is_distributed = isinstance(outer, data.DistributedSampler)
    generator = getattr(sampler, "generator", None)
    return Order(
        kind=kind,
        rows=len(loader.dataset),
        samples=len(outer.dataset if is_distributed else sampler),
        shuffle_seed=outer.seed + outer.epoch if is_distributed and outer.shuffle else None,
        replacement=getattr(sampler, "replacement", False),
        own_generator=generator is not None,
        draws_when_iterated=is_eager and is_passed_on,
        workers=loader.num_workers > 0,
        starts_workers=starts_workers or not loader.persistent_workers,
        shares_loaders_generator=generator is loader.generator,
    )


def _kind_of(sampler: Any) -> str | None:
    if _is_torchdatas(sampler):
        return {"RandomSampler": "random", "StatefulDistributedSampler": "sequential"}.get(type(sampler).__name__)
    return _KINDS.get(type(sampler))


def _is_torchdatas(sampler: Any) -> bool:
    return type(sampler).__module__.startswith("torchdata.")


def can_draw(order: Order, loader: Any) -> bool:
    """A subset and weights are not saved, so the new loader must supply them."""
    if not hasattr(loader.dataset, "__len__") or len(loader.dataset) != order.rows:
        return False
    sampler = randomness.sampler_of(loader)
    if order.kind in ("sequential", "random"):
        return _kind_of(sampler) is not None
    return _KINDS.get(type(sampler)) == order.kind and len(sampler) == order.samples


def draw(order: Order, starts: list[dict[str, Any]], loader: Any) -> list[int]:
    """The whole order. `starts` has, for each replica, the generators' states at the start of the epoch."""
    positions: data.DistributedSampler[int] = data.DistributedSampler(
        range(order.samples),  # type: ignore[arg-type]
        num_replicas=1,
        rank=0,
        shuffle=order.shuffle_seed is not None,
        seed=order.shuffle_seed or 0,
    )
    indices = list(positions)
    if order.kind != "sequential":
        # Each replica drew a list of its own, and took its positions of that.
        for replica, start in enumerate(starts):
            drawn = _draw_again(order, start, loader)
            indices[replica :: len(starts)] = [drawn[position] for position in indices[replica :: len(starts)]]
    return indices


def _draw_again(order: Order, start: dict[str, Any], loader: Any) -> list[int]:
    """Go through the motions of a `DataLoader` that starts a pass."""
    generator = torch.Generator() if order.own_generator else None
    if order.kind == "random":
        sampler = data.RandomSampler(range(order.rows), order.replacement, order.samples, generator)
    else:
        sampler = copy.copy(randomness.sampler_of(loader))
        sampler.generator = generator

    def rewind(state: dict[str, Any]) -> None:
        if generator is None:
            torch.set_rng_state(state["torch"].clone())
        else:
            generator.set_state(state["loaders"][-1].clone())

    with torch.random.fork_rng(devices=[]):
        rewind(start["at_iter"] if order.workers or order.draws_when_iterated else start["at_first_batch"])
        if order.workers and order.starts_workers and order.draws_when_iterated:
            next(iter(sampler))  # a new iterator with workers asks twice
        if order.workers and order.starts_workers and order.shares_loaders_generator:
            torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
        return list(sampler)


def batches_after(indices: list[int], trained: int, layout: Batching, loader: Any) -> list[Any]:
    """This rank's batches of the samples after the first `trained`. Padding repeats the epoch's first samples."""
    rest = indices[trained:]
    if getattr(outer_sampler(loader), "drop_last", False):
        del rest[len(rest) - len(rest) % layout.replicas :]
    rest += itertools.islice(itertools.cycle(indices), -len(rest) % layout.replicas)
    own = rest[layout.rank :: layout.replicas]
    if loader.batch_sampler is None:
        return own
    return list(data.BatchSampler(own, layout.batch_size, loader.batch_sampler.drop_last))
