"""`fused_loss=True`: the heads of transformers' language models give lazy logits. See Note [Lazy logits]."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from lightning_mixedprec.compat.lightning import rank_zero_info, rank_zero_warn
from lightning_mixedprec.compat.operations import without_dispatch_modes
from lightning_mixedprec.compat.patch import do_nothing
from lightning_mixedprec.core.module_state import ModuleState
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.core.self_check import BATCHES, Sketch, difference, is_due
from lightning_mixedprec.loss.cross_entropy import matmul_dtype, rows_to_keep
from lightning_mixedprec.loss.host_labels import most_counted
from lightning_mixedprec.loss.lazy_logits import LazyLogits, Projection, lazy_logits
from lightning_mixedprec.planning.module_kinds import language_models, plain_layers
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.stored import stored

_CHECKED_TOKENS = 4


def apply_fused_loss(root: nn.Module, plan: Plan) -> Plan:
    """Call this before any other override of a head. Returns `plan` with the models whose loss is fused."""
    models, fused = language_models(root), []
    if not models:
        rank_zero_info(
            "fused_loss found no transformers language model, so the loss runs unfused. "
            "For a model of your own, call lightning_mixedprec.linear_cross_entropy."
        )
    for path, (model, head) in models.items():
        calls = _Calls(type(model).__name__)
        if obstacle := _obstacle(root, head, plan):
            calls.report_unfused(obstacle)
            continue
        override_forward(model, _model_forward, calls)
        for layer in plain_layers(head):
            override_forward(layer, _head_forward, layer, calls)
        fused.append(path)
    return replace(plan, fused_loss=tuple(fused))


def _obstacle(root: nn.Module, head: nn.Module, plan: Plan) -> str | None:
    path = next(path for path, module in root.named_modules() if module is head)
    if "_orig_mod" in path.split("."):
        return "all of it is under torch.compile (compile_blocks=True leaves the head out)"
    if not plain_layers(head):
        return f"its head, {path}, is more than a linear layer"
    if any(path == block or path.startswith(f"{block}.") for block in plan.blocks):
        return f"its head, {path}, is in a block"
    return None


@stored
class _Calls:
    """What a model and its head share."""

    is_off = False  # a check has failed
    labels: Any = None  # that the model was given, while it runs
    _bounds_checked, _bounds_hold = 0, True

    def __init__(self, name: str) -> None:
        self.name = name
        self.projections: list[Projection] | None = None  # a list while the model runs and may want a loss
        self._reported = self._warned = False

    def report_unfused(self, reason: str) -> None:
        if not self._reported:
            self._reported = True
            rank_zero_info(f"The loss of {self.name} runs unfused: {reason}.")

    def fall_back(self, reason: str) -> None:
        self.is_off = True
        self.report_unfused(reason)

    def most_counted(self, target: Tensor, ignore_index: int) -> int | None:
        """A model shifts or pads the labels that it is given, which adds none. The first uses of that check it."""
        if (most := most_counted(target, ignore_index)) is not None:
            return most
        most = most_counted(self.labels, ignore_index)
        if most is not None and rows_to_keep(most, len(target)) < len(target) and self._bounds_checked < BATCHES:
            self._bounds_checked += 1
            self._bounds_hold &= int((target != ignore_index).sum()) <= most
        return most if self._bounds_hold else None

    def on_read(self, reader: str) -> None:
        if self.projections is not None:
            self.report_unfused(f"its forward pass gives the logits to {reader}")
        elif not self._warned:
            self._warned = True
            rank_zero_warn(
                f"The logits of {self.name} were read (by {reader}), so they were computed whole, which costs the "
                "time and memory that fused_loss saves. Use only the loss, or pass FSDP2Strategy(fused_loss=False)."
            )


def _model_forward(forward: Forward, calls: _Calls, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or calls.projections is not None:
        return forward(*args, **kwargs)
    if not torch.is_grad_enabled() and kwargs.get("labels") is None:  # as in generation
        return forward(*args, **kwargs)
    projections = calls.projections = []
    calls.labels = kwargs.get("labels") if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
    try:
        output = forward(*args, **kwargs)
    finally:
        calls.projections = calls.labels = None
    # Only now, when the loss has freed its pieces, so that the copy adds nothing to the peak.
    for projection in projections:
        projection.detach_from_model()
    return output


def _head_forward(forward: Forward, layer: nn.Linear, calls: _Calls, /, input: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or calls.projections is None or calls.is_off:
        return forward(input)
    if isinstance(layer.weight, DTensor) or isinstance(input, DTensor):
        calls.report_unfused("its head is tensor-parallel")
        return forward(input)
    if is_due("head", layer) and not _is_alike_when_lazy(forward, layer, input):
        calls.fall_back("its head computes something else when the logits are put off")
        return forward(input)
    with _PuttingOff(layer, calls):
        return forward(input)


class _PuttingOff(TorchFunctionMode):
    """The head's own `forward` runs, whatever that is, and only its matmul is put off."""

    def __init__(self, layer: nn.Linear, calls: _Calls) -> None:
        self._layer, self._calls = layer, calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs if func is F.linear else {}
        if not given or given["weight"].shape != self._layer.weight.shape or isinstance(given["input"], LazyLogits):
            return func(*args, **kwargs)
        hidden, weight, calls = given["input"], given["weight"], self._calls
        dtype = matmul_dtype(hidden, weight)
        projection = Projection(hidden, weight, given.get("bias"), dtype, calls.on_read, torch.is_grad_enabled())
        projection.on_difference, projection.most_counted = calls.fall_back, calls.most_counted
        projection.is_checked = is_due("loss", self._layer)
        assert calls.projections is not None
        calls.projections.append(projection)
        return lazy_logits(projection)


@torch.no_grad()
def _is_alike_when_lazy(forward: Forward, layer: nn.Linear, hidden: Tensor) -> bool:
    """On a few tokens. See Note [Self-checks]."""
    few, quiet, results = hidden[(slice(0, 1),) * (hidden.ndim - 2)][..., :_CHECKED_TOKENS, :], _Calls(""), []
    quiet.projections, quiet.on_read = [], do_nothing  # type: ignore[method-assign]
    state, devices = ModuleState(layer, thorough=True), [] if hidden.is_cpu else [hidden.device]
    for mode in (nullcontext(), _PuttingOff(layer, quiet)):
        with without_dispatch_modes(), torch.random.fork_rng(devices), state.restored():
            with mode:
                logits = forward(few)
            results.append(logits.clone())
    plain, lazy = results
    gap = difference([Sketch.of(lazy)], [Sketch.of(plain)])
    return lazy.dtype == plain.dtype and gap <= max(4 * torch.finfo(plain.dtype).eps, 1e-5)
