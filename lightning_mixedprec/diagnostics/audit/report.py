"""The audit's report, as a table, as JSON and as a page."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from textwrap import shorten
from typing import Any

import torch

from lightning_mixedprec.diagnostics.audit.findings import Finding, Run, find_all
from lightning_mixedprec.diagnostics.audit.measurements import FP16_FLUSH, FP16_LARGEST, Measured
from lightning_mixedprec.diagnostics.audit.run_findings import combined
from lightning_mixedprec.diagnostics.audit.updates import STOCHASTIC
from lightning_mixedprec.diagnostics.history import Point
from lightning_mixedprec.diagnostics.replay.accuracy import Accuracy
from lightning_mixedprec.diagnostics.replay.own_error import LARGE_ERROR
from lightning_mixedprec.diagnostics.report.page import element, html_table, page
from lightning_mixedprec.diagnostics.report.plots import bar_plot, line_plot, range_plot
from lightning_mixedprec.diagnostics.report.text import counted, percent, printable, table
from lightning_mixedprec.diagnostics.watch.operations import shown_path

_PRINTED_FINDINGS, _WIDEST = 12, 130
_CURVES = {"Loss": "loss", "Learning rate": "lr", "Loss scale": "scale", "Gradient norm": "norm"}
_LARGEST_ERROR = 1e3  # an overflow's is infinite
_LIMITS = {
    "bf16, fp32 smallest": torch.finfo(torch.float32).smallest_normal,
    "fp16 flushes to zero": FP16_FLUSH,
    "fp16 loses bits": torch.finfo(torch.float16).smallest_normal,
    "fp16 largest": FP16_LARGEST,
    "bf16, fp32 largest": torch.finfo(torch.bfloat16).max,
}


@dataclass(frozen=True)
class Report:
    precision: str
    ranks: int
    steps: list[int]
    findings: list[Finding]
    totals: dict[str, Any]
    modules: dict[str, dict[str, Any]]
    timeline: list[dict[str, Any]]
    notes: list[str]
    against_fp32: list[dict[str, Any]] = field(default_factory=list)  # one entry for each step that was compared

    @classmethod
    def of(
        cls,
        measured: Mapping[str, Measured],
        run: Run,
        precision: str,
        ranks: int,
        steps: Sequence[int],
        points: list[Point],
        traced: Sequence[Finding],
        notes: Sequence[str],
    ) -> "Report":
        ordered = {path: measured[path] for path in run.paths if path in measured}
        modules = {path: _summary(module, run) for path, module in ordered.items()}
        notes = [*notes, *(accuracy.note for accuracy in run.accuracies if accuracy.note)]
        if run.total.fallback_flops and run.device_type == "cpu" and run.compute.itemsize == 2:
            share = percent(run.total.fallback_flops / run.total.flops)
            notes.append(f"On a CPU torch runs this attention in fp32 ({share} of the FLOPs). That is not counted.")
        if any(module.notes.get("lost_update") == STOCHASTIC for module in ordered.values()):
            notes.append("The optimizer rounds stochastically, so an unchanged weight is no loss.")
        totals = {**_summary(run.total, run), "loss_scale": run.scale}
        totals["largest_16_bit_activation"] = run.total.narrow_activations.high or None
        findings = combined(find_all(ordered, run), run, points, traced)
        timeline = [{**point, "loss": _number(point["loss"])} for point in points]
        compared = [_comparison(accuracy) for accuracy in run.accuracies if not accuracy.result.failure]
        return cls(precision, ranks, list(steps), findings, totals, modules, timeline, notes, compared)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON values."""
        findings = [{**asdict(finding), "value": _number(finding.value)} for finding in self.findings]
        return {**asdict(self), "findings": findings}

    @property
    def _heading(self) -> str:
        steps = f"step{'' if len(self.steps) == 1 else 's'} {', '.join(map(str, self.steps))}"
        return f"{self.precision}, {counted(self.ranks, 'rank')}, {steps}: {counted(len(self.findings), 'finding')}"

    @property
    def _overall(self) -> str:
        largest, flushed, lost = (self.totals[key] for key in ("activations", "flushed_share", "lost_update_share"))
        parts = []
        if skips := sum(point["skips"] for point in self.timeline):
            parts.append(counted(skips, "skipped step"))
        if narrow := self.totals["largest_16_bit_activation"]:
            parts.append(f"largest 16-bit activation {narrow:.4g} (fp16 ends at 65504)")
        elif largest:
            parts.append(f"largest activation {largest[1]:.4g} (fp16 ends at 65504)")
        if flushed is not None:
            parts.append(
                f"{percent(flushed)} of gradient values are too small for fp16 at scale {self.totals['loss_scale']:g}"
            )
        parts.append(
            "no update was applied" if lost is None else f"{percent(lost)} of updates left the weight unchanged"
        )
        return f"Overall: {'; '.join(parts)}."

    @property
    def _compared(self) -> list[str]:
        def shown(value: float | None, digits: int = 4) -> str:
            return "not finite" if value is None else f"{value:.{digits}g}"

        return [
            f"Step {entry['step']} against fp32: loss {shown(entry['loss'])} and {shown(entry['fp32_loss'])}; "
            f"gradient cosine {shown(entry['cosine'])}, error {shown(entry['gradient_error'], 2)}."
            for entry in self.against_fp32
        ]

    def __str__(self) -> str:
        shown, lines = self.findings[:_PRINTED_FINDINGS], [f"Precision audit ({self._heading})"]
        if shown:
            fixes = list(dict.fromkeys(finding.fix for finding in shown))
            rows = [
                (f.severity, f.where, shorten(f.found, _WIDEST, placeholder=" ..."), f"[{fixes.index(f.fix) + 1}]")
                for f in shown
            ]
            lines.append(table([("Matters", "Module", "Found", "Fix"), *rows]))
            if hidden := len(self.findings) - len(shown):
                lines.append(f"... and {hidden} more in the full report.")
            lines += [f"[{number}] {printable(fix)}" for number, fix in enumerate(fixes, 1)]
        return "\n".join([*lines, self._overall, *self._compared, *map(printable, self.notes)])

    def to_html(self) -> str:
        parts = [element("p", text) for text in (f"{self._heading}.", self._overall, *self._compared, *self.notes)]
        if self.findings:
            rows = [
                (element("span", f.severity, class_=f.severity), f.kind, element("code", f.where), f.found, f.fix)
                for f in self.findings
            ]
            parts += [
                element("h2", "Findings"),
                html_table(("Matters", "Kind", "Module", "Found", "Fix"), rows, "findings"),
            ]
        return page("Precision audit", *parts, *self._over_time(), *self._against_fp32(), *self._by_module())

    def _over_time(self) -> list[Any]:
        skips = [point["step"] for point in self.timeline if point["skips"]]
        count = counted(sum(point["skips"] for point in self.timeline), "skipped step")
        steps = [point["step"] for point in self.timeline]
        events = [
            (finding.step, f"{finding.where}: {finding.found}")
            for finding in self.findings
            if finding.step is not None and steps and steps[0] <= finding.step
        ]
        shared = [*steps, *(step for step, _ in events)]
        plots = []
        for title, key in _CURVES.items():
            curve = [(point["step"], point[key]) for point in self.timeline if point[key] is not None]
            values = [value for _, value in curve]
            log = min(values, default=0) > 0 and (key != "loss" or max(values) > 20 * min(values))
            plots.append(line_plot(title, {key: curve}, log=log, marks=skips, events=events, steps=shared))
        legend = f"Red lines mark skips: {count}. Triangles mark findings, and show them on hover."
        return [element("h2", "Over time"), element("p", legend), *plots]

    def _against_fp32(self) -> list[Any]:
        if not self.against_fp32:
            return []
        entries = {f"step {entry['step']}": entry["modules"] for entry in (self.against_fp32[0], self.against_fp32[-1])}

        def plot(title: str, key: str, limits: dict[str, float]) -> Any:
            values = {path: [each.get(path, {}).get(key) for each in entries.values()] for path in self.modules}
            return bar_plot(title, list(entries), {shown_path(p): row for p, row in values.items() if any(row)}, limits)

        legend = (
            "A module's own error is how far its results are from those of fp32 on the same input, relative to their "
            "size. The norm is that of its own weights' gradient, on one batch."
        )
        return [
            element("h2", "By module"),
            element("p", legend),
            plot("Own error", "own_error", {"finding": LARGE_ERROR}),
            plot("Gradient norm", "gradient_norm", {}),
        ]

    def _by_module(self) -> list[Any]:
        keys = ("activations", "gradients")
        spans = {shown_path(path): [module[key] for key in keys] for path, module in self.modules.items()}
        ranges = {path: pair for path, pair in spans.items() if any(pair)}
        legend = (
            "The smallest and largest non-zero magnitude that each module's own operations made. Gradients carry the "
            "loss scale. bf16 and fp32 both reach from 1e-38 to 3e38."
        )
        shares = ("flop_share", "flushed_share", "lost_update_share")
        rows: list[Sequence[Any]] = [
            (
                element("code", shown_path(path)),
                *("" if module[key] is None else percent(module[key]) for key in shares),
            )
            for path, module in self.modules.items()
        ]
        numbers = html_table(("Module", "FLOPs", "Gradients too small for fp16", "Weights unchanged"), rows, "modules")
        return [
            element("h2", "Ranges"),
            element("p", legend),
            range_plot("Magnitudes against each format's limits", keys, ranges, _LIMITS, (1e-9, 1e5)),
            element("details", element("summary", "Shares by module"), numbers),
        ]


def _number(value: Any) -> float | None:
    return value if isinstance(value, (int, float)) and math.isfinite(value) else None


def _comparison(accuracy: Accuracy) -> dict[str, Any]:
    result = accuracy.result
    errors = {path: min(error.size, _LARGEST_ERROR) for path, error in result.own_errors.items()}
    modules = {
        path: {"own_error": errors.get(path), "gradient_norm": _number(result.norms.get(path))}
        for path in {**errors, **result.norms}
    }
    figures = {
        name: _number(getattr(result, name)) for name in ("loss", "fp32_loss", "loss_gap", "cosine", "gradient_error")
    }
    return {"step": accuracy.step, **figures, "modules": modules}


def _summary(measured: Measured, run: Run) -> dict[str, Any]:
    def share(part: float, whole: float) -> float | None:
        return part / whole if whole else None

    return {
        "flop_share": share(measured.flops, run.total.flops),
        "fp32_flop_share": share(measured.fp32_flops, run.total.flops),
        "promoted_bytes": measured.promoted_bytes // run.passes,
        "activations": measured.activations.ends,
        "gradients": measured.gradients.ends,
        "flushed_share": share(measured.flushed_values, measured.gradient_values),
        "lost_update_share": share(measured.lost_updates, measured.updates),
    }
