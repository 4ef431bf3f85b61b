"""Having a CPU allocate what a GPU would. Only shapes and dtypes need to be right."""

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mixedprec.compat.operations import autocast_rules, has_cuda_autocast_rule
from lightning_mixedprec.compat.optim import taking_foreach_on_cpu
from lightning_mixedprec.compat.patch import Patch, do_nothing
from lightning_mixedprec.core.self_check import FirstBatches
from lightning_mixedprec.loss import cross_entropy
from lightning_mixedprec.optim import kernels
from lightning_mixedprec.parallelize import resident, tile_check
from lightning_mixedprec.precision import autocast_rules as our_rules

# From torch's list of the operators that CUDA's autocast runs in fp32: those that activations pass through.
_IN_FP32 = (
    *("layer_norm", "group_norm", "softmax.int", "log_softmax.int", "softplus", "pow.Tensor_Scalar"),
    *("exp", "log", "log1p", "rsqrt", "reciprocal", "sum", "sum.dim_IntList", "cumsum"),
)


def as_on_gpu(memory: int) -> ExitStack:
    """Returns what undoes it."""
    rules: dict[tuple[str, str], Any] = {("aten::dropout", "cpu"): _dropout, ("aten::rms_norm", "cpu"): _rms_norm}
    for name in _IN_FP32:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        rules[op.name(), "cpu"] = partial(our_rules.in_fp32, op)
    patches = ExitStack()
    for patch in (
        autocast_rules(rules),
        taking_foreach_on_cpu(),
        Patch(F, "scaled_dot_product_attention", partial(_attention, F.scaled_dot_product_attention)),
        Patch(resident, "memory_of", lambda *unused: memory),
        # Our GPU kernels allocate nothing.
        Patch(kernels, "_load", lambda device_type: do_nothing),
        Patch(cross_entropy, "_score", do_nothing),
        Patch(cross_entropy, "_multiply_into", do_nothing),
        # There are no values to compare.
        Patch(FirstBatches, "is_due", lambda *unused: False),
        Patch(tile_check, "_results", lambda *unused: []),
        Patch(tile_check, "without_dispatch_modes", nullcontext),
    ):
        patches.enter_context(patch)
    return patches


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """It keeps a mask of bytes."""
    return torch.native_dropout(x, p, True)[0] if train and p else x


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """One kernel, which keeps as much as layer norm's."""
    x = x.float() if has_cuda_autocast_rule("aten::rms_norm") else x
    return torch.native_layer_norm(x, shape, None if weight is None else weight.to(x.dtype), None, 1e-5)[0]


def _attention(stock: Any, /, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A CPU would hold the whole matrix for dropout, and for values that are narrower than the keys."""
    kwargs = dict(zip(("attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs | {"dropout_p": 0.0}
    if (missing := query.shape[-1] - value.shape[-1]) > 0:
        return stock(query, key, F.pad(value, (0, missing)), **kwargs)[..., :-missing]
    return stock(query, key, value, **kwargs)
