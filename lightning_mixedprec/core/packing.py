"""A quantized tensor subclass, such as torchao's, as one row of bytes.

Note [Packed weights]
    Such a tensor is a wrapper around codes and scales, and supports few operations. FSDP2 could split only some kinds,
    and only over rank counts that divide their blocks. So a frozen one is sharded as its inner tensors' bytes, laid end
    to end, which any code can broadcast, offload, save and split. The working copy is the wrapper again, around views
    of the gathered bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.core.dtypes import dtype_name

PACKING = "_mixedprec_packing"  # on a shard of such bytes
QUANTIZER = "_mixedprec_quantizer"  # on a weight that is still in its file, and is quantized as it is read
_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Packing:
    """Where one tensor lies in the bytes. A wrapper has `inner` ones, and no bytes of its own."""

    kind: Any
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    start: int
    end: int
    inner: dict[str, "Packing"]
    context: Any = None

    @classmethod
    def of(cls, tensor: Any, start: int = 0) -> "Packing":
        if not _is_wrapper(tensor):
            dense = torch.empty_like(tensor, device="meta").stride()
            return cls(Tensor, tensor.shape, dense, tensor.dtype, start, start + tensor.nbytes, {})
        names, context = tensor.__tensor_flatten__()
        inner, end = {}, start
        for name in names:
            inner[name] = cls.of(getattr(tensor, name), end + -end % _ALIGNMENT)
            end = inner[name].end
        return cls(type(tensor), tensor.shape, tensor.stride(), tensor.dtype, start, end, inner, context)

    @property
    def nbytes(self) -> int:
        return self.end - self.start

    @property
    def format(self) -> str:
        """Bytes that were packed in one format mean nothing in another."""
        own = f"{dtype_name(self.dtype)}{list(self.shape)}"
        inner = ", ".join(packing.format for packing in self.inner.values())
        return f"{self.kind.__name__} {own} of ({inner})" if inner else own

    def pack(self, tensor: Tensor) -> Tensor:
        data = torch.zeros(self.end, dtype=torch.uint8, device=tensor.device)
        self._write(tensor, data)
        return data

    def unpack(self, data: Tensor, copy: bool = False) -> Any:
        """The wrapper, around views of `data` or around copies."""
        if not self.inner:
            view = data[self.start : self.end].view(self.dtype).as_strided(self.shape, self.stride)
            return view.clone() if copy else view
        inner = {name: packing.unpack(data, copy) for name, packing in self.inner.items()}
        tensor = self.kind.__tensor_unflatten__(inner, self.context, self.shape, self.stride)
        # A context may name the device on which the tensor was made.
        return tensor if tensor.device == data.device else tensor.to(data.device)

    def _write(self, tensor: Tensor, data: Tensor) -> None:
        for name, packing in self.inner.items():
            packing._write(getattr(tensor, name), data)
        if not self.inner:
            self.unpack(data).copy_(tensor.detach())


def packing_of(tensor: Tensor) -> Packing | None:
    """For a frozen quantized wrapper, for one that is yet to be read, and for a shard of one's bytes."""
    attributes = vars(tensor)
    if PACKING in attributes:
        return attributes[PACKING]
    if QUANTIZER in attributes:
        return _packing_after(attributes[QUANTIZER], tensor.shape, tensor.dtype)
    return Packing.of(tensor) if is_quantized_wrapper(tensor) else None


def packed(tensor: Tensor) -> Tensor:
    """The bytes of a quantized wrapper. Any other tensor is returned as it is."""
    return Packing.of(tensor).pack(tensor) if is_quantized_wrapper(tensor) else tensor


def is_quantized_wrapper(tensor: object) -> bool:
    return _is_wrapper(tensor) and any(hasattr(tensor, codes) for codes in ("qdata", "quantized_data", "tensor_impl"))


def _is_wrapper(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and hasattr(tensor, "__tensor_flatten__")


@lru_cache(maxsize=256)
def _packing_after(quantizer: Callable[[Tensor], Tensor], shape: torch.Size, dtype: torch.dtype) -> Packing:
    return Packing.of(quantizer(torch.empty(shape, dtype=dtype, device="meta")))
