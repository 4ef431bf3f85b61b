"""From where a non-finite value began to why, with a fix that was tried."""

import math
from dataclasses import replace

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.diagnostics.history import Point
from lightning_mixedprec.diagnostics.replay.batch import RecordedBatch
from lightning_mixedprec.diagnostics.replay.causes import NOT_PRECISION, FirstBatch, other_cause
from lightning_mixedprec.diagnostics.replay.cure import find_cure
from lightning_mixedprec.diagnostics.replay.experiments import LARGE_LOSS_GAP, Experiments
from lightning_mixedprec.diagnostics.replay.trial import Settings
from lightning_mixedprec.diagnostics.replay.weights import too_large_for_fp16
from lightning_mixedprec.diagnostics.tracer.culprit import Culprit
from lightning_mixedprec.diagnostics.training import compute_dtype


def with_cast_of_weight(trainer: Trainer, culprit: Culprit) -> Culprit:
    """On shards the cast to fp16 happens in the gather, so a large weight seems to arrive as inf. A collective."""
    if culprit.cause != "weight" or culprit.tensor not in too_large_for_fp16(trainer):
        return culprit
    return replace(culprit, cause="layer", operation=f"the cast of {culprit.tensor}", largest_output=math.inf)


def diagnosed(
    trainer: Trainer, culprit: Culprit, recorded: RecordedBatch, first: FirstBatch, points: list[Point]
) -> Culprit:
    """A collective. Where the trials cannot tell, the culprit stays as it is."""
    if culprit.cause != "layer":
        return culprit
    experiments = Experiments(trainer, recorded)
    if cause := other_cause(experiments, first, points):
        tensor = cause.tensor or culprit.tensor
        return replace(culprit, cause=cause.kind, tensor=tensor, explanation=cause.found, advice=cause.fix)
    narrow = compute_dtype(trainer).itemsize == 2 or culprit.dtype.itemsize == 2
    if narrow and experiments.fp32.failure:
        return culprit
    if not narrow or not experiments.fp32.finite:
        also = "It happens in fp32 too. " if narrow else ""
        return replace(culprit, advice=f"{also}{NOT_PRECISION} {culprit.fix_in_any_precision}")
    again = experiments.result(Settings())
    if again.finite or again.failure:
        return culprit

    def cures(settings: Settings) -> bool:
        # A later division can turn an overflow into a finite value, which is no cure.
        result = experiments.result(settings)
        return result.finite and not (result.differs and result.loss_gap > LARGE_LOSS_GAP)

    cure = find_cure(experiments, cures, [culprit.module], culprit.line, 1.0)
    return replace(culprit, advice=cure.advice, keep_fp32=cure.modules)
