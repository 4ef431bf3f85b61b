"""The CPU's code for operators that torch has only on CUDA. They are given 16-bit tensors in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _attention_weights(
    query: Tensor, key: Tensor, bias: Tensor | None, causal: bool, scale: float, dropout: float, seed: Tensor
) -> tuple[Tensor, Tensor]:
    """The probabilities, and dropout's factor for each."""
    scores = query @ _for_each_head(key, query).mT * scale
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    if not dropout:
        return weights, weights.new_ones(())
    generator = torch.Generator().manual_seed(int(seed.view(torch.int64).flatten()[0]))
    return weights, (torch.rand(weights.shape, generator=generator) >= dropout) / (1 - dropout)


def _for_each_head(grouped: Tensor, query: Tensor) -> Tensor:
    return grouped.repeat_interleave(query.shape[1] // grouped.shape[1], 1)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Any, dropout: float, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The output, and the seed from which the backward pass draws the same mask."""
    seed = torch.randint(2**31, ())
    weights, kept = _attention_weights(query, key, bias, causal, scale or query.shape[-1] ** -0.5, dropout, seed)
    return (weights * kept) @ _for_each_head(value, query), seed


def _attend_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Any, dropout: float, causal: bool, scale: Any,
    seed: Tensor,
) -> tuple[Tensor, ...]:  # fmt: skip
    scale = scale or query.shape[-1] ** -0.5
    weights, kept = _attention_weights(query, key, bias, causal, scale, dropout, seed)
    to_weights = gradient @ _for_each_head(value, query).mT * kept
    to_scores = weights * (to_weights - (to_weights * weights).sum(-1, keepdim=True))
    by_head = to_scores.mT @ query * scale, (weights * kept).mT @ gradient
    to_key, to_value = (part.unflatten(1, (key.shape[1], -1)).sum(2) for part in by_head)
    return to_scores @ _for_each_head(key, query) * scale, to_key, to_value, to_scores


def _flash(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0, causal: bool = False, *_: Any, scale: Any = None
) -> tuple[Any, ...]:
    output, seed = _attend(query, key, value, None, dropout, causal, scale)
    return output, *[None] * 5, seed.repeat(2).view(torch.uint64)


def _flash_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: Any = None) -> Any:
    dropout, causal, seed, _ = rest[-4:]
    return _attend_backward(gradient, query, key, value, None, dropout, causal, scale, seed)


def _efficient(
    query: Tensor, key: Tensor, value: Tensor, bias: Any, _: bool, dropout: float = 0, causal: bool = False,
    scale: Any = None,
) -> tuple[Any, ...]:  # fmt: skip
    output, seed = _attend(query, key, value, bias, dropout, causal, scale)
    return output, None, seed


def _efficient_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Any, output: Tensor, log_sum: Tensor,
    seed: Tensor, offset: Tensor, dropout: float, wanted: Any, causal: bool = False, scale: Any = None,
) -> Any:  # fmt: skip
    return _attend_backward(gradient, query, key, value, bias, dropout, causal, scale, seed)


def _lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, *biases: Any) -> tuple[Tensor, ...]:
    enter, forget, candidate, leave = sum((bias for bias in biases if bias is not None), inputs + hidden).chunk(4, 1)
    enter, forget, candidate, leave = gates = enter.sigmoid(), forget.sigmoid(), candidate.tanh(), leave.sigmoid()
    cell = forget * cell + enter * candidate
    return leave * cell.tanh(), cell, torch.cat(gates, 1)


def _lstm_cell_backward(to_hidden: Any, to_cell: Any, before: Tensor, after: Tensor, gates: Tensor, _: bool) -> Any:
    enter, forget, candidate, leave = gates.chunk(4, 1)
    to_hidden, to_cell = (0 if gradient is None else gradient for gradient in (to_hidden, to_cell))
    to_cell = to_cell + to_hidden * leave * (1 - after.tanh().square())
    parts = (
        to_cell * candidate * enter * (1 - enter),
        to_cell * before * forget * (1 - forget),
        to_cell * enter * (1 - candidate.square()),
        to_hidden * after.tanh() * leave * (1 - leave),
    )
    to_gates = torch.cat(parts, 1)
    return to_gates, to_cell * forget, to_gates.sum(0)


def _gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    reset, update, _ = (inputs + hidden).sigmoid().chunk(3, 1)
    remembered = hidden.chunk(3, 1)[2]
    new = (inputs.chunk(3, 1)[2] + reset * remembered).tanh()
    return new + update * (state - new), torch.cat((reset, update, new, state, remembered), 1)


