"""`linear_cross_entropy`.

Note [Gradients made in forward]
    Each piece of the logits is turned into its share of the gradients at once, which saves computing it again. The
    loss scale and the mean's divisor are not known yet, so the sums are kept in fp32, and backward multiplies and
    rounds them once. Under fp16 the piece's own gradient is lifted by a constant, or small probabilities would vanish.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.modules import assert_on_device, never_compiled
from lightning_mixedprec.core.dtypes import HALF_DTYPES, cpu_multiplies_bf16
from lightning_mixedprec.core.flops import FlopCounter
from lightning_mixedprec.loss.counts import COUNT
from lightning_mixedprec.loss.host_labels import most_counted

_PIECE = 2**28  # logits at a time; with fewer, a GPU spends its time on rereading the weight's gradient
_TILE = 64  # a GPU's fast matmuls need aligned sizes, which GPT-2's 50,257 is not
_VECTOR = 16  # Triton reads a row in vectors only if its length is a multiple of this
_SLAB = 1024  # rows at a time on a CPU, which widens into copies
_IN_CACHE = 2**18  # logits that one thread of a CPU scores at a time
_WORTH_LEAVING_OUT = 1 / 16  # of the rows
_FP16_LIFT = 2.0**14


@dataclass(frozen=True)
class Squash:
    """What a model does to its logits: `outer * tanh(inner * x)`, or `inner * x` where `outer` is None."""

    inner: float = 1.0
    outer: float | None = None

    def times(self, factor: float) -> "Squash":
        return Squash(self.inner * factor) if self.outer is None else Squash(self.inner, self.outer * factor)


@dataclass(frozen=True)
class TokenShare:
    """Among ranks that have the same batch. `total` sums a small tensor over them."""

    current: ClassVar["TokenShare | None"] = None
    rank: int
    ranks: int
    total: Callable[[Tensor], Tensor]
    has_peers: bool  # torch's fake backend plays one rank of many, and brings no values


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), labels)` in fp32, with at most half of the logits at a time.

    Args:
        hidden: Of shape (..., width).
        weight: Of shape (classes, width).
        labels: Class indices, with `hidden`'s shape but for its last dimension. They are not shifted.
        bias: Of shape (classes,).
        ignore_index: A label that adds no loss and is not counted.
        reduction: "mean" or "sum".
        softcap: Makes the logits `softcap * tanh(logits / softcap)`.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction={reduction!r} is not "mean" or "sum". For a loss per token use F.cross_entropy.')
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap={softcap!r} must be a positive number, or None.")
    if isinstance(weight, DTensor) or isinstance(hidden, DTensor):
        raise ValueError(
            "linear_cross_entropy was given a part of a sharded or tensor-parallel tensor. Read the head's weight "
            "inside a step method, and keep the head out of `blocks` and out of tensor parallelism."
        )
    fits = weight.ndim == 2 and hidden.shape == (*labels.shape, weight.shape[1])
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (hidden, weight, labels, bias) if tensor is not None)
        raise ValueError(
            "linear_cross_entropy takes hidden (..., width), weight (classes, width), labels (...) and "
            f"bias (classes,), but got {shapes}."
        )
    if labels.is_floating_point():
        raise ValueError(f"labels must be class indices, not {labels.dtype}. For probabilities use F.cross_entropy.")
    squash = Squash() if softcap is None else Squash(1 / softcap, softcap)
    dtype = matmul_dtype(hidden, weight)
    return loss_in_pieces(hidden, weight, bias, labels, dtype, squash, ignore_index, reduction == "mean")


def matmul_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    autocast = torch.is_autocast_enabled(hidden.device.type) and dtype != torch.float64
    return torch.get_autocast_dtype(hidden.device.type) if autocast else dtype


@never_compiled
def loss_in_pieces(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    dtype: torch.dtype,
    squash: Squash,
    ignore_index: int,
    mean: bool,
    most: int | None = None,
) -> Tensor:
    """`most` bounds the number of labels that count, where the caller knows more than `most_counted`."""
    if not torch.compiler.is_compiling():
        most = most_counted(labels, ignore_index) if most is None else most
    labels = labels.reshape(-1).to(hidden.device, torch.int64)
    ignored = labels == ignore_index
    known = ignored | ((labels >= 0) & (labels < len(weight)))
    assert_on_device(known.all(), f"A label is neither one of the {len(weight)} classes nor ignore_index.")
    used = len(labels) - ignored.sum()
    count = used if mean else labels.new_ones(())
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in (hidden, weight, bias)]
    rows, labels = hidden.reshape(-1, hidden.shape[-1]), labels.masked_fill(ignored, -1)
    size = _piece_size(len(rows), len(weight), padded_classes(len(weight)) if hidden.is_cuda else len(weight))
    if (kept := rows_to_keep(most, len(rows))) < len(rows):
        assert_on_device(used <= kept, "The loss got more labels than the batch has. Use fused_loss=False.")
        chosen = ignored.to(torch.uint8).argsort(stable=True)[:kept]
        rows, labels = rows.index_select(0, chosen), labels.index_select(0, chosen)
    share = TokenShare.current if TokenShare.current and TokenShare.current.ranks <= kept else None
    if share is not None:
        rows, labels = (tensor.tensor_split(share.ranks)[share.rank] for tensor in (rows, labels))
        size = min(size, max(len(rows) // 2, 1))
    with torch.autocast(hidden.device.type, enabled=False), FlopCounter.standing_for(len(ignored) / max(kept, 1)):
        loss = _InPieces.apply(rows, weight, bias, labels, count, dtype, squash, wanted, size)
        loss = loss if share is None else _Total.apply(share.total(loss))
    if not torch.compiler.is_compiling() and loss.grad_fn is not None:
        setattr(loss.grad_fn, COUNT, (used, mean))
    return loss


def rows_to_keep(most: int | None, rows: int) -> int:
    """See Note [Labels on the host]."""
    kept = rows if most is None else max(most + -most % 8, 8)
    return kept if kept <= rows * (1 - _WORTH_LEAVING_OUT) else rows


class _Total(torch.autograd.Function):
    """It only gives the ranks' sum a node that can hold the count."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _InPieces(torch.autograd.Function):
    """See Note [Gradients made in forward]. Ignored labels are negative."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        count: Tensor,
        dtype: torch.dtype,
        squash: Squash,
        wanted: list[bool],
        size: int,
    ) -> Tensor:
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (hidden, weight, bias)]
        tokens, classes, wide = len(hidden), len(weight), torch.promote_types(dtype, torch.float32)
        lift = _FP16_LIFT if dtype == torch.float16 else 1.0
        hidden, weight = hidden.to(dtype), _in_whole_tiles(weight, dtype)
        bias = None if bias is None else _in_whole_tiles(bias, dtype)

        losses = hidden.new_empty(tokens, dtype=wide)
        make = hidden.new_empty if tokens else hidden.new_zeros
        to_hidden = make(hidden.shape, dtype=wide) if wanted[0] else None
        to_weight = make(weight.shape, dtype=wide) if wanted[1] else None
        to_bias = hidden.new_zeros(len(weight), dtype=wide) if wanted[2] else None
        score = _triton_score(hidden.device) if hidden.is_cuda and wide == torch.float32 else _score
        for start in range(0, tokens, size):
            rows = slice(start, start + size)
            piece = F.linear(hidden[rows], weight, bias)
            score(piece, classes, labels[rows], losses[rows], squash, lift if any(wanted) else None)
            if to_hidden is not None:
                _multiply_into(to_hidden[rows], piece, weight, add=False)
            if to_weight is not None:
                _multiply_into(to_weight, piece.T, hidden[rows], add=start > 0)
            if to_bias is not None:
                to_bias += piece.sum(0, dtype=wide)
            del piece  # or two would be alive

        # As in torch, a mean over no label is NaN and has gradients of zero.
        factor = squash.inner * (1.0 if squash.outer is None else squash.outer) / lift / count.clamp(min=1).to(wide)
        ctx.save_for_backward(factor, to_hidden, *(None if s is None else s[:classes] for s in (to_weight, to_bias)))
        return losses.sum() / count

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The fused loss has no second derivative, which create_graph=True asks for. Use "
                "FSDP2Strategy(fused_loss=False), or F.cross_entropy in place of linear_cross_entropy."
            )
        factor, *sums = ctx.saved_tensors
        factor = factor * gradient
        gradients = [
            None if total is None else _scaled(total, factor, dtype)
            for total, dtype in zip(sums, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None, None, None, None, None


def _scaled(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    result, rows = torch.empty_like(total, dtype=dtype), _SLAB if total.is_cpu else len(total)
    for source, target in zip(total.split(rows), result.split(rows), strict=True):
        torch.mul(source, factor, out=target)
    return result


def _piece_size(tokens: int, classes: int, width: int) -> int:
    """No piece is over half of the logits, though it is padded to `width`."""
    pieces = math.ceil(max(2 * width / classes, tokens * width / _PIECE))
    size = max(1, min(math.ceil(tokens / pieces), tokens // 2))
    return size if size < _TILE else size - size % 8


def padded_classes(classes: int) -> int:
    return classes if classes % _VECTOR == 0 else classes + -classes % _TILE


def _in_whole_tiles(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Added classes have logits of zero, which stay zero and are not counted, so they add nothing to a gradient."""
    if not tensor.is_cuda or padded_classes(len(tensor)) == len(tensor):
        return tensor.to(dtype)
    padded = tensor.new_zeros((padded_classes(len(tensor)), *tensor.shape[1:]), dtype=dtype)
    padded[: len(tensor)] = tensor
    return padded


