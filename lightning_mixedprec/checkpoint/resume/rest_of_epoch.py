"""Going on with an epoch on another number of ranks, or with another batch size or accumulation.

The position is a count of samples in the epoch's order (see `order`). An open accumulation window is trained again.
"""

import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

from lightning_mixedprec.checkpoint.resume import inference
from lightning_mixedprec.checkpoint.resume import order as orders
from lightning_mixedprec.checkpoint.resume.order import Batching, Order
from lightning_mixedprec.compat import fit_loop
from lightning_mixedprec.compat.lightning import Trainer, rank_zero_info, rank_zero_warn


@dataclass(frozen=True)
class RestOfEpoch:
    """From batch `first_batch` on, the epoch has the samples of `order` that follow the first `trained`."""

    order: Order
    starts: list[dict[str, Any]]
    layout: Batching
    trained: int
    first_batch: int
    repeats_window: bool


def describe(trainer: Trainer, epoch: dict[str, Any], rest: RestOfEpoch | None) -> dict[str, Any]:
    """For this rank's entry in a checkpoint from the middle of an epoch."""
    loaders = fit_loop.train_loaders(trainer)
    layout = orders.layout_of(loaders, trainer.accumulate_grad_batches)
    if layout is None:
        return {}
    is_shared = _is_shared(trainer, layout)
    if rest is not None:
        starts = rest.starts if trainer.global_rank == 0 or not is_shared else []
        regrouped = {"starts": starts, "trained": rest.trained, "first_batch": rest.first_batch}
        return {"order": asdict(rest.order), "shared": is_shared, "dealt": regrouped}
    order = orders.order_of(loaders[0], epoch.get("started_workers", epoch["number"] == 0))
    # After a resume that could not find its place, the count of batches says nothing of the samples.
    if order is None or not epoch.get("in_order", True) or (order.kind != "sequential" and not epoch["at_iter"]):
        return {}
    return {"order": asdict(order), "shared": is_shared}


def plan(trainer: Trainer, ranks: list[dict[str, Any]], done: int, in_window: bool) -> RestOfEpoch | None:
    """None if nothing needs to be regrouped, or nothing can be."""
    loaders = fit_loop.train_loaders(trainer)
    now = orders.layout_of(loaders, trainer.accumulate_grad_batches)
    same_ranks = len(ranks) == trainer.world_size
    own = ranks[trainer.global_rank if same_ranks else 0]
    if now is None:
        return None
    before = Batching(**own["layout"]) if own.get("layout") else None
    order = Order(**own["order"]) if own.get("order") else None
    if "layout" not in own and own["replay"] and done:
        before, order = inference.infer(trainer, own["replay"], len(ranks), now, done, in_window) or (None, None)
    if before is None:
        return None
    is_shared = own.get("shared", before.replicas > 1 or len(ranks) == 1)
    _warn_of_schedule(
        before.samples_per_step * (1 if is_shared else len(ranks)),
        now.samples_per_step * (1 if _is_shared(trainer, now) else trainer.world_size),
    )
    if order is None or not done or not orders.can_draw(order, loaders[0]):
        return None
    if is_shared != _is_shared(trainer, now) or not (is_shared or same_ranks):
        return None
    regrouped = (ranks[0] if is_shared else own).get("dealt")
    is_unchanged = same_ranks and before == now
    if is_unchanged and regrouped is None and _shuffles_alike(order, loaders[0], own["epoch"]):
        return None

    repeated = 0 if is_unchanged else done % before.accumulate
    earlier = regrouped or {
        "trained": 0,
        "first_batch": 0,
        "starts": _starts(ranks if is_shared else [own], order, before),
    }
    trained = earlier["trained"] + (done - repeated - earlier["first_batch"]) * before.samples_per_batch
    first_batch = done if is_unchanged else trained // now.samples_per_step * now.accumulate
    return RestOfEpoch(order, earlier["starts"], now, trained, first_batch, repeats_window=repeated > 0)


def carry_out(trainer: Trainer, rest: RestOfEpoch, fetcher: Any) -> ExitStack:
    """At the start of the epoch. Returns what gives the next one its usual length."""
    (loader,) = fit_loop.train_loaders(trainer)
    indices = orders.draw(rest.order, rest.starts, loader)
    batches = orders.batches_after(indices, rest.trained, rest.layout, loader)
    again = ", those of the open accumulation window included" if rest.repeats_window else ""
    rank_zero_info(f"This epoch goes on with the {max(0, len(indices) - rest.trained)} samples that are left{again}.")
    end = int(min(rest.first_batch + len(batches), trainer.num_training_batches))
    first_batch = min(rest.first_batch, end)
    fit_loop.restart_with(fetcher, loader, batches)
    fit_loop.set_batches_done(trainer, first_batch)
    return fit_loop.end_epoch_at(trainer, fetcher, end)


def keep_share_of_epoch(trainer: Trainer, saved: dict[str, Any], done: int) -> None:
    """Where the samples cannot be followed, the epoch at least ends on time."""
    before, now = saved.get("batches", math.inf), trainer.num_training_batches
    # A data module that has dropped what was trained has also shortened its loader.
    if before != now and not math.isinf(before + now) and not saved["datamodule"]:
        window = trainer.accumulate_grad_batches
        fit_loop.set_batches_done(trainer, int(done * now // before) // window * window)


def _is_shared(trainer: Trainer, layout: Batching) -> bool:
    """Whether the ranks go through one order together."""
    return layout.replicas > 1 or (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1) == 1


def _shuffles_alike(order: Order, loader: Any, epoch: int) -> bool:
    return order.shuffle_seed is None or order.shuffle_seed == getattr(orders.outer_sampler(loader), "seed", 0) + epoch


def _starts(ranks: list[dict[str, Any]], order: Order, layout: Batching) -> list[dict[str, Any]]:
    """The generators' states at the start of the epoch, for each replica."""
    if order.kind == "sequential":
        return []
    ranks_per_replica = len(ranks) // layout.replicas
    by_replica = {
        state["layout"]["rank"] if "layout" in state else number // ranks_per_replica: state.get("start")
        or state["replay"]
        for number, state in enumerate(ranks)
    }
    return [by_replica[replica] for replica in sorted(by_replica)]


def _warn_of_schedule(before: int, now: int) -> None:
    if before != now:
        rank_zero_warn(
            f"A step had {before} samples in the saved run and has {now} now, so an epoch takes another number of"
            " steps. The learning-rate schedule and max_steps count steps, and will end too early or too late."
            " To keep them, set the batch size or accumulate_grad_batches so that a step has as many samples as before."
        )
