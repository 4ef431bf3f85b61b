"""What the audit knows of torch's kernels."""

import math
from typing import Any

from torch import Tensor

from lightning_mixedprec.compat.operations import Operation

# Where the first of the two matrices stands among the arguments.
_MATMULS = {
    "mm": 0,
    "bmm": 0,
    "mv": 0,
    "addmm": 1,
    "baddbmm": 1,
    "addbmm": 1,
    "addmv": 1,
    "_scaled_mm": 0,
    "_grouped_mm": 0,
}
_ELEMENTWISE = frozenset({"add", "sub", "rsub", "mul", "div", "where", "cat", "addcmul", "maximum", "minimum", "lerp"})
# The gradients that these compute can be far smaller than those that they are given.
_SHRINKING = frozenset({"_to_copy", "mul", "div", "mm", "bmm", "convolution_backward", "native_layer_norm_backward"})
_SHRINKING |= {"_softmax_backward_data", "_log_softmax_backward_data", "sigmoid_backward", "mse_loss_backward"}


def promotes(operation: Operation) -> bool:
    return operation.name in _ELEMENTWISE


def can_shrink_gradients(operation: Operation) -> bool:
    return operation.name in _SHRINKING and not operation.written


def product_of(operation: Operation, result: Any) -> tuple[int, list[Tensor]] | None:
    """For a matmul, a convolution or fused attention: its FLOPs and its factors."""
    name, args = operation.name, operation.args
    if name in _MATMULS:
        first, second = args[_MATMULS[name] : _MATMULS[name] + 2]
        return 2 * first.numel() * (second.shape[-1] if second.ndim > 1 else 1), [first, second]
    if name == "convolution":
        image, weight, transposed = args[0], args[1], args[6]
        return 2 * (image if transposed else result).numel() * math.prod(weight.shape[1:]), [image, weight]
    if is_attention(operation):
        query, key, value = args[:3]
        return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]), [
            query,
            key,
            value,
        ]
    return None


def is_attention(operation: Operation) -> bool:
    return operation.name.startswith("_scaled_dot_product") and "backward" not in operation.name


def model_sizes(operation: Operation, factors: list[Tensor], weights: list[Tensor]) -> set[int]:
    """The sizes that the model fixes, as against batch sizes and sequence lengths."""
    if operation.name == "convolution":
        weight, groups = factors[1], operation.args[8]
        return {weight.shape[0] // groups, weight.shape[1]}
    if is_attention(operation):
        return {factor.shape[-1] for factor in factors}
    return {size for weight in weights for size in weight.shape[-2:]}
