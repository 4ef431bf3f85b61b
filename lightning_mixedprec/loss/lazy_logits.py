"""Logits that are not computed until someone reads them.

Note [Lazy logits]
    Between its head and `F.cross_entropy` a model scales, caps, widens, slices and reshapes the logits. Each of those
    gives new lazy logits, and `F.cross_entropy` then runs in pieces. Any other use computes them, as the model would
    have, so no model's code needs to be known. All that came from one call of the head are computed together, so that
    views share memory and see each other's edits.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_mixedprec.compat.autograd import saving_plainly
from lightning_mixedprec.compat.modules import (
    map_tensors,
    never_compiled,
    tensor_without_storage,
    without_torch_function,
)
from lightning_mixedprec.compat.operations import without_dispatch_modes
from lightning_mixedprec.compat.patch import do_nothing
from lightning_mixedprec.core.self_check import Sketch, difference, rounding
from lightning_mixedprec.loss.cross_entropy import Squash, TokenShare, loss_in_pieces
from lightning_mixedprec.loss.host_labels import most_counted

_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu")),
    *(Tensor.requires_grad.__get__, Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),  # type: ignore[attr-defined]
}
_MULTIPLYING = {Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul}
_DIVIDING = {Tensor.div, Tensor.__truediv__, torch.div}
_ADDING = {Tensor.add, Tensor.__add__, Tensor.__radd__, torch.add}
_CHECKED_TOKENS = 16
_RESHAPING = {Tensor.view, Tensor.reshape, Tensor.flatten, torch.reshape, torch.flatten}

Step = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Projection:
    """One call of a head."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    on_read: Callable[[str], None]
    with_graph: bool
    made: list["weakref.ref[LazyLogits]"] = field(default_factory=list)
    bypassed: bool = False  # a loss has been computed whose gradient does not pass through the logits
    is_checked: bool = False  # see Note [Self-checks]
    on_difference: Callable[[str], None] = do_nothing
    most_counted: Callable[[Tensor, int], int | None] = most_counted

    def detach_from_model(self) -> None:
        """Copy the weights, which may be freed or updated before the logits are read."""
        self.weight = self.weight.to(self.dtype, copy=True)
        self.bias = None if self.bias is None else self.bias.to(self.dtype, copy=True)


@dataclass(frozen=True)
class _Recipe:
    projection: Projection
    dtype: torch.dtype
    rows: Tensor  # the hidden states, sliced and reshaped as the logits have been
    squash: Squash
    steps: tuple[Step, ...] = ()  # all that has been done to the logits
    added: Tensor | None = None  # a bias that is added after the head, as BART's is

    def compute(self, *inputs: Tensor, known: dict[tuple[Step, ...], Tensor] | None = None) -> Tensor:
        """`known` holds, and gets, what the logits are after each list of steps."""
        known = {} if known is None else known
        with torch.autocast(inputs[0].device.type, enabled=False):
            if () not in known:
                known[()] = F.linear(*(tensor.to(self.projection.dtype) for tensor in inputs))
            for count, step in enumerate(self.steps, 1):
                if self.steps[:count] not in known:
                    known[self.steps[:count]] = step(known[self.steps[: count - 1]])
        return known[self.steps]

    @property
    def inputs(self) -> list[Tensor]:
        projection = self.projection
        return [tensor for tensor in (projection.hidden, projection.weight, projection.bias) if tensor is not None]


def lazy_logits(projection: Projection) -> Tensor:
    return _from_recipe(_Recipe(projection, projection.dtype, projection.hidden, Squash()))


def _from_recipe(recipe: _Recipe) -> Tensor:
    logits = _InGraph.apply(recipe, *recipe.inputs)
    recipe.projection.made.append(weakref.ref(logits))
    return logits


class _InGraph(torch.autograd.Function):
    """Autograd sees lazy logits themselves only where they are given to a custom `Function`, such as another loss."""

    @staticmethod
    def forward(ctx: Any, recipe: _Recipe, *inputs: Tensor) -> Tensor:
        ctx.recipe = recipe
        shape = *recipe.rows.shape[:-1], len(recipe.projection.weight)
        logits = tensor_without_storage(LazyLogits, shape, recipe.dtype, recipe.rows.device)
        logits.recipe = recipe
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.recipe.inputs]
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.recipe.compute(*inputs), inputs, gradient)


