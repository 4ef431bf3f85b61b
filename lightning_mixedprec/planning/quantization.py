"""What a quantized weight holds, which its shape and dtype do not show."""

from dataclasses import dataclass

from torch import Tensor

from lightning_mixedprec.compat.bitsandbytes import describe_weight
from lightning_mixedprec.core.packing import packing_of


@dataclass(frozen=True)
class Quantized:
    kind: str
    format: str
    count: int  # of the parameters that it stands for
    data_bytes: int  # what is sharded
    scale_bytes: int = 0  # what every rank holds whole
    packed: bool = False  # whether it is sharded as one row of bytes. See Note [Packed weights].

    @classmethod
    def of(cls, weight: Tensor) -> "Quantized | None":
        if packing := packing_of(weight):
            return cls(packing.kind.__name__, packing.format, packing.shape.numel(), packing.nbytes, packed=True)
        if described := describe_weight(weight):
            kind, count, scales = described
            return cls(kind, kind, count, weight.numel() * weight.itemsize, sum(scale.nbytes for scale in scales))
        return None
