"""Whether documents that share a row see each other, read from the mask that an attention layer is given."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

# With one of these a kernel separates the documents, and needs no mask.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")


class Packing:
    """Follows the calls of one step. A document starts where `position_ids` fall back and count up again."""

    def __init__(self) -> None:
        self._positions: Tensor | None = None
        self._starts: list[list[int]] = []

    def leaks_in(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
        names = list(inspect.signature(module.forward).parameters)
        given = dict(zip(names, args, strict=False)) | kwargs
        positions = given.get("position_ids")
        if isinstance(positions, Tensor) and positions.ndim == 2 and positions is not self._positions:
            steps = positions.diff()
            self._positions, self._starts = positions, ((steps[:, :-1] < 0) & (steps[:, 1:] == 1)).nonzero().tolist()
        if not self._starts or "attention_mask" not in names or any(map(_takes_mask, list(module.modules())[1:])):
            return False
        assert self._positions is not None
        hidden = next((value for value in given.values() if isinstance(value, Tensor)), None)
        if hidden is None or hidden.ndim != 3 or hidden.shape[1] != self._positions.shape[1]:
            return False  # another sequence, such as an image's patches
        if any(given.get(name) is not None for name in _BOUNDARIES):
            return False
        return any(_sees(module, given, row, last + 1, last) for row, last in self._starts)


def _takes_mask(module: nn.Module) -> bool:
    return "attention_mask" in inspect.signature(module.forward).parameters


def _sees(module: nn.Module, given: Mapping[str, Any], row: int, query: int, key: int) -> bool:
    mask = given.get("attention_mask")
    if mask is None:  # FlashAttention then reads the positions itself
        return "flash" not in str(getattr(getattr(module, "config", None), "_attn_implementation", ""))
    if hasattr(mask, "mask_mod"):  # FlexAttention's
        return bool(mask.mask_mod(*torch.tensor([row, 0, query, key], device=mask.kv_indices.device)))
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 4) or mask.shape[-1] <= key:
        return False
    if mask.ndim == 2:
        return bool(mask[row % len(mask), key])
    entry = mask[row % len(mask), 0, query % mask.shape[2], key]
    return bool(entry > -1e4 if entry.is_floating_point() else entry)
