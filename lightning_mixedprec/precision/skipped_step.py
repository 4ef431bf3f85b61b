"""What a skipped step must leave as it was, beyond the optimizer: learning-rate schedules and buffers."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mixedprec.compat import foreach
from lightning_mixedprec.compat.lightning import rank_zero_warn
from lightning_mixedprec.compat.modules import non_persistent
from lightning_mixedprec.compat.patch import MethodPatch, do_nothing
from lightning_mixedprec.compat.trainer import count_as_stepped
from lightning_mixedprec.precision.record import StepCounts, StepRecord

if TYPE_CHECKING:
    from lightning_mixedprec.compat.lightning import LightningModule

# Larger buffers are masks and tables rather than statistics, and not worth a copy at every step.
_LARGEST_STATISTIC = 2**20


class ScheduleHold:
    """Keeps the step-interval schedulers of an optimizer still after it skipped a step.

    Lightning has no hook between the step and the scheduler, so the method that would advance it is patched.
    """

    def __init__(self) -> None:
        self._patches: list[MethodPatch] = []

    def hold(self, module: "LightningModule", optimizer: Optimizer) -> None:
        count_as_stepped(optimizer)
        configs = module.trainer.lr_scheduler_configs
        held = [c.scheduler for c in configs if c.interval == "step" and c.scheduler.optimizer is optimizer]
        if not module.automatic_optimization:
            for scheduler in held:
                self._patches.append(MethodPatch(scheduler, "step", do_nothing))
        elif held:
            self._patches.append(MethodPatch(module, "lr_scheduler_step", _unless_held, held))

    def release(self) -> None:
        while self._patches:
            self._patches.pop().undo()


def _unless_held(step: Callable[..., None], held: list[Any], scheduler: Any, *args: Any, **kwargs: Any) -> None:
    if not any(scheduler is other for other in held):
        step(scheduler, *args, **kwargs)


class BufferBackup:
    """A NaN batch reaches running statistics in the forward pass, long before its step is skipped."""

    def __init__(self, root: nn.Module) -> None:
        self._slots = [
            (module, name)
            for module in root.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and buffer.numel() <= _LARGEST_STATISTIC
            if name not in non_persistent(module)
        ]
        self._saved: list[Tensor] = []

    def _buffers(self) -> list[Tensor]:
        found = (getattr(module, name, None) for module, name in self._slots)
        return [buffer.detach() for buffer in found if buffer is not None]

    def save(self) -> None:
        buffers = self._buffers()
        if [buffer.shape for buffer in buffers] == [saved.shape for saved in self._saved]:
            foreach.copy(self._saved, buffers)
        else:
            self._saved = [buffer.clone() for buffer in buffers]

    def restore_non_finite(self) -> None:
        for buffer, saved in zip(self._buffers(), self._saved, strict=False):
            if buffer.shape == saved.shape:
                buffer.data.copy_(torch.where(buffer.isfinite(), buffer, saved))


# Telling the user of skipped steps, with no callback to ask for it.


# An fp16 scale finds its level by overflowing, which takes fewer steps than this from the default.
_SETTLING_STEPS = 10
_CAUSES = (
    "Common causes are NaN in the data, a learning rate that is too high, and values beyond fp16's range. "
    "The NonFiniteTracer callback names the first module at fault, and GradientMonitor stops such a run."
)


class SkipWarnings:
    """Lives for one `fit`. It warns at the first skip that is not routine, and again at ten times as many."""

    def __init__(self) -> None:
        self._counts = StepCounts()
        self._next_warning = 1
        self._empty_steps = 0

    def add(self, record: StepRecord, next_scale: float, global_step: int) -> None:
        counts = self._counts
        counts.add(record.skipped)
        settling = next_scale < record.scale and counts.consecutive_skips < _SETTLING_STEPS
        if not record.skipped or settling or counts.skipped_steps < self._next_warning:
            return
        self._next_warning = 10 * counts.skipped_steps
        if math.isfinite(record.norm):
            cause = (
                f"its gradients, with a norm of {record.norm:.3g}, are too large to apply or were spoiled by a hook. "
                "Trainer(gradient_clip_val=...) clips large gradients."
            )
        else:
            cause = f"a gradient is not finite. {_CAUSES}"
        rank_zero_warn(
            f"Step {global_step} changed no weight ({counts.skipped_steps} of {counts.steps} steps skipped so far): "
            f"{cause}"
        )

    def add_empty(self, global_step: int) -> None:
        self._empty_steps += 1
        if self._empty_steps == 1:
            rank_zero_warn(
                f"Step {global_step} was skipped, because TokenWeightedLoss counted no token on any rank. "
                "If that recurs, check that truncation and masking leave some labels."
            )

    def end_run(self) -> None:
        steps, skipped = self._counts.steps + self._empty_steps, self._counts.skipped_steps + self._empty_steps
        cause = _CAUSES if self._counts.skipped_steps else "No batch had a token to count."
        self._counts, self._empty_steps = StepCounts(), 0
        if steps and skipped == steps:
            rank_zero_warn(
                f"THIS RUN LEARNED NOTHING: all {steps} of its optimizer steps were skipped, so the weights are as "
                f"they were at its start. {cause}"
            )
        elif skipped >= _SETTLING_STEPS and 2 * skipped > steps:
            rank_zero_warn(f"This run skipped {skipped} of its {steps} optimizer steps. {cause}")
