"""What storing a frozen shard in 16 bits has dropped.

Note [Dropped bits]
    The device holds the rounded weight, which is what a forward pass would compute with anyway. The rest waits in host
    memory: two bytes an element, and none if the rounding was exact. Whatever reads, edits, saves or thaws the weight
    starts from both.
"""

import copy

import torch
from torch import Tensor

DROPPED = "_mixedprec_dropped"
_TIE = 0x8000  # the one difference of bit patterns that 16 bits cannot hold


class DroppedBits:
    """Of this rank's part. Its tensors are replaced and never edited, so a shallow copy is a snapshot."""

    def __init__(self, dtype: torch.dtype, storage: torch.dtype) -> None:
        self.dtype, self.storage = dtype, storage
        self._rest: Tensor | None = None  # int16 differences from fp32 to bf16, and otherwise the values
        self._ties = torch.empty(0, dtype=torch.int64, device="cpu")

    @torch.no_grad()
    def keep(self, exact: Tensor) -> Tensor:
        """Returns the rounding of `exact`, for the caller to store."""
        exact = exact.detach().to(self.dtype)
        rounded = exact.to(self.storage)
        if exact.is_meta or torch.equal(rounded.to(self.dtype), exact):
            self._rest = None
        elif (self.dtype, self.storage) == (torch.float32, torch.bfloat16):
            rest = (exact.view(torch.int32) - rounded.float().view(torch.int32)).masked_fill_(exact.isnan(), 0)
            self._rest, self._ties = rest.to(torch.int16).cpu(), (rest.flatten() == _TIE).nonzero()[:, 0].cpu()
        else:
            self._rest = exact.to("cpu", copy=True)
        return rounded

    @torch.no_grad()
    def added_to(self, rounded: Tensor) -> Tensor:
        """The exact values, in new memory on the device of `rounded`."""
        exact = rounded.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        if self._rest is None:
            return exact
        rest = self._rest.to(rounded.device)
        if rest.is_floating_point():
            return torch.where(rest.to(self.storage) == rounded, rest, exact)
        wide = rest.to(torch.int32, memory_format=torch.contiguous_format)
        wide.view(-1)[self._ties.to(rounded.device)] = _TIE
        # A write to the shard's own memory may have left a zero, which has nothing to borrow from.
        exact.view(torch.int32).add_(wide.masked_fill_((rounded == 0) & (wide < 0), 0))
        return exact


def dropped_bits(tensor: Tensor) -> DroppedBits | None:
    bits = tensor.__dict__.get(DROPPED)
    return bits if bits is not None and bits.storage == tensor.dtype else None


def pass_on(source: Tensor, target: Tensor, shared: bool) -> None:
    """`target` holds the values of `source`: in the same memory if `shared`."""
    if (bits := dropped_bits(source)) is not None:
        vars(target)[DROPPED] = bits if shared else copy.copy(bits)