class LazyLogits(Tensor):
    """See Note [Lazy logits]."""

    recipe: _Recipe
    computed: Tensor | None = None

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIBING:
            with without_torch_function():
                return func(*args, **kwargs)
        if func in (Tensor.register_hook, Tensor.retain_grad) and args[0].recipe.projection.bypassed:
            raise RuntimeError(
                f"{func.__name__} was called on logits whose loss ran in pieces, so that loss gives them no gradient. "
                "Use FSDP2Strategy(fused_loss=False), or compute the loss yourself after this call."
            )
        if args and isinstance(args[0], LazyLogits) and args[0].computed is None:
            recipe = args[0].recipe
            if func is F.cross_entropy and (loss := _fused_loss(recipe, *args[1:], **kwargs)) is not None:
                return loss
            if not kwargs and (following := _followed(recipe, func, args[1:])) is not None:
                step = lambda logits, rest=args[1:]: func(logits, *rest)  # noqa: E731
                return _from_recipe(replace(following, steps=(*recipe.steps, step)))
        return _on_computed(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_computed(func, args, kwargs or {}, below_autograd=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read("pickle").__reduce_ex__(protocol)

    def read(self, reader: str) -> Tensor:
        if self.computed is None:
            projection, known = self.recipe.projection, {}  # type: ignore[var-annotated]
            projection.on_read(reader)
            related = [logits for reference in projection.made if (logits := reference()) is not None]
            # Whoever reads first may want no gradient, and a later reader may.
            with torch.inference_mode(False), torch.set_grad_enabled(projection.with_graph):
                for logits in related:
                    logits.computed = logits.recipe.compute(*logits.recipe.inputs, known=known)
        assert self.computed is not None
        return self.computed


def _on_computed(func: Any, args: Any, kwargs: Any, below_autograd: bool = False) -> Any:
    def computed(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, LazyLogits):
            return tensor
        if below_autograd and tensor.computed is None:  # no graph can be recorded here, so this is not kept
            tensor.recipe.projection.on_read(func.__name__)
            return tensor.recipe.compute(*tensor.recipe.inputs)
        return tensor.read(getattr(func, "__name__", "a function"))

    args, kwargs = map_tensors(computed, (tuple(args), kwargs))
    with without_torch_function():
        return func(*args, **kwargs)


def _followed(recipe: _Recipe, func: Any, rest: tuple[Any, ...]) -> _Recipe | None:
    """The recipe after `func(logits, *rest)`, if the loss can still run in pieces."""
    if torch.is_grad_enabled() != recipe.projection.with_graph:
        return None
    by_number = len(rest) == 1 and type(rest[0]) in (int, float) and rest[0] != 0
    if func in _MULTIPLYING and by_number:
        return replace(recipe, squash=recipe.squash.times(rest[0]))
    if func in _DIVIDING and by_number:
        return replace(recipe, squash=recipe.squash.times(1 / rest[0]))
    if func in _ADDING and len(rest) == 1 and _is_bias(rest[0], recipe):
        added = rest[0].flatten().clone() if recipe.added is None else recipe.added + rest[0].flatten()
        return replace(recipe, dtype=torch.promote_types(recipe.dtype, added.dtype), added=added)
    if func in (torch.tanh, Tensor.tanh) and recipe.squash.outer is None:
        return replace(recipe, squash=Squash(recipe.squash.inner, 1.0))
    if func is Tensor.float or (func is Tensor.to and len(rest) == 1 and rest[0] is torch.float32):
        return replace(recipe, dtype=torch.float32)
    if func is Tensor.contiguous:
        return recipe
    rows, classes = recipe.rows, len(recipe.projection.weight)
    if func in _RESHAPING:
        result = func(torch.empty(*rows.shape[:-1], classes, dtype=recipe.dtype, device="meta"), *rest)
        if result.shape[-1:] == (classes,) and result.dtype == recipe.dtype:
            return replace(recipe, rows=rows.reshape(*result.shape[:-1], rows.shape[-1]))
    if func is Tensor.__getitem__ and _slices_tokens(rest[0], rows.ndim):
        return replace(recipe, rows=rows[rest[0]])
    return None


def _is_bias(value: Any, recipe: _Recipe) -> bool:
    """One that trains would get no gradient from logits that are given to a custom `Function`."""
    classes = len(recipe.projection.weight)
    fits = type(value) is Tensor and value.shape[-1:] == (classes,) and value.numel() == classes
    return fits and value.ndim <= recipe.rows.ndim and not value.requires_grad and recipe.squash == Squash()


def _slices_tokens(index: Any, ndim: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(part is Ellipsis or isinstance(part, slice) for part in parts):
        return False
    reaches_classes = Ellipsis in parts or len(parts) == ndim
    return not reaches_classes or parts[-1] == slice(None)


def _fused_loss(
    recipe: _Recipe, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any
) -> Tensor | None:
    """None for the forms of `F.cross_entropy` that need whole logits."""
    smoothed = others.pop("label_smoothing", 0)
    if smoothed or any(value is not None for value in others.values()) or reduction not in ("mean", "sum"):
        return None
    if recipe.rows.ndim != 2 or target.shape != recipe.rows.shape[:1] or target.is_floating_point():
        return None
    head = recipe.projection
    bias = recipe.added if head.bias is None else head.bias if recipe.added is None else head.bias + recipe.added
    if head.is_checked and not _agrees(recipe, bias, target, ignore_index):
        head.on_difference("in pieces it differs from the plain loss by more than rounding")
        return None
    with torch.set_grad_enabled(head.with_graph and torch.is_grad_enabled()):
        head.bypassed |= torch.is_grad_enabled()
        arguments = target, head.dtype, recipe.squash, ignore_index, reduction == "mean"
        return loss_in_pieces(recipe.rows, head.weight, bias, *arguments, head.most_counted(target, ignore_index))


def _agrees(recipe: _Recipe, bias: Tensor | None, target: Tensor, ignore_index: int) -> bool:
    """Whether a few tokens that have labels get the plain loss, and its gradient."""
    head, squash = recipe.projection, recipe.squash
    with (
        without_dispatch_modes(),
        saving_plainly(),
        torch.enable_grad(),
        torch.autocast(target.device.type, enabled=False),
    ):
        known = (target >= 0) & (target < len(head.weight)) & (target != ignore_index)
        chosen = known.nonzero()[: min(_CHECKED_TOKENS, len(target) // 4), 0]
        if not len(chosen):
            return True
        rows, labels = recipe.rows.detach()[chosen].requires_grad_(), target[chosen].long()
        weight, own, bias = (None if t is None else t.detach().to(head.dtype) for t in (head.weight, head.bias, bias))
        assert weight is not None
        logits = F.linear(rows.to(head.dtype), weight, own).to(torch.promote_types(head.dtype, torch.float32))
        logits = (logits if recipe.added is None else logits + recipe.added) * squash.inner
        plain = F.cross_entropy(
            logits if squash.outer is None else squash.outer * logits.tanh(), labels, reduction="sum"
        )
        fused = loss_in_pieces(rows, weight, bias, labels, head.dtype, squash, ignore_index, False)
        ours, plains = (torch.autograd.grad(loss, rows)[0] for loss in (fused, plain))
        if share := TokenShare.current:  # as a weight's gradient will be averaged
            ours = share.total(ours.float()) / share.ranks
        found, expected = [Sketch.of(ours)], [Sketch.of(plains)]
        limit = max(16 * rounding(rows.device.type, weight), 1e-4)
        off = abs(float(fused.detach() - plain.detach())) > limit * max(float(plain.detach()), len(labels))
    if share and not share.has_peers:
        return True
    # A model that is sure of every label has gradients that are nothing but rounding.
    return not off and (float(plain.detach()) < 0.1 * len(labels) or difference(found, expected) <= limit)
