"""From measurements to findings: pure functions, one for each kind."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import iadd
from typing import Literal

import torch

from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.diagnostics.audit.measurements import FP16_LARGEST, Measured
from lightning_mixedprec.diagnostics.audit.updates import STOCHASTIC
from lightning_mixedprec.diagnostics.replay.accuracy import Accuracy
from lightning_mixedprec.diagnostics.replay.cure import keep_fp32_line
from lightning_mixedprec.diagnostics.report.text import percent, starred
from lightning_mixedprec.diagnostics.watch.operations import shown_path
from lightning_mixedprec.planning.plan import format_bytes

Severity = Literal["high", "medium", "low"]

_SMALLEST_SHARE = 0.01  # of the FLOPs or of the activations' bytes
_LARGE_SHARE = 0.1
_FLUSHED_SHARE = 0.1
_LOST_SHARE_16_BITS = 0.1
_LOST_SHARE_FP32 = 0.9  # fp32 too drops the odd update, where a gradient is all but zero


@dataclass(frozen=True)
class Finding:
    """`value` is a share or a relative error, but for `headroom` (a magnitude) and `custom_function` (always 1)."""

    kind: str
    severity: Severity
    modules: tuple[str, ...]
    value: float
    found: str
    fix: str
    step: int | None = None  # where it belongs to one

    @property
    def where(self) -> str:
        if len(self.modules) <= 1:
            return shown_path(self.modules[0]) if self.modules else "the run"
        if len(set(map(starred, self.modules))) > 1:
            return f"{shown_path(self.modules[0])} and {len(self.modules) - 1} more"
        return f"{starred(self.modules[0])} ({len(self.modules)})"


@dataclass(frozen=True)
class Run:
    """What a finding is measured against."""

    compute: torch.dtype
    device_type: str
    scale: float
    passes: int  # watched batches, on all ranks together
    total: Measured
    paths: Sequence[str]
    accuracies: Sequence[Accuracy] = ()
    token_counts: Sequence[Sequence[int]] = ()  # of each watched step's batches, on all ranks
    kept_in_fp32: Sequence[str] = ()  # which a line to paste must not drop


Found = Iterator[tuple[float, Finding]]  # each with its weight among those of its severity


def find_all(measured: Mapping[str, Measured], run: Run) -> list[Finding]:
    """Most important first. Like modules with the same fault make one finding."""
    findings = []
    for applies, describe in _KINDS:
        alike = defaultdict(list)
        for path, module in measured.items():
            if applies(module, run):
                alike[starred(path)].append(path)
        for paths in alike.values():
            together = reduce(iadd, (measured[path] for path in paths), Measured())
            for weight, finding in describe(together, run, _protect(paths, run)):
                findings.append(
                    (("high", "medium", "low").index(finding.severity), -weight, replace(finding, modules=tuple(paths)))
                )
    return [finding for *_, finding in sorted(findings, key=lambda entry: entry[:2])]


def _protect(paths: list[str], run: Run) -> str:
    """The line to paste, with a glob where that picks exactly these modules."""
    if paths == [""]:
        return "full_precision() around that code"
    return keep_fp32_line([*run.kept_in_fp32, *paths], run.paths)


def _at(measured: Measured, kind: str) -> str:
    return f" ({measured.notes[kind]})" if kind in measured.notes else ""


def _for_speed(kind: str, share: float, found: str, fix: str) -> Found:
    if share >= _SMALLEST_SHARE:
        yield share, Finding(kind, "medium" if share >= _LARGE_SHARE else "low", (), share, found, fix)


def _fp32_matmul(measured: Measured, run: Run, protect: str) -> Found:
    share = measured.fp32_flops / run.total.flops
    dtype = measured.notes["matmul_dtype"]
    found = f"{percent(share)} of the FLOPs ran in {dtype}{_at(measured, 'fp32_matmul')}"
    fix = f"Turn autocast back on there, or cast the operands to 16 bits. If fp32 is meant: {protect}."
    if dtype == "fp64":
        fix = "Autocast leaves fp64 alone. Cast the operands with .float(), or keep fp64 if it is meant."
    return _for_speed("fp32_matmul", share, found, fix)


def _attention_fallback(measured: Measured, run: Run, protect: str) -> Found:
    share = measured.fallback_flops / run.total.flops
    found = f"{percent(share)} of the FLOPs ran in attention's fp32 fallback"
    fix = "No fused kernel took these inputs. Under sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) torch says why."
    return _for_speed("fp32_matmul", share, found, fix)


def _promotion(measured: Measured, run: Run, protect: str) -> Found:
    share = measured.promoted_bytes / run.total.activation_bytes
    cost = format_bytes(measured.promoted_bytes / run.passes)
    found = (
        f"an fp32 mask or table widens activations: {cost} a batch, {percent(share)} of all{_at(measured, 'promotion')}"
    )
    return _for_speed("promotion", share, found, "Cast it where it is used: mask.to(x.dtype), or use masked_fill.")


def _odd_sizes(measured: Measured, run: Run, protect: str) -> Found:
    for size, flops in measured.odd_sizes.items():
        share, padded, best = flops / run.total.flops, -(-size // 8) * 8, -(-size // 64) * 64
        found = f"size {size} is not a multiple of 8, in {percent(share)} of the FLOPs"
        fix = f"Pad {size} to {padded}{f', or better to {best}' if size > 1024 and best != padded else ''}."
        yield from _for_speed("shape", share, found, fix)


def _custom_functions(measured: Measured, run: Run, protect: str) -> Found:
    for name in measured.functions:
        found = f"{name} takes 16-bit input with no custom_fwd"
        fix = (
            f'Put @torch.amp.custom_fwd(device_type="{run.device_type}", cast_inputs=torch.float32) on its forward and '
            f'@torch.amp.custom_bwd(device_type="{run.device_type}") on its backward.'
        )
        yield 1, Finding("custom_function", "medium", (), 1, found, fix)


def _headroom(measured: Measured, run: Run, protect: str) -> Found:
    largest, at = measured.first_large.high, _at(measured, "headroom")
    if run.compute == torch.float16:
        found = f"activations reach {largest:,.0f}, {percent(largest / FP16_LARGEST)} of fp16's 65504{at}"
        if "overflow" in measured.notes:
            found = f"activations overflow fp16 and become inf{at}"
        fix = f'Use {protect}, or precision="bf16-mixed".'
        yield largest / FP16_LARGEST, Finding("headroom", _severity_unless_compared(run), (), largest, found, fix)
    elif largest > FP16_LARGEST:
        found = f"activations reach {largest:.3g}, which fp16 could not hold{at}"
        yield 0, Finding("headroom", "low", (), largest, found, f"Nothing to do in bf16. Under fp16, use {protect}.")


def _flushed(measured: Measured, run: Run, protect: str) -> Found:
    share = measured.flushed_values / measured.gradient_values
    found = f"{percent(share)} of gradient values flush to zero at loss scale {run.scale:g}"
    tried = [accuracy.cure.advice for accuracy in run.accuracies if accuracy.cure and accuracy.underflows]
    fix = (
        tried[-1]
        if tried
        else 'Use precision="bf16-mixed". If no step is being skipped, a larger init_scale helps too.'
    )
    yield share, Finding("underflow", "high" if tried else _severity_unless_compared(run), (), share, found, fix)


def _severity_unless_compared(run: Run) -> Severity:
    """Leaving fp16's range is often harmless. Where it is not, the comparison with fp32 has a finding of its own."""
    return "medium" if any(accuracy.note is None for accuracy in run.accuracies) else "high"