def _gru_cell_backward(gradient: Tensor, saved: Tensor, _: bool) -> tuple[Tensor, ...]:
    reset, update, new, state, remembered = saved.chunk(5, 1)
    to_new = gradient * (1 - update) * (1 - new.square())
    gates = to_new * remembered * reset * (1 - reset), gradient * (state - new) * update * (1 - update)
    to_inputs, to_hidden = torch.cat((*gates, to_new), 1), torch.cat((*gates, to_new * reset), 1)
    return to_inputs, to_hidden, gradient * update, to_inputs.sum(0), to_hidden.sum(0)


def _scaled_mm(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, bias: Any = None, *_: Any, **__: Any
) -> Tensor:
    product = (left.float() * left_scale) @ (right.float() * right_scale)
    return product if bias is None else product + bias


def embedding_backward_for_few(
    gradient: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool
) -> Tensor:
    """In the gradient's own 16 bits. CUDA's kernel for up to 3,072 indices sums 32 rows in fp32, and then rounds."""
    rows, indices = gradient.reshape(indices.numel(), gradient.shape[-1]).float(), indices.flatten()
    if by_frequency:  # another kernel
        return torch.ops.aten.embedding_dense_backward(rows, indices, count, padding, True)
    total = gradient.new_zeros(count, rows.shape[1])
    for some, theirs in zip(indices.split(32), rows.split(32), strict=True):
        distinct, places = some.unique(return_inverse=True)
        total[distinct] += theirs.new_zeros(len(distinct), rows.shape[1]).index_add_(0, places, theirs).to(total.dtype)
    if padding >= 0:
        total[padding] = 0
    return total


def _by_channel(values: Tensor | None, like: Tensor, otherwise: float = 0) -> Any:
    return otherwise if values is None else values.view(-1, *[1] * (like.ndim - 2))


def _channel_sums(values: Tensor) -> Tensor:
    return values.transpose(0, 1).flatten(1).sum(1)


def _norm_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.transpose(0, 1).flatten(1), 1, correction=0)
    return mean, (variance + eps).rsqrt()


def _norm_statistics_of_ranks(
    x: Tensor, means: Tensor, scales: Tensor, running_mean: Any, running_var: Any, momentum: float, eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (scales.pow(-2) - eps + (means - mean).square()) / total
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(x: Tensor, weight: Any, bias: Any, mean: Tensor, scale: Tensor, eps: float) -> Tensor:
    return (x - _by_channel(mean, x)) * _by_channel(scale, x) * _by_channel(weight, x, 1) + _by_channel(bias, x)


def _norm_backward_sums(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, *_: Any) -> tuple[Tensor, ...]:
    plain, centred = _channel_sums(gradient), _channel_sums(gradient * (x - _by_channel(mean, x)))
    return plain, centred, centred * scale, plain


def _norm_backward(
    gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, plain: Tensor, centred: Tensor,
    counts: Tensor,
) -> Tensor:  # fmt: skip
    shared = _by_channel(plain, x) + (x - _by_channel(mean, x)) * _by_channel(scale.square() * centred, x)
    return (gradient - shared / counts.sum()) * _by_channel(scale, x) * _by_channel(weight, x, 1)


STAND_INS: dict[str, Callable[..., Any]] = {
    "aten::mm.dtype": lambda a, b, dtype, out=None: a @ b,
    "aten::addmm.dtype": lambda c, a, b, dtype, out=None, **factors: torch.addmm(c, a, b, **factors),
    "aten::_softmax": lambda x, dim, widen, out=None: x.softmax(dim),
    "aten::_log_softmax": lambda x, dim, widen, out=None: x.log_softmax(dim),
    # A CPU's reads a buffer that CUDA's forward pass leaves empty.
    "aten::log_sigmoid_backward": lambda gradient, x, buffer, grad_input=None: gradient * (-x).sigmoid(),
    "aten::_conv_depthwise2d": lambda x, weight, size, *rest: torch.conv2d(x, weight, *rest, x.shape[1]),
    "aten::batch_norm_stats": _norm_statistics,
    "aten::batch_norm_gather_stats_with_counts": _norm_statistics_of_ranks,
    "aten::batch_norm_elemt": _normalize,
    "aten::batch_norm_backward_reduce": _norm_backward_sums,
    "aten::batch_norm_backward_elemt": _norm_backward,
    "aten::_scaled_mm": _scaled_mm,
    "aten::_scaled_dot_product_flash_attention": _flash,
    "aten::_scaled_dot_product_flash_attention_backward": _flash_backward,
    "aten::_scaled_dot_product_efficient_attention": _efficient,
    "aten::_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "aten::_thnn_fused_lstm_cell": _lstm_cell,
    "aten::_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "aten::_thnn_fused_gru_cell": _gru_cell,
    "aten::_thnn_fused_gru_cell_backward": _gru_cell_backward,
}
