"""Where a step stands. `Runtime` moves it on, and the others read it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import Tensor

from lightning_mixedprec.compat.modules import without_torch_function


class Caller(Enum):
    """Whose code is using the model."""

    NONE = auto()
    TRAINING_STEP = auto()
    EVALUATION_STEP = auto()
    DIRECT_CALL = auto()  # a module call from anywhere else, such as a hook


class Phase(Enum):
    IDLE = auto()
    BEFORE_FORWARD = auto()  # a step's code runs, and has not used the model since it began or since its backward pass
    FORWARD = auto()
    BACKWARD = auto()  # the plugin's
    USER_BACKWARD = auto()  # see Note [A user's backward pass]
    FINALIZING = auto()  # a backward pass has ended, and the groups that it left are being reduced
    FAILED = auto()  # cleaning up after an error


class Microbatch(Enum):
    """What a micro-batch does within its accumulation window."""

    REDUCING = auto()
    HOLDING_BACK = auto()  # its gradients, which the last batch reduces
    LAST_BATCH = auto()


BACKWARD_PHASES = (Phase.BACKWARD, Phase.USER_BACKWARD, Phase.FINALIZING)
_GATHERING_PHASES = (Phase.BEFORE_FORWARD, Phase.FORWARD, Phase.USER_BACKWARD)


class StepState:
    def __init__(self) -> None:
        self.phase, self.caller = Phase.IDLE, Caller.NONE
        self.depth = 0  # of module calls; only the outermost has work to do
        self.held: set[Any] = set()  # groups that stay gathered until the plugin's backward pass has ended

    @property
    def can_gather(self) -> bool:
        """Whether a use of a shard gathers it. See Note [Gather on use]."""
        return self.caller is not Caller.NONE and self.phase in _GATHERING_PHASES

    @property
    def in_backward(self) -> bool:
        return self.phase in BACKWARD_PHASES

    @property
    def in_step_code(self) -> bool:
        """Whether the code that runs is outside every module call and backward pass."""
        return self.depth == 0 and self.phase not in BACKWARD_PHASES


# Summing a group's squared gradients as soon as they are reduced: on a GPU beside the rest of the backward pass.


class EarlyNorm:
    def __init__(self) -> None:
        self._measure: Callable[[list[Tensor]], Tensor] | None = None
        self._sums: dict[Any, tuple[Tensor, list[weakref.ref[Tensor]]]] = {}

    def begin(self, measure: Callable[[list[Tensor]], Tensor] | None) -> None:
        """Before each backward pass. Give None unless nothing can edit the gradients before `take`."""
        self.take(())
        self._measure = measure

    def after_reduction(self, group: Any) -> None:
        # Offloaded gradients are still on their way to the host.
        if self._measure is None or not group.reduce_grads or group.fsdp_params[0].offload_to_cpu:
            return
        with without_torch_function():
            gradients = [gradient for p in group.fsdp_params if (gradient := p.sharded_param.grad) is not None]
        if not gradients:
            return
        stream = group.comm_ctx.all_reduce_stream
        stream.wait_stream(group.comm_ctx.reduce_scatter_stream)
        with group.device_handle.stream(stream):
            total = self._measure(gradients)
        self._sums[group] = total, list(map(weakref.ref, gradients))

    def take(self, gradients: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        """The sums that cover nothing but some of `gradients`, and the gradients that are left."""
        found, self._sums, self._measure = self._sums, {}, None
        if not found:
            return [], gradients
        group = next(iter(found))
        group.device_handle.current_stream().wait_stream(group.comm_ctx.all_reduce_stream)
        sums, left = [], set(map(id, gradients))
        for total, references in found.values():
            keys = {id(reference()) for reference in references}
            if keys <= left:
                sums.append(total)
                left -= keys
        return sums, [gradient for gradient in gradients if id(gradient) in left] if left else []


@dataclass(eq=False)
class SentTokens:
    """Those that other ranks' experts get.

    Note [Weights of sent tokens]
        A rank weighs its batch's gradients as they reach the weights, but an expert's gradient comes from many ranks'
        batches. So the gradient of a token's result is multiplied by its sender's factor before it goes to the expert,
        and what comes back is divided again.
    """

    weights: frozenset[str] | None = frozenset()  # the experts' names, or None where the model routes tokens itself
    factor: Tensor | None = None  # in a backward pass that weighs
