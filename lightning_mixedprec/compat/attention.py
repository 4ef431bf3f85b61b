"""Reaching the attention that torch's and transformers' layers call from within."""

import sys
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch.nn.functional as F

from lightning_mixedprec.compat.patch import MethodPatch

Attend = Callable[..., Any]
_PATCHED: set[Callable[..., Any]] = set()


@cache
def multi_head_attention_body() -> Attend:
    """`F.multi_head_attention_forward`, which then hands a tensor subclass each of its operations and not itself."""
    stock: Any = F.multi_head_attention_forward
    names = {**stock.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)


def around_attention_back_ends(change: Callable[[str | None, Attend], Attend]) -> None:
    """From now on transformers' layers get `change(name, function)` for their back end.

    That lasts, since a layer may run again in any backward pass.
    """
    library = sys.modules.get("transformers.modeling_utils")
    if library is not None and change not in _PATCHED:
        _PATCHED.add(change)
        MethodPatch(library.ALL_ATTENTION_FUNCTIONS, "get_interface", _changed, change)


def _changed(find: Callable[..., Attend], change: Any, attn_implementation: str | None, default: Attend) -> Attend:
    return change(attn_implementation, find(attn_implementation, default))
