"""What a skipped step must leave as it was, beyond the optimizer: learning-rate schedules and buffers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mixedprec.compat import foreach
from lightning_mixedprec.compat.modules import non_persistent
from lightning_mixedprec.compat.patch import MethodPatch, do_nothing
from lightning_mixedprec.compat.trainer import count_as_stepped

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
