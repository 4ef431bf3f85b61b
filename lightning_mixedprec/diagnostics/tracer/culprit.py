"""What `NonFiniteTracer` found, and how it is put to the user."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.diagnostics.tracer.tape import External, Value
from lightning_mixedprec.diagnostics.watch.operations import shown_path

_SINGULAR = ("div", "log", "sqrt", "pow", "reciprocal", "acos", "asin", "atanh")
_FROM_OUTSIDE = "a tensor from outside the step"


@dataclass(frozen=True)
class Culprit:
    """Where the first inf or NaN that mattered came from."""

    cause: Literal["layer", "data", "weight", "peer"]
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

    def __str__(self) -> str:
        where, kind = (
            f"{shown_path(self.module)} ({self.module_class})",
            "NaN" if math.isnan(self.largest_output) else "inf",
        )
        if self.cause == "layer":
            line = f" at {self.line}" if self.line else ""
            found = (
                f"{where} turned finite input into {kind} in the {self.phase} pass.\n"
                f"  {self.operation}{line}, in {dtype_name(self.dtype)}; largest input {self.largest_input:.4g}, "
                f"largest output {self.largest_output:.4g}"
            )
        elif self.cause == "peer":
            found = f"{where} received {kind} from a collective."
        else:
            blameless = f" {where} is only the first to read it." if self.cause == "data" else ""
            found = f"{self.tensor} already held {kind} when the step began.{blameless}"
        saved = f"\n  The batch is saved in {self.saved_batch}" if self.saved_batch else ""
        return f"Step {self.step}, batch {self.batch_idx}, rank {self.rank}: {found}\n  Fix: {self.fix}{saved}"

    @property
    def fix(self) -> str:
        if self.cause == "data":
            return "clean or drop this sample in the dataset. The model is not at fault."
        if self.cause == "weight":
            return "check its initial values and the checkpoint that it came from, or resume from an earlier one."
        if self.cause == "peer":
            return "the sum over ranks left its dtype's range; convert the tensor to fp32 before the collective."
        if self.after_mask:
            return (
                "a mask's infinity reached it. Leave one position of every row unmasked, or mask with a finite value."
            )
        if self.operation.startswith(_FROM_OUTSIDE):
            return "that tensor was not finite when it arrived. Look at the code that makes it: NumPy, a file, a cache."
        protect = f"FSDP2Strategy(keep_fp32=[{json.dumps(self.module)}])" if self.module else "full_precision()"
        if any(name in self.operation.lower() for name in _SINGULAR):
            wider = f" If the value only underflowed fp16, use {protect}." if self.dtype == torch.float16 else ""
            return f"keep this operation away from zero and the edge of its domain, with an epsilon or a clamp.{wider}"
        if self.dtype == torch.float16:
            return f'fp16 ends at 65504. Use {protect}, or precision="bf16-mixed".'
        return (
            f"{dtype_name(self.dtype)} has range enough for any sane value, so a wider dtype will not help. Bound or "
            "normalise this operation's input, and if values grow from step to step, lower the learning rate."
        )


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
        largest_output=math.nan if math.isnan(origin.low) else math.inf,
        after_mask=origin.mask is not None or (external is None and origin.deliberate),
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
