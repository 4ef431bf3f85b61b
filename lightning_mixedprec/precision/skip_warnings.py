"""Telling the user of skipped steps, with no callback to ask for it."""

import math

from lightning_mixedprec.compat.lightning import rank_zero_warn
from lightning_mixedprec.precision.record import StepCounts, StepRecord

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
