"""Trials of one batch, each held against fp32. All ranks run them together and get the same figures."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import torch

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.diagnostics.replay.batch import RecordedBatch, replay
from lightning_mixedprec.diagnostics.replay.own_error import LARGE_ERROR, OwnError
from lightning_mixedprec.diagnostics.replay.trial import FP32, Settings, Trial
from lightning_mixedprec.diagnostics.replay.weights import WideWeights
from lightning_mixedprec.diagnostics.training import from_each_rank, has_no_weight

LARGE_LOSS_GAP = 0.1
# Relative to the fp32 gradient's norm.
_NOTABLE_GRADIENT_ERROR, _LARGE_GRADIENT_ERROR = 0.1, 0.5
_LOW_COSINE = 0.95


@dataclass(frozen=True)
class Result:
    """The gradient is that of every rank's batch, laid end to end."""

    failure: str | None = None
    loss: float = math.nan
    fp32_loss: float = math.nan
    norm: float = math.nan
    cosine: float = math.nan
    gradient_error: float = math.nan
    norms: dict[str, float] = field(default_factory=dict)  # by module
    own_errors: dict[str, OwnError] = field(default_factory=dict)  # in the order of the forward pass

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm)

    @property
    def loss_gap(self) -> float:
        return _ratio(abs(self.loss - self.fp32_loss), abs(self.fp32_loss))

    @property
    def suspects(self) -> list[str]:
        return [path for path, error in self.own_errors.items() if error.size > LARGE_ERROR]

    @property
    def differs(self) -> bool:
        """From fp32, enough to matter. A loss near zero has a large gap with no harm, so the gradient must show it."""
        if not self.finite or self.gradient_error > _LARGE_GRADIENT_ERROR or self.cosine < _LOW_COSINE:
            return True
        return self.gradient_error > _NOTABLE_GRADIENT_ERROR and (self.loss_gap > LARGE_LOSS_GAP or bool(self.suspects))


class Experiments:
    def __init__(self, trainer: Trainer, recorded: RecordedBatch, weights: WideWeights | None = None) -> None:
        self.trainer, self.recorded, self.weights = trainer, recorded, weights or WideWeights(trainer)
        self._results: dict[tuple[Settings, bool], Result] = {}

    def of_batch(self, recorded: RecordedBatch) -> "Experiments":
        return Experiments(self.trainer, recorded, self.weights)

    @property
    def count(self) -> int:
        return len(self._results)

    @cached_property
    def _reference(self) -> tuple[Trial, str | None]:
        return self._run(FP32, False)

    @cached_property
    def fp32(self) -> Result:
        return self._compare(*self._reference)

    def result(self, settings: Settings, own_errors: bool = False) -> Result:
        if (settings, own_errors) not in self._results:
            self._results[settings, own_errors] = self._compare(*self._run(settings, own_errors))
        return self._results[settings, own_errors]

    def _run(self, settings: Settings, own_errors: bool) -> tuple[Trial, str | None]:
        trial = Trial(self.trainer.lightning_module, settings, self.weights, own_errors)
        try:
            replay(self.trainer, self.recorded, trial, settings.scale, trial.applied())
        except Exception as error:  # such as a kernel with no fp32 form; a diagnosis is not worth the run
            return trial, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if has_no_weight(self.trainer, self.recorded.batch):  # it ran for the other ranks' collectives
            trial.loss, trial.gradients, trial.own_errors = 0.0, {}, None
        return trial, None

    def _compare(self, trial: Trial, failure: str | None) -> Result:
        reference = self._reference[0]
        squares: defaultdict[str, float] = defaultdict(float)
        sums = torch.zeros(3, dtype=torch.float64, device="cpu")
        for name in dict.fromkeys([*trial.gradients, *reference.gradients]):
            own, exact = (each.gradients.get(name, sums.new_zeros(1)) for each in (trial, reference))
            squares[name.rpartition(".")[0]] += own.square().sum().item()
            sums += torch.stack([(own * exact).sum(), exact.square().sum(), (own - exact).square().sum()])
        errors = trial.own_errors.found if trial.own_errors else {}
        ranks = from_each_rank(self.trainer, (failure, [trial.loss, reference.loss, *sums.tolist()], squares, errors))
        if failures := [failure for failure, *_ in ranks if failure]:
            return Result(failures[0])

        columns = zip(*(numbers for _, numbers, *_ in ranks), strict=True)
        loss, fp32_loss, product, fp32_square, error_square = (sum(column) / len(ranks) for column in columns)
        by_module: defaultdict[str, float] = defaultdict(float)
        worst: dict[str, OwnError] = {}
        for *_, squares, errors in ranks:
            for path, square in squares.items():
                by_module[path] += square / len(ranks)
            for path, error in errors.items():
                worst[path] = max(worst.get(path, error), error, key=lambda each: each.size)
        norm, fp32_norm = math.sqrt(sum(by_module.values())), math.sqrt(fp32_square)
        cosine = product / (norm * fp32_norm) if norm and fp32_norm else float(norm == fp32_norm)
        norms = {path: math.sqrt(square) for path, square in by_module.items()}
        return Result(None, loss, fp32_loss, norm, cosine, _ratio(math.sqrt(error_square), fp32_norm), norms, worst)


def _ratio(error: float, size: float) -> float:
    if size:
        return error / size
    return math.inf if error else 0.0
