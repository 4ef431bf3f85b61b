"""The audit's report, as a table, as JSON and as a page."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from lightning_mixedprec.diagnostics.audit.findings import Finding, Run, find_all
from lightning_mixedprec.diagnostics.audit.measurements import FP16_FLUSH, FP16_LARGEST, Measured
from lightning_mixedprec.diagnostics.audit.updates import STOCHASTIC
from lightning_mixedprec.diagnostics.report.page import element, html_table, page
from lightning_mixedprec.diagnostics.report.plots import line_plot, range_plot
from lightning_mixedprec.diagnostics.report.text import counted, percent, printable, table
from lightning_mixedprec.diagnostics.watch.operations import shown_path

_PRINTED_FINDINGS = 12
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

    @classmethod
    def of(
        cls,
        measured: Mapping[str, Measured],
        run: Run,
        precision: str,
        ranks: int,
        steps: Sequence[int],
        timeline: list[dict[str, Any]],
    ) -> "Report":
        ordered = {path: measured[path] for path in run.paths if path in measured}
        modules = {path: _summary(module, run) for path, module in ordered.items()}
        notes = []
        if run.total.fallback_flops and run.device_type == "cpu" and run.compute.itemsize == 2:
            share = percent(run.total.fallback_flops / run.total.flops)
            notes.append(f"On a CPU torch runs this attention in fp32 ({share} of the FLOPs). That is not counted.")
        if any(module.notes.get("lost_update") == STOCHASTIC for module in ordered.values()):
            notes.append("The optimizer rounds stochastically, so an unchanged weight is no loss.")
        totals = {**_summary(run.total, run), "loss_scale": run.scale}
        return cls(precision, ranks, list(steps), find_all(ordered, run), totals, modules, timeline, notes)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON values."""
        return asdict(self)

    @property
    def _heading(self) -> str:
        steps = f"step{'' if len(self.steps) == 1 else 's'} {', '.join(map(str, self.steps))}"
        return f"{self.precision}, {counted(self.ranks, 'rank')}, {steps}: {counted(len(self.findings), 'finding')}"

    @property
    def _overall(self) -> str:
        largest, flushed, lost = (self.totals[key] for key in ("activations", "flushed_share", "lost_update_share"))
        parts = [f"largest activation {largest[1]:.4g} (fp16 ends at 65504)"] if largest else []
        if flushed is not None:
            parts.append(
                f"{percent(flushed)} of gradient values are too small for fp16 at scale {self.totals['loss_scale']:g}"
            )
        parts.append(
            "no update was applied" if lost is None else f"{percent(lost)} of updates left the weight unchanged"
        )
        return f"Overall: {'; '.join(parts)}."

    def __str__(self) -> str:
        shown, lines = self.findings[:_PRINTED_FINDINGS], [f"Precision audit ({self._heading})"]
        if shown:
            fixes = list(dict.fromkeys(finding.fix for finding in shown))
            rows = [(f.severity, f.where, f.found, f"[{fixes.index(f.fix) + 1}]") for f in shown]
            lines.append(table([("Matters", "Module", "Found", "Fix"), *rows]))
            if hidden := len(self.findings) - len(shown):
                lines.append(f"... and {hidden} more in the full report.")
            lines += [f"[{number}] {printable(fix)}" for number, fix in enumerate(fixes, 1)]
        return "\n".join([*lines, self._overall, *self.notes])

    def to_html(self) -> str:
        parts = [element("p", text) for text in (f"{self._heading}.", self._overall, *self.notes)]
        if self.findings:
            rows = [
                (element("span", f.severity, class_=f.severity), f.kind, element("code", f.where), f.found, f.fix)
                for f in self.findings
            ]
            parts += [
                element("h2", "Findings"),
                html_table(("Matters", "Kind", "Module", "Found", "Fix"), rows, "findings"),
            ]
        return page("Precision audit", *parts, *self._over_time(), *self._by_module())

    def _over_time(self) -> list[Any]:
        skips = [point["step"] for point in self.timeline if point["skips"]]
        count = counted(sum(point["skips"] for point in self.timeline), "skipped step")
        plots = [
            line_plot(
                title, {key: [(p["step"], p[key]) for p in self.timeline if p[key] is not None]}, log=True, marks=skips
            )
            for title, key in (("Loss scale", "scale"), ("Gradient norm", "norm"))
        ]
        return [element("h2", "Over time"), element("p", f"Red lines mark skips: {count}."), *plots]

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
