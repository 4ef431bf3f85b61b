"""The comparison, as a table, as JSON and as a page with the loss curves."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_mixedprec.diagnostics.report.page import element, html_table, page
from lightning_mixedprec.diagnostics.report.plots import line_plot
from lightning_mixedprec.diagnostics.report.text import counted, table
from lightning_mixedprec.planning.plan import format_bytes

_HEADER = (
    "Mode",
    "Step time",
    "Speed-up",
    "Peak memory",
    "Saved activations",
    "Last loss",
    "Loss gap",
    "Skips",
    "Note",
)
# fp16 needs up to 16 skips to find its scale, but a mode that mostly skips has neither learnt nor been timed.
_MOST_SKIPS, _LARGE_GAP = 0.5, 0.05
_REMARKS = {
    "emulated": "emulated: no hardware for it here",
    "unavailable": "not run: no hardware for it here",
    "out of memory": "ran out of memory",
}


@dataclass(frozen=True)
class Outcome:
    mode: str
    status: str  # "native", "emulated", "unavailable", "out of memory" or "failed"
    step_seconds: float | None = None
    peak_bytes: int | None = None
    saved_activation_bytes: int | None = None
    skipped_steps: int | None = None
    losses: list[float] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Comparison:
    hardware: str
    ranks: int
    seed: int
    warmup: int
    outcomes: list[Outcome]

    @property
    def _ran(self) -> list[Outcome]:
        """The first is the reference."""
        return [outcome for outcome in self.outcomes if outcome.losses]

    def _gaps(self, outcome: Outcome) -> list[float]:
        return [abs(own - reference) for own, reference in zip(outcome.losses, self._ran[0].losses, strict=False)]

    def _gap(self, outcome: Outcome) -> float:
        """The mean distance between the curves, over the reference's mean size."""
        return sum(self._gaps(outcome)) / (sum(map(abs, self._ran[0].losses)) or 1.0)

    def _mostly_skipped(self, outcome: Outcome) -> bool:
        return (outcome.skipped_steps or 0) > _MOST_SKIPS * len(outcome.losses)

    def _warning(self, outcome: Outcome) -> str | None:
        if outcome.error:
            return f"failed: {outcome.error}"
        if not outcome.losses:
            return None
        if not all(map(math.isfinite, outcome.losses)):
            return "loss not finite: NonFiniteTracer finds why"
        if self._mostly_skipped(outcome):
            return f"skipped {outcome.skipped_steps} of {len(outcome.losses)} steps: NonFiniteTracer finds why"
        if self._gap(outcome) > _LARGE_GAP:
            delay = "; skips delay its curve too" if outcome.skipped_steps else ""
            return f"lost accuracy: PrecisionAudit finds where{delay}"
        return None

    def _row(self, outcome: Outcome) -> tuple[str, ...]:
        remark = "; ".join(filter(None, [self._warning(outcome), _REMARKS.get(outcome.status)]))
        if outcome.step_seconds is None:
            return outcome.mode, *["-"] * 7, remark
        gap = self._gap(outcome)
        # A skipped step has no update to time, and the optimizer may have no state yet.
        measured = not self._mostly_skipped(outcome)
        comparable = measured and not self._mostly_skipped(self._ran[0])
        return (
            outcome.mode,
            f"{outcome.step_seconds * 1e3:,.1f} ms" if measured else "-",
            f"{(self._ran[0].step_seconds or 0) / outcome.step_seconds:.2f}x" if comparable else "-",
            format_bytes(outcome.peak_bytes or 0) if measured else "-",
            format_bytes(outcome.saved_activation_bytes or 0),
            f"{outcome.losses[-1]:.5g}",
            "-" if not math.isfinite(gap) else f"{100 * gap:.2g}%" if gap < 0.995 else f"{gap:.0%}",
            str(outcome.skipped_steps),
            remark,
        )

    @property
    def _heading(self) -> str:
        where = f"{self.hardware}, {counted(self.ranks, 'rank')}, seed {self.seed}"
        if not self._ran:
            return f"{where}: no mode ran."
        first, timed = self._ran[0].mode, counted(len(self._ran[0].losses) - self.warmup, "step")
        return f"{where}: the median of {timed} after {self.warmup} of warm-up, against {first}."

    def __str__(self) -> str:
        return f"{self._heading}\n{table([_HEADER, *map(self._row, self.outcomes)], right=range(1, 8))}"

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values, with null for a loss that is not finite."""
        outcomes = [
            {
                **asdict(o),
                "losses": list(map(_number, o.losses)),
                "loss_gap": _number(self._gap(o)) if o.losses else None,
                "warning": self._warning(o),
            }
            for o in self.outcomes
        ]
        return {**asdict(self), "outcomes": outcomes}

    def to_html(self) -> str:
        losses = {outcome.mode: list(enumerate(outcome.losses)) for outcome in self._ran}
        gaps = {outcome.mode: list(enumerate(self._gaps(outcome))) for outcome in self._ran}
        return page(
            "Precision comparison",
            element("p", self._heading),
            html_table(_HEADER, map(self._row, self.outcomes), "modes"),
            element("h2", "Loss curves"),
            line_plot("Loss", losses),
            line_plot("Distance from the reference's loss", gaps, log=True),
        )


def _number(value: float) -> float | None:
    return value if math.isfinite(value) else None
