"""What `NonFiniteTracer` found, and how it is put to the user."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import nn

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.diagnostics.history import Point
from lightning_mixedprec.diagnostics.replay.batch import RecordedBatch
from lightning_mixedprec.diagnostics.replay.causes import NOT_PRECISION, FirstBatch, other_cause
from lightning_mixedprec.diagnostics.replay.cure import find_cure, keep_fp32_line
from lightning_mixedprec.diagnostics.replay.experiments import LARGE_LOSS_GAP, Experiments
from lightning_mixedprec.diagnostics.replay.trial import Settings
from lightning_mixedprec.diagnostics.replay.weights import too_large_for_fp16
from lightning_mixedprec.diagnostics.report.text import printable
from lightning_mixedprec.diagnostics.tracer.tape import External, Value
from lightning_mixedprec.diagnostics.training import compute_dtype
from lightning_mixedprec.diagnostics.watch.operations import shown_path

_SINGULAR = ("div", "log", "sqrt", "pow", "reciprocal", "acos", "asin", "atanh")
_FROM_OUTSIDE = "a tensor from outside the step"


@dataclass(frozen=True)
class Culprit:
    """Where the first inf or NaN that mattered came from."""

    cause: Literal["layer", "data", "weight", "peer", "divergence"]
    phase: Literal["forward", "backward"]
    module: str  # the canonical path; "" for the code of `training_step` itself
    module_class: str
    operation: str
    line: str | None
    tensor: str | None  # the bad entry of the batch, or the bad weight or buffer
    dtype: torch.dtype
    largest_input: float  # of the module in the forward pass, of the operation in the backward pass
    largest_output: float
    after_mask: bool
    rank: int
    step: int
    batch_idx: int
    saved_batch: str | None = None
    zero_times_infinity: bool = False
    explanation: str | None = None  # of a cause that lies outside the module
    advice: str | None = None  # from replays in other precisions
    keep_fp32: tuple[str, ...] = ()  # the modules that cured the batch in a replay

    def __str__(self) -> str:
        saved = f"\n  The batch is saved in {self.saved_batch}" if self.saved_batch else ""
        return f"Step {self.step}, batch {self.batch_idx}, rank {self.rank}: {self.found}\n  Fix: {self.fix}{saved}"

    @property
    def found(self) -> str:
        where = printable(f"{shown_path(self.module)} ({self.module_class})")
        kind = "NaN" if math.isnan(self.largest_output) else "inf"
        if self.explanation:
            return f"{printable(self.explanation)}. {where} is only the first to make {kind} of it."
        if self.cause == "layer":
            line = f" at {self.line}" if self.line else ""
            return (
                f"{where} turned finite input into {kind} in the {self.phase} pass.\n"
                f"  {self.operation}{line}, in {dtype_name(self.dtype)}; largest input {self.largest_input:.4g}, "
                f"largest output {self.largest_output:.4g}"
            )
        if self.cause == "peer":
            return f"{where} received {kind} from a collective."
        blameless = f" {where} is only the first to read it." if self.cause == "data" else ""
        return f"{printable(str(self.tensor))} already held {kind} when the step began.{blameless}"

    @property
    def fix(self) -> str:
        if self.advice:
            return self.advice
        if self.cause == "data":
            return f"{NOT_PRECISION} Clean or drop this sample in the dataset. The model is not at fault."
        if self.cause == "weight":
            return f"{NOT_PRECISION} Check its initial values and its checkpoint, or resume from an earlier one."
        if self.cause == "peer":
            return "The sum over ranks left its dtype's range. Convert the tensor to fp32 before the collective."
        if self.dtype != torch.float16 or self.after_mask or self.operation.startswith(_FROM_OUTSIDE):
            return self.fix_in_any_precision
        protect = keep_fp32_line([self.module], []) if self.module else "full_precision()"
        if self._is_singular:
            return f"{self.fix_in_any_precision} If the value only underflowed fp16, use {protect}."
        return f'fp16 ends at 65504. Use {protect}, or precision="bf16-mixed". No replay could try that.'

    @property
    def _is_singular(self) -> bool:
        return any(name in self.operation.lower() for name in _SINGULAR)

    @property
    def fix_in_any_precision(self) -> str:
        if self.zero_times_infinity:
            return "0 times inf is NaN. In place of the product, use x.masked_fill(mask.bool(), float('-inf'))."
        if self.after_mask:
            return (
                "A mask's infinity reached it. Leave one position of every row unmasked, or mask with a finite value."
            )
        if self.operation.startswith(_FROM_OUTSIDE):
            return "That tensor was not finite when it arrived. Look at the code that makes it: NumPy, a file, a cache."
        if self._is_singular:
            return "Keep this operation away from zero and the edge of its domain, with an epsilon or a clamp."
        return "Bound or normalise this operation's input."


def culprit_for(origin: Value, modules: Mapping[str, nn.Module], rank: int, step: int, batch_idx: int) -> Culprit:
    event, external = origin.event, origin.external
    cause = "layer" if external is None or external.kind == "unknown" else external.kind
    path, node, operation = event.location.path, event.location.node, event.operation
    if external is not None and cause == "weight" and (owner := external.name.rpartition(".")[0]) in modules:
        path = owner
    if external is not None and external.kind == "unknown":
        operation = f"{_FROM_OUTSIDE}, read by {operation}"
    elif origin.is_part and external is None:
        operation = "a custom kernel"
    is_nan = math.isnan(origin.low)
    times_infinity = event.operation.rstrip("_") == "mul" and (event.fills_infinity or origin.mask is not None)
    inputs = (node is None and _magnitudes(event.module_inputs)) or _magnitudes(origin.parents)
    return Culprit(
        cause=cause,
        phase="backward" if node and cause == "layer" else "forward",
        module=path,
        module_class=type(modules[path]).__name__.removeprefix("FSDP"),
        operation=f"{operation} of {node.rpartition('::')[2]}" if node else operation,
        line=event.line,
        tensor=(external.name or None) if external else None,
        dtype=origin.dtype,
        largest_input=max(inputs, default=0.0),
        largest_output=math.nan if is_nan else math.inf,
        after_mask=origin.mask is not None or (external is None and origin.deliberate),
        zero_times_infinity=is_nan and times_infinity and node is None,
        rank=rank,
        step=step,
        batch_idx=batch_idx,
    )


def _magnitudes(values: list[Value]) -> list[float]:
    """Without the fill values of masks."""
    return [abs(x) for value in values for x in (value.low, value.high) if -torch.finfo(value.dtype).max < x < math.inf]


def is_due_to_scale(origin: Value) -> bool:
    """Whether a smaller loss scale would have avoided it: an fp16 gradient that grew too large, and not by 1/0."""
    event = origin.event
    if event.location.node is None or origin.external is not None:
        return event.location.node is not None and origin.external == External("peer")
    return origin.dtype == torch.float16 and not (event.at_pole is not None and event.at_pole)


# From where a non-finite value began to why, with a fix that was tried.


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
