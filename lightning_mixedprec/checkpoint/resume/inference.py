"""The layout and the order of a checkpoint that does not record them, worked out from its counts of batches."""

import dataclasses
import math
import os
from typing import Any

from lightning_mixedprec.checkpoint.resume import order as orders
from lightning_mixedprec.checkpoint.resume.order import Batching, Order
from lightning_mixedprec.compat import fit_loop
from lightning_mixedprec.compat.lightning import Trainer, rank_zero_warn


def infer(
    trainer: Trainer, replay: dict[str, Any], world_size: int, now: Batching, done: int, in_window: bool
) -> tuple[Batching, Order] | None:
    """`replay` is rank 0's. The dataset and the seed are taken to be the same as in this run."""
    (loader,) = fit_loop.train_loaders(trainer)
    replicas, order = now.replicas, orders.order_of(loader, starts_workers=replay["number"] == 0)
    if order is None or len(replay["lengths"]) != 1:
        return None
    seed = orders.outer_sampler(loader).seed if order.shuffle_seed is not None else os.getenv("PL_GLOBAL_SEED", 0)
    if order.shuffle_seed is not None:
        order = dataclasses.replace(order, shuffle_seed=int(seed) + replay["number"])
    if world_size != trainer.world_size:
        replicas = max(1, world_size * now.replicas // trainer.world_size)
        if replicas == 1 < now.replicas:
            original = [fit_loop.loader_as_given(trainer)]
            order = orders.order_of(original[0], replay["number"] == 0) if orders.layout_of(original, 1) else None
        elif now.replicas == 1 < replicas:
            order = _as_lightning_distributes(order, int(seed) + replay["number"], loader)
    if order is None:
        return None
    accumulate = _accumulation(now.accumulate, done, fit_loop.steps_in_epoch(trainer), in_window)
    if not trainer.lightning_module.automatic_optimization:
        accumulate = 1
    drops_last = getattr(loader.batch_sampler, "drop_last", False)
    sizes = _batch_sizes(math.ceil(order.samples / replicas), replay["lengths"][0], drops_last)
    if not sizes:
        return None
    likely = [size for size in (now.batch_size, now.samples_per_step // (replicas * accumulate)) if size in sizes]
    if not likely and len(sizes) > 1:
        rank_zero_warn(
            f"The checkpoint does not record its batch size, which was between {sizes[0]} and {sizes[-1]}."
            f" Taking it for {sizes[0]}, so that no sample is lost. Some may be repeated."
        )
    rank = now.rank if replicas == now.replicas else 0
    return Batching(replicas, rank, (likely or sizes)[0], accumulate), order


def _as_lightning_distributes(order: Order, seed: int, loader: Any) -> Order:
    """It shuffles every training loader, and drops a sampler that only counts or shuffles."""
    if order.kind in ("sequential", "random"):
        return Order("sequential", order.rows, order.rows, seed)
    return dataclasses.replace(order, shuffle_seed=seed, draws_when_iterated=loader.batch_sampler is None)


def _accumulation(now: int, batches: int, steps: int, in_window: bool) -> int:
    """The present value if it fits the counts, and otherwise the least that does."""
    if batches // now == steps and bool(batches % now) == in_window:
        return now
    return batches // (steps + 1) + 1 if in_window else max(1, batches // max(1, steps))


def _batch_sizes(samples: int, batches: int, drops_last: bool) -> range:
    """Those that cut `samples` into that many `batches`."""
    if drops_last:
        return range(samples // (batches + 1) + 1, samples // batches + 1)
    return range(math.ceil(samples / batches), (samples - 1) // (batches - 1) + 1 if batches > 1 else samples + 1)
