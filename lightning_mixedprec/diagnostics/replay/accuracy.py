"""Whether 16 bits changed the answer on one batch, where, and what cures it."""

import math
from dataclasses import dataclass, replace

import torch

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.core.names import lineage, modules_by_path
from lightning_mixedprec.diagnostics.history import Point
from lightning_mixedprec.diagnostics.replay.batch import obstacle_to_replay
from lightning_mixedprec.diagnostics.replay.causes import NOT_PRECISION, Cause, FirstBatch, harmful_outlier, other_cause
from lightning_mixedprec.diagnostics.replay.cure import TRIED, Cure, find_cure
from lightning_mixedprec.diagnostics.replay.experiments import Experiments, Result
from lightning_mixedprec.diagnostics.replay.trial import FP32, Settings
from lightning_mixedprec.diagnostics.training import compute_dtype

_SCALE_STEP, _LARGEST_SCALE = 16.0, 2.0**64
_FEW_LAYERS, _FEW_SHARE, _GRAVE_LOSS_GAP = 4, 0.1, 0.25


@dataclass(frozen=True)
class Accuracy:
    step: int
    result: Result
    note: str | None = None  # why there is no verdict
    cause: Cause | None = None
    cure: Cure | None = None
    underflows: bool = False
    diffuse: bool = False  # it differs, but through no few modules


def obstacle_to_comparison(trainer: Trainer) -> str | None:
    if trainer.precision_plugin.precision.startswith("transformer-engine"):
        return "FP8 layers have no fp32 form"
    if getattr(trainer.strategy.model, "static_graph", False):
        return "DDP's static graph would count a replay's gradients"
    return obstacle_to_replay(trainer)


def check_accuracy(
    experiments: Experiments, scale: float, first: FirstBatch, points: list[Point], was_diffuse: bool = False
) -> Accuracy:
    """`was_diffuse` saves the search that an earlier step has made in vain."""
    result, scale = _at_a_scale_that_fits(experiments, scale, Settings(), True)
    step, fp32 = experiments.recorded.step, experiments.fp32
    if failure := result.failure or fp32.failure:
        return Accuracy(step, result, note=f"Step {step} could not be run again in fp32: {failure}")
    if fp32.norm == result.norm == 0:
        return Accuracy(step, result, note=f"Step {step}'s first batch has no gradient to hold against fp32.")
    if not (result.differs or result.suspects):
        return Accuracy(step, result, cause=harmful_outlier(experiments, first))
    if result.differs and (cause := other_cause(experiments, first, points)):
        return Accuracy(step, result, cause=cause)
    if not fp32.finite:
        return Accuracy(step, result, note=f"Step {step} is not finite in fp32 either. {NOT_PRECISION}")
    if experiments.result(FP32).differs:
        return Accuracy(step, result, note=f"Step {step} is not repeatable, so it cannot be held against fp32.")

    def cures(settings: Settings) -> bool:
        """With room to spare, so that the next batch does not fall on the other side."""
        tried, _ = _at_a_scale_that_fits(experiments, settings.scale, settings, bool(result.suspects))
        nearer = not result.differs or not tried.gradient_error > result.gradient_error / 2
        return nearer and not (tried.differs or tried.suspects)

    if not result.suspects and result.finite and (larger := _larger_scale(experiments, scale)):
        advice = f'Use MixedPrecisionPlugin("16-mixed", init_scale=2.0**{math.log2(larger):.0f})'
        or_bf16 = ', or precision="bf16-mixed"' if cures(Settings(bf16=True)) else ""
        return Accuracy(step, result, cure=Cure(f"{advice}{or_bf16}. {TRIED}"), underflows=True)
    may_be_diffuse = result.finite and not result.suspects and result.loss_gap < _GRAVE_LOSS_GAP
    if may_be_diffuse and was_diffuse:
        return Accuracy(step, result, diffuse=True)
    line = result.own_errors[result.suspects[0]].line if result.suspects else None
    cure = find_cure(experiments, cures, result.suspects, line, scale)
    if may_be_diffuse and not _is_few(cure.modules, experiments.trainer):
        return Accuracy(step, result, diffuse=True)
    return Accuracy(step, result, cure=cure)


def _is_few(kept: tuple[str, ...], trainer: Trainer) -> bool:
    """A deep BatchNorm network magnifies the rounding of every layer, and trains well all the same."""
    modules = modules_by_path(trainer.lightning_module)
    layers = [path for path, module in modules.items() if next(module.children(), None) is None]
    count = sum(not set(kept).isdisjoint(lineage(path)) for path in layers)
    return count <= max(_FEW_LAYERS, _FEW_SHARE * len(layers))


def _at_a_scale_that_fits(
    experiments: Experiments, scale: float, settings: Settings, own_errors: bool
) -> tuple[Result, float]:
    """The run's own scale backs off too, so an overflow that this avoids is no fault."""
    while True:
        result = experiments.result(replace(settings, scale=scale), own_errors)
        if result.finite or not math.isfinite(result.loss) or scale <= 1:
            return result, scale
        scale = max(scale / _SCALE_STEP, 1.0)


def _larger_scale(experiments: Experiments, scale: float) -> float | None:
    """The largest power of two that is tried, fits and cures."""
    if compute_dtype(experiments.trainer) != torch.float16:
        return None
    best, scale = None, 2.0 ** round(math.log2(scale))
    while (scale := scale * _SCALE_STEP) <= _LARGEST_SCALE:
        result = experiments.result(Settings(scale=scale))
        if not result.finite:
            break
        best = None if result.differs else scale
    return best
