"""What a kernel is given.

Note [Rounding noise]
    Stochastic rounding adds 16 bits of noise and cuts them off. The noise comes from the parameter's position in the
    optimizer, its step count and the element's index in the whole parameter. So there is no generator to save,
    replicas agree, and the result depends neither on the number of threads nor on how rows are sharded.

        noise = (mix(mix(position) + step) + index * NOISE_STRIDE) mod 2^16

    Each element thus gets uniform noise that is new at every step, which is all that unbiased rounding needs. Within
    a step, an element's weight and moments share it, and elements are spread evenly rather than independently: a hash
    for each would take longer than the memory traffic.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

# 2^16 over the golden ratio, and odd.
NOISE_STRIDE = 0x9E37
ROW = 9
# How many numbers the Triton kernel works out for each slot.
SCALARS = 5


class Slot(NamedTuple):
    """One parameter's local tensors. All but `step` are dense and share one shape and one order in memory."""

    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    master: Tensor | None
    step: Tensor
    position: int
    offset: int

    def row(self) -> tuple[int, ...]:
        """The `ROW` integers by which the fused kernels know a slot."""
        return (
            self.weight.data_ptr(),
            self.grad.data_ptr(),
            self.exp_avg.data_ptr(),
            self.exp_avg_sq.data_ptr(),
            0 if self.master is None else self.master.data_ptr(),
            self.step.data_ptr(),
            self.position,
            self.offset,
            self.weight.numel(),
        )


@dataclass
class Batch:
    """Slots of one device and one set of dtypes. `addressable` is false for tensor subclasses.

    The fused kernels need only `dtypes` and `rows`, so for them a batch outlives its slots. See Note [Kept batches].
    """

    device: torch.device
    addressable: bool
    slots: list[Slot] = field(default_factory=list)
    parameters: list[Tensor] = field(default_factory=list)
    copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    dtypes: tuple[torch.dtype | None, ...] = ()  # of a slot's first five tensors
    rows: "array[int]" = field(default_factory=lambda: array("q"))  # each `Slot.row`, end to end
    tables: Any = None  # what a kernel has made of `rows`

    def add(self, slot: Slot) -> None:
        if not self.slots:
            self.dtypes = tuple(None if tensor is None else tensor.dtype for tensor in slot[:5])
        self.slots.append(slot)
        if self.addressable:
            self.rows.extend(slot.row())

    def point_to_gradients(self, addresses: list[int]) -> None:
        self.rows[1::ROW] = array("q", addresses)

    def finish(self) -> None:
        """Write dense working copies back, and tell autograd what was changed through a pointer."""
        for visible, worked_on in self.copies:
            visible.copy_(worked_on)
        torch.autograd.graph.increment_version(self.parameters)


@dataclass(frozen=True)
class Rule:
    """One group's update. With t the new step count, every kernel computes, in fp32:

    g = grad * factor / grad_scale + l2 * w
    m = m * beta1 + g * (1 - beta1)
    v = v * beta2 + g * g * (1 - beta2)
    w = w * decay - lr / (1 - beta1^t) * m / (sqrt(v / (1 - beta2^t)) + eps)
    """

    lr: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    l2: float
    factor: float
    bias_correction: bool
    grad_scale: Tensor | None
    found_inf: Tensor | None

    @classmethod
    def of(cls, group: Mapping[str, Any], factor: float, grad_scale: Tensor | None, found_inf: Tensor | None) -> "Rule":
        lr, weight_decay = float(group["lr"]), float(group["weight_decay"])
        beta1, beta2 = map(float, group["betas"])
        decay, l2 = (1 - lr * weight_decay, 0.0) if group["adam_w_mode"] else (1.0, weight_decay)
        factor = -factor if group["maximize"] else factor
        return cls(
            lr, beta1, beta2, float(group["eps"]), decay, l2, factor, group["bias_correction"], grad_scale, found_inf
        )

    def host_factor(self) -> float | None:
        """The whole gradient factor, or None to skip. This waits for the device that holds the scaler's tensors."""
        if self.found_inf is not None and self.found_inf.item():
            return None
        return self.factor if self.grad_scale is None else self.factor / self.grad_scale.item()