def _multiply_into(total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    if left.dtype not in HALF_DTYPES:
        total.addmm_(left, right, beta=int(add))
    elif total.is_cpu and left.dtype == torch.bfloat16 and cpu_multiplies_bf16():
        # Only CUDA has a matmul that widens its result. This rounds a piece's product, as the plain loss does.
        for part, rows in zip(total.split(_SLAB), left.split(_SLAB), strict=True):
            (part.add_ if add else part.copy_)(rows @ right)
    elif not total.is_cuda:
        for index, (columns, rows) in enumerate(zip(left.split(_SLAB, 1), right.split(_SLAB), strict=True)):
            total.addmm_(columns.to(total.dtype), rows.to(total.dtype), beta=int(add or index > 0))
    elif add:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        torch.mm(left, right, out_dtype=total.dtype, out=total)


def _score(padded: Tensor, classes: int, labels: Tensor, losses: Tensor, squash: Squash, lift: float | None) -> None:
    """Fill `losses`. Given `lift`, overwrite the logits with that times their gradient, less `squash`'s factors."""
    size = max(1, _IN_CACHE // classes) * torch.get_num_threads() if padded.is_cpu else len(padded)
    counted, places = (labels >= 0)[:, None], labels.clamp(min=0)[:, None]
    parts = (tensor.split(size) for tensor in (padded[:, :classes], counted, places, losses[:, None]))
    for logits, counts, place, loss in zip(*parts, strict=True):
        values = logits.to(losses.dtype).contiguous()  # in fp32 these are the logits themselves
        steepness = None
        if squash.inner != 1:
            values *= squash.inner
        if squash.outer is not None:
            steepness = 1 - values.tanh_().square()
            values *= squash.outer
        # From the likeliest class, whose probability cannot underflow. That takes one exponential of each logit.
        gap = values.amax(1, keepdim=True) - values.gather(1, place)
        torch.softmax(values, 1, out=values)
        loss.copy_((gap - values.amax(1, keepdim=True).log_()).where(counts, 0))
        if lift is not None:
            values.scatter_add_(1, place, values.new_full(place.shape, -1))
            if lift != 1 or not (counts.is_cpu and counts.all()):
                values *= counts * lift
            logits.copy_(values if steepness is None else values.mul_(steepness))


@cache
def _triton_score(device: torch.device) -> Any:
    """Tries the kernel once, since Triton can be there and yet lack a C compiler or support for the device."""
    logits = torch.zeros(1, _VECTOR, dtype=torch.float32, device=device)
    losses = logits.new_zeros(1)
    try:
        score = import_module("lightning_mixedprec.loss.triton_score").score
        score(logits, _VECTOR, losses.long(), losses, Squash(), None)
        if not math.isclose(losses.item(), math.log(_VECTOR), rel_tol=1e-4):
            raise RuntimeError("its trial run gave a wrong result")
    except Exception as error:
        warnings.warn(
            f"The fused loss is using plain tensor operations, which are slower and take more memory than its Triton "
            f"kernel. That cannot run here ({error}). Install `triton` and a C compiler.",
            stacklevel=2,
        )
        return _score
    return score
