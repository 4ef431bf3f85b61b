"""Attention on split tensors: the ranks trade their tokens for heads, attend over all tokens, and trade back.

So masks, windows, packed documents and the kernel stay as the model has them.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_mixedprec.compat.attention import around_attention_back_ends, multi_head_attention_body
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.distributed.cuts import Cut
from lightning_mixedprec.parallelize.context.rules import Args, Kwargs, argument, own_draws, rule_for
from lightning_mixedprec.parallelize.context.split_tensor import (
    Rule,
    SplitTensor,
    Trace,
    is_split,
    note_mixing,
    part_of,
    split,
    whole_of,
)

_BY_HEAD = {"s_aux": 0, "position_bias": 1}  # of transformers' arguments, with the dimension of their heads


def _heads_of(query: Any, key: Tensor, value: Tensor) -> Cut | None:
    """None where the ranks cannot each have some."""
    if not (is_split(query) and query.cut.dim == query.ndim - 2 and 3 <= query.ndim == key.ndim == value.ndim):
        return None
    heads, group = query.shape[-3], query.cut.group
    fits = heads >= group.size() and not (heads % key.shape[-3] or heads % value.shape[-3])
    return Cut(group, query.ndim - 3, heads) if fits else None


def _by_heads(tensor: Tensor, heads: Cut) -> Tensor:
    """Keys and values are repeated as far as it takes for each rank to have those of its queries."""
    count, ranks = tensor.shape[heads.dim], heads.group.size()
    needed = heads.length if heads.length % ranks else math.lcm(count, ranks)
    if needed != count:
        tensor = tensor.repeat_interleave(needed // count, heads.dim)
    to = Cut(heads.group, heads.dim, needed)
    note_mixing()
    return tensor.cut.moved(tensor.part, to) if is_split(tensor) and tensor.cut.dim != to.dim else part_of(tensor, to)


def _sdpa(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) < 3:
        return NotImplemented
    (query, key, value), mask = args[:3], argument(args, kwargs, 3, "attn_mask")
    by_batch = is_split(query) and query.cut.dim < query.ndim - 3 and query.ndim == key.ndim == value.ndim
    if (cut := query.cut if by_batch else _heads_of(query, key, value)) is None:
        return NotImplemented
    if mask is not None and type(mask) in (Tensor, SplitTensor, nn.Parameter):
        mask = part_of(mask, cut.on(cut.dim + mask.ndim - query.ndim))
    parts = [part_of(tensor, cut) if by_batch else _by_heads(tensor, cut) for tensor in (query, key, value)]
    with own_draws(cut, query.device) if argument(args, kwargs, 4, "dropout_p") else nullcontext():
        output = func(*parts, mask, *args[4:], **{name: kwargs[name] for name in kwargs if name != "attn_mask"})
    return split(output if by_batch else cut.moved(output, query.cut), query.cut)


def _multi_head(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return multi_head_attention_body()(*args, **kwargs)


_RULES: dict[str, Rule] = {"scaled_dot_product_attention": _sdpa, "multi_head_attention_forward": _multi_head}


def teach_split_tensors() -> None:
    SplitTensor.rule_for = staticmethod(lambda name: _RULES.get(name) or rule_for(name))
    reach_back_ends()


def reach_back_ends() -> None:
    around_attention_back_ends(_back_end)


class StandIn:
    """During the check it takes the place of back ends that need 16 bits, or a mask of their own kind."""

    is_on = False

    @staticmethod
    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *unused: Any, **kwargs: Any) -> Any:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output.transpose(1, 2).contiguous(), None


def _back_end(name: str | None, attend: Callable[..., Any]) -> Callable[..., Any]:
    """Eager attention and SDPA need nothing: they are made of operations that have rules."""
    if name in (None, "eager", "sdpa"):
        return attend
    return partial(_across_heads, StandIn.attend if StandIn.is_on else attend)


def _across_heads(attend: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(tensor, SplitTensor) for tensor in args):
        return attend(module, *args, **kwargs)
    query, heads = args[0], _heads_of(*args[:3]) if len(args) >= 3 and args[0].ndim == 4 else None
    mask = argument(args, kwargs, 3, "attention_mask")
    others = [value for name, value in kwargs.items() if name not in (*_BY_HEAD, "attention_mask")]
    # What else may go by head cannot be cut.
    is_unknown = any(t.is_floating_point() and query.shape[1] in t.shape for t in tensors_in((args[4:], others)))
    has_heads = len(getattr(mask, "shape", ())) == 4 and mask.shape[1] > 1
    if heads is None or is_unknown or (has_heads and not isinstance(mask, Tensor)):
        if Trace.current is not None:
            Trace.current.joined_for["attention"] = None
        args, kwargs = map_tensors(whole_of, (args, kwargs))
        return attend(module, *args, **kwargs)
    kwargs = {name: part_of(value, heads.on(_BY_HEAD.get(name, -1))) for name, value in kwargs.items()}
    kwargs.pop("attention_mask", None)
    parts = [_by_heads(tensor, heads) for tensor in args[:3]]
    with (
        Patch(module, "num_key_value_groups", parts[0].shape[1] // parts[1].shape[1]),
        own_draws(heads, query.device) if kwargs.get("dropout") else nullcontext(),
    ):
        output, weights = attend(module, *parts, part_of(mask, heads.on(1 if has_heads else -1)), *args[4:], **kwargs)
    tokens = query.cut.on(1)
    return split(heads.on(2).moved(output, tokens), tokens), None if weights is None else split(weights, heads)