def _loses_updates(measured: Measured, run: Run) -> bool:
    storage = measured.notes.get("lost_update")
    least = _LOST_SHARE_FP32 if storage is None else _LOST_SHARE_16_BITS
    return storage != STOCHASTIC and measured.lost_updates > least * measured.updates


def _lost_updates(measured: Measured, run: Run, protect: str) -> Found:
    share, storage = measured.lost_updates / measured.updates, measured.notes.get("lost_update")
    found = f"{percent(share)} of {storage or 'fp32'} weights had their update rounded away"
    fix = 'Use precision="bf16-mixed" for fp32 storage, or MasterAdamW to keep 16-bit storage.'
    if storage is None:
        fix = "The update is below even fp32's last bit. Unless this is warm-up, raise the learning rate or lower eps."
    yield (
        measured.lost_updates / run.total.updates,
        Finding("lost_update", "high" if storage else "low", (), share, found, fix),
    )


def _in_16_bits(run: Run) -> bool:
    return run.compute in HALF_DTYPES


_KINDS: list[tuple[Callable[[Measured, Run], object], Callable[[Measured, Run, str], Found]]] = [
    (lambda m, run: _in_16_bits(run) and m.fp32_flops, _fp32_matmul),
    # On a CPU attention with dropout always takes the fallback, which says nothing of the model.
    (lambda m, run: _in_16_bits(run) and m.fallback_flops and run.device_type != "cpu", _attention_fallback),
    (lambda m, run: m.promoted_bytes, _promotion),
    (lambda m, run: m.odd_sizes, _odd_sizes),
    (lambda m, run: m.functions, _custom_functions),
    (lambda m, run: m.first_large.high, _headroom),
    (lambda m, run: run.compute == torch.float16 and m.flushed_values > _FLUSHED_SHARE * m.gradient_values, _flushed),
    (_loses_updates, _lost_updates),
]
