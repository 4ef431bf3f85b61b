"""How many samples and tokens a batch has."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_mixedprec.core.containers import tensors_in


class InputSize(NamedTuple):
    samples: int
    tokens: int
    elements: int  # of the input
    pairs: int  # of elements within a sample
    length: int = 0  # of a row of tokens
    mask: Tensor | None = None

    def without_padding(self) -> tuple[Any, Any, Any]:
        """Tokens, elements and pairs. With a mask they stay on its device."""
        if self.mask is None:
            return self.tokens, self.elements, self.pairs
        lengths = (self.mask != 0).sum(1, dtype=torch.float32)
        share, squares = lengths.sum() / self.mask.numel(), lengths.square().mean() / self.mask.shape[1] ** 2
        return share * self.tokens, share * self.elements, squares * self.pairs


def size_of(batch: Any) -> InputSize:
    """The input is `input_ids`, or the first tensor. Rows of integers are tokens."""
    main, mask = _named(batch, "input_ids"), _named(batch, "attention_mask")
    if main is None:
        tensors = [tensor for tensor in tensors_in(dict(batch) if isinstance(batch, Mapping) else batch) if tensor.ndim]
        main = next((tensor for tensor in tensors if tensor.ndim > 1), next(iter(tensors), None))
    if main is None or main.is_nested or not main.numel():
        return InputSize(0, 0, 1, 1)
    is_text = main.ndim == 2 and main.dtype in (torch.int64, torch.int32)
    mask = mask if mask is not None and mask.ndim == 2 and mask.shape == main.shape[:2] else None
    pairs, length = main.numel() ** 2 // len(main), main.shape[1] if is_text or main.ndim == 3 else 0
    return InputSize(len(main), main.numel() * is_text, main.numel(), pairs, length, mask)


def _named(batch: Any, name: str) -> Tensor | None:
    """The first tensor of that name, at any depth."""
    found = batch.get(name) if isinstance(batch, Mapping) else getattr(batch, name, None)
    if isinstance(found, Tensor):
        return found
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else ()
    return next((found for part in islice(parts, 16) if (found := _named(part, name)) is not None), None)
