"""Findings that come from whole steps and from the whole run, and how they rank with those of single modules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lightning_mixedprec.diagnostics.audit.findings import Finding, Run, Severity
from lightning_mixedprec.diagnostics.history import Point, onset_of_divergence
from lightning_mixedprec.diagnostics.replay.accuracy import Accuracy
from lightning_mixedprec.diagnostics.replay.causes import divergence_in
from lightning_mixedprec.diagnostics.report.text import counted, percent
from lightning_mixedprec.diagnostics.tracer.culprit import Culprit
from lightning_mixedprec.diagnostics.tracer.notices import Notice

_MANY_SKIPS = 0.1
_UNEVEN_COUNTS = 0.05
# What a run that diverges also shows, though it is no cause.
_SYMPTOMS = ("accuracy", "headroom", "underflow", "lost_update")


def combined(by_module: list[Finding], run: Run, points: list[Point], traced: Sequence[Finding]) -> list[Finding]:
    """Most important first."""
    compared = [finding for accuracy in run.accuracies for finding in _accuracy(accuracy)]
    diverged = [*_divergence(points), *(finding for finding in compared if finding.kind == "divergence")][:1]
    causes = [finding for finding in compared if diverged and _led_to(finding, diverged[0])][:1]
    if causes:
        fix = f"Mend the finding of step {causes[0].step} first. If the run still diverges, lower the learning rate."
        diverged = [replace(diverged[0], fix=fix)]
    # One finding for each fault, from the step where it first showed.
    distinct: dict[tuple[str, ...], Finding] = {}
    for finding in [*causes, *diverged, *compared]:
        distinct.setdefault((finding.kind, finding.severity, *finding.modules), finding)
    findings = [*distinct.values(), *traced, *_skips(points), *_token_weights(run), *_packing(run), *by_module]
    if diverged:
        onset = diverged[0].step or 0
        findings = [f for f in findings if f.kind not in _SYMPTOMS or (f.step is not None and f.step < onset)]
    return sorted(findings, key=lambda finding: ("high", "medium", "low").index(finding.severity))


def _led_to(finding: Finding, divergence: Finding) -> bool:
    """A bad batch can be the first high loss itself. A wrong gradient shows a step later."""
    step, onset = finding.step or 0, divergence.step or 0
    if finding.kind == "data":
        return step <= onset
    return finding.kind == "accuracy" and finding.severity == "high" and step < onset


def _accuracy(accuracy: Accuracy) -> Iterator[Finding]:
    result, step = accuracy.result, accuracy.step
    if cause := accuracy.cause:
        yield Finding(cause.kind, "high", (), 1, cause.found, cause.fix, step)
    found = f"loss {result.loss:.4g} against fp32's {result.fp32_loss:.4g}, gradient cosine {result.cosine:.2f}"
    if accuracy.diffuse:
        fix = (
            "No few modules are at fault: this step magnifies all rounding, as BatchNorm does with small batches. "
            "That seldom harms training; `lightning-mixedprec compare` shows whether the loss curves part."
        )
        yield Finding("accuracy", "low", (), result.gradient_error, found, fix, step)
    if accuracy.cure is None:
        return
    if result.suspects:
        size, line, overflowed = result.own_errors[result.suspects[0]]
        what = "overflows to inf" if overflowed else f"own error {percent(size) if size < 10 else f'{size:.2g}'}"
        found = f"{what}{f' ({line})' if line else ''}: {found}"
    elif accuracy.underflows:
        found = f"gradients underflow: {found}"
    modules = tuple(result.suspects) or accuracy.cure.modules
    severity: Severity = "high" if result.differs else "medium"
    yield Finding("accuracy", severity, modules, result.gradient_error, found, accuracy.cure.advice, step)


def _divergence(points: list[Point]) -> Iterator[Finding]:
    onset, cause = onset_of_divergence(points), divergence_in(points)
    if cause and onset is not None:
        fix = f"{cause.fix} If one batch began the rise, the NonFiniteTracer callback names it."
        yield Finding("divergence", "high", (), 1, cause.found, fix, points[onset]["step"])


def _skips(points: list[Point]) -> Iterator[Finding]:
    """Those at a scale above 1 are how fp16 finds its level."""
    unexplained = [point for point in points if point["skips"] and point["scale"] <= 1]
    if not unexplained:
        return
    skips = sum(point["skips"] for point in points)
    steps = max(points[-1]["step"] - points[0]["step"] + 1, skips)
    found = f"{skips:,} of {counted(steps, 'step')} skipped for gradients that were not finite"
    fix = "A loss scale cannot cure these. The NonFiniteTracer callback names their cause."
    severity: Severity = "high" if skips >= _MANY_SKIPS * steps else "medium"
    yield Finding("skips", severity, (), skips / steps, found, fix, unexplained[0]["step"])


def _token_weights(run: Run) -> Iterator[Finding]:
    spreads = [(1 - min(counts) / max(counts), counts) for counts in run.token_counts if any(counts)]
    spread, counts = max(spreads, key=lambda entry: entry[0], default=(0.0, ()))
    if spread > _UNEVEN_COUNTS:
        found = f"one step's batches hold {min(counts):,} to {max(counts):,} labels, and each batch weighs the same"
        fix = (
            "If the loss is a mean over them, add the TokenWeightedLoss() callback, so that each token weighs the same."
        )
        yield Finding("token_weights", "medium", (), spread, found, fix)


def _packing(run: Run) -> Iterator[Finding]:
    if "packing" in run.total.notes:
        found = "position_ids start again within a row, but the documents there attend to each other"
        fix = "Call the model with use_cache=False and no attention_mask, or give it a 4-D mask that separates them."
        yield Finding("packing", "high", (), 1, found, fix)


def from_tracer(culprits: Sequence[Culprit], notices: Sequence[Notice]) -> Iterator[Finding]:
    for culprit in culprits:
        modules = () if culprit.cause in ("data", "divergence") else (culprit.module,)
        yield Finding("non_finite", "high", modules, 1, " ".join(culprit.found.split()), culprit.fix, culprit.step)
    for notice in notices:
        severity: Severity = "medium" if notice.kind == "spike" else "high"
        yield Finding(notice.kind, severity, notice.modules, 1, notice.found, notice.fix, notice.step)
