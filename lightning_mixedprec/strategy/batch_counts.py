"""Ranks with different numbers of training batches: streams run to the end of the longest, and all else is an error.

Note [Uneven streams]
    A rank that has run out goes through its last batch again, for the sake of the collectives, and that adds nothing
    to gradients, logged means, metrics or buffers. Each rank reads one accumulation window ahead, and the step's
    all-reduce says whether any has that many batches left. Only when none has do the ranks poll for the exact end.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_mixedprec.compat import fit_loop
from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.compat.patch import MethodPatch, Patch
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp.runtime import Runtime

_NEUTRAL = {"sum": 0.0, "max": -math.inf, "min": math.inf}


class BatchCounts:
    """Lives for one `fit`. Where the counts are known and equal, it polls once an epoch."""

    def __init__(self, trainer: Trainer, runtime: Runtime, hosts: RankGroup) -> None:
        self._trainer, self._agreement, self._has_more, self._hosts = (
            trainer,
            runtime.agreement,
            runtime.has_more,
            hosts,
        )
        self._epoch: object = None
        self._may_differ = False
        # Of a stream's epoch, in batches from its start.
        self._own = self._longest = self._asked = 0  # this rank's so far; some rank's at least; in the all-reduce
        self._knows_end = False
        self._last: Any = None

    def take_over(self) -> ExitStack:
        self._has_more.on_agreement = self._note_more
        patches = ExitStack()
        patches.callback(self._has_more.reset)
        patches.enter_context(fit_loop.hook_batches(self._trainer, self._around_batch))
        return patches

    def _note_more(self) -> None:
        self._longest = max(self._longest, self._asked)

    def before_batch(self, batch_idx: int) -> None:
        trainer = self._trainer
        if fit_loop.reads_stream(trainer):
            return
        if self._is_new_epoch():
            self._may_differ = self._agreement.counts_may_differ(trainer.num_training_batches)
        if self._may_differ:
            self._agreement.check_last_batch(trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches)

    def _is_new_epoch(self) -> bool:
        before, self._epoch = self._epoch, (self._trainer.current_epoch, id(self._trainer.train_dataloader))
        return before != self._epoch

    def _around_batch(self, run: Callable[[Any], None], fetcher: Any) -> None:
        trainer = self._trainer
        if not fit_loop.reads_stream(trainer):
            return run(fetcher)
        index, is_first = fit_loop.batches_in_epoch(trainer).ready, self._is_new_epoch()
        if is_first:
            self._own, self._longest, self._knows_end, self._last = 0, 0, False, None
        self._asked = int(min(index + trainer.accumulate_grad_batches + 2, trainer.num_training_batches))
        waiting = fit_loop.read_ahead(fetcher, self._asked - index)
        if waiting:
            self._own = index + len(waiting)
        self._has_more.raised = self._own >= self._asked
        if not self._knows_end and self._longest < min(index + 2, self._asked):
            self._poll(index, is_first, waiting)
        if index >= self._longest:
            raise StopIteration
        is_last = index + 1 == (self._longest if self._knows_end else trainer.num_training_batches)
        if len(waiting) == 1:
            self._last = copy.deepcopy(waiting[0])  # the step may edit the batch
        if waiting:
            with fit_loop.serving(fetcher, waiting.pop(0), is_last):
                return run(fetcher)
        with fit_loop.serving(fetcher, copy.deepcopy(self._last), is_last), _adding_nothing(trainer):
            return run(fetcher)

    def _poll(self, index: int, is_first: bool, waiting: list[Any]) -> None:
        counts = self._agreement.collective_check.poll("counting the batches of a stream", self._own)
        self._longest = max(counts)
        self._knows_end = self._longest < self._asked
        if is_first and min(counts) <= index < self._longest:  # a rank has no batch of its own to repeat
            self._last = self._hosts.broadcast(waiting[0] if waiting else None, counts.index(self._longest))


@contextmanager
def _adding_nothing(trainer: Trainer) -> Iterator[None]:
    module = trainer.lightning_module
    metrics = {metric: copy.deepcopy(metric.metric_state) for metric in module.modules() if isinstance(metric, Metric)}
    buffers = [
        (owner, name, value.clone()) for owner in module.modules() for name, value in owner.named_buffers(recurse=False)
    ]
    with (
        Patch(trainer.precision_plugin, "adds_nothing", True),
        MethodPatch(module, "log", _weightless),
        MethodPatch(trainer.strategy, "training_step", _then_putting_back, metrics),
    ):
        yield
    _put_back(buffers)


def _then_putting_back(step: Callable[..., Any], metrics: dict[Metric, Any], /, *args: Any, **kwargs: Any) -> Any:
    output = step(*args, **kwargs)
    for metric, state in metrics.items():
        for name, value in state.items():
            setattr(metric, name, value)
    return output


@torch.no_grad()
def _put_back(buffers: list[tuple[nn.Module, str, Tensor]]) -> None:
    for owner, name, value in buffers:
        if (now := getattr(owner, name)) is not None and now.shape == value.shape:
            now.copy_(value)


def _weightless(log: Callable[..., None], /, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    reduction = getattr(given := kwargs.get("reduce_fx", "mean"), "__name__", given)
    if not (isinstance(value, Metric) or kwargs.get("on_step")) and reduction in _NEUTRAL:
        value = _NEUTRAL[reduction]
    log(name, value, *args, **{**kwargs, "batch_size": 0})
