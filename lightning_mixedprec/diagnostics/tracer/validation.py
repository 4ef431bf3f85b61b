"""Noticing a validation loop whose results are not finite, and tracing the first such batch."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.compat.operations import readable
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.diagnostics.replay.batch import RecordedBatch, can_replay_validation, replay_validation
from lightning_mixedprec.diagnostics.tracer.culprit import Culprit, culprit_for
from lightning_mixedprec.diagnostics.tracer.tape import Tape
from lightning_mixedprec.diagnostics.training import from_each_rank
from lightning_mixedprec.diagnostics.watch.operations import loss_in


class ValidationWatch:
    """Lives for one validation loop. Ranks may have unequal batches, so they meet only at its end."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._patches = trainer, ExitStack()
        self._logged: set[str] = set()
        self._values: dict[str, Any] = {}
        self._bad: list[str] = []
        self.recorded: RecordedBatch | None = None  # the first bad batch, or else the latest
        self.batch_idx = 0
        self._patches.enter_context(MethodPatch(trainer.lightning_module, "log", _noting, self._logged, self._values))
        self._patches.enter_context(MethodPatch(trainer.strategy, "validation_step", self._step))

    def close(self) -> None:
        self._patches.close()

    def _step(self, step: Callable[..., Any], batch: Any, *others: Any) -> Any:
        if self._bad:
            return step(batch, *others)
        self._values.clear()
        kept = None if isinstance(batch, Iterator) else batch
        self.recorded = RecordedBatch.now(self._trainer.lightning_module, kept, others, self.batch_idx, False)
        output = step(batch, *others)
        self._bad = _holding_nan({"the step's result": loss_in(output), **self._values})
        return output

    def finish(self) -> tuple[list[str], Culprit | None]:
        """The names of what was not finite on any rank, and the cause if a replay shows it. A collective."""
        trainer = self._trainer
        self.close()
        metrics = trainer.callback_metrics.items()
        at_end = _holding_nan(
            {key: value for key, value in metrics if key.partition("/dataloader_idx")[0] in self._logged}
        )
        ranks = from_each_rank(trainer, (self._bad, at_end, self.recorded is not None))
        names = list(dict.fromkeys(name for in_step, at_end, _ in ranks for name in (*in_step, *at_end)))
        traceable = any(in_step for in_step, *_ in ranks) and all(has_batch for *_, has_batch in ranks)
        if not traceable or not can_replay_validation(trainer):
            return names, None
        assert self.recorded is not None
        replay_validation(trainer, self.recorded, tape := Tape(trainer.lightning_module))
        origin, mine = tape.origin() if self._bad else None, None
        if origin is not None:
            mine = culprit_for(origin, tape.modules, trainer.global_rank, trainer.global_step, self.recorded.batch_idx)
        return names, next(filter(None, from_each_rank(trainer, mine)), None)


def _noting(
    log: Callable[..., None],
    names: set[str],
    values: dict[str, Any],
    /,
    name: str,
    value: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Not a method, so that a copy of the module that is made during validation does not take the Trainer along."""
    names.add(name)
    values[name] = value
    log(name, value, *args, **kwargs)


def _holding_nan(values: dict[str, Any]) -> list[str]:
    """The names of the single numbers that are NaN or infinite. It waits for each device once."""
    names = [name for name, value in values.items() if isinstance(value, float) and not math.isfinite(value)]
    tensors = {name: t for name, t in zip(values, map(readable, values.values()), strict=True) if _is_number(t)}
    for device in {tensor.device for tensor in tensors.values() if tensor is not None}:
        here = {name: t.isfinite().all() for name, t in tensors.items() if t is not None and t.device == device}
        finite = torch.stack(list(here.values())).tolist()
        names += [name for name, is_finite in zip(here, finite, strict=True) if not is_finite]
    return names


def _is_number(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.numel() == 1 and tensor.is_floating_point()
