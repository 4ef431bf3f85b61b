"""The operations that may run on a rank's own tokens. See Note [Split tensors].

A rule gets a call, and gives its result or `NotImplemented`.
"""

import math
import string
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.compat.operations import is_pointwise
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.draws import seeded
from lightning_mixedprec.distributed.cuts import Cut
from lightning_mixedprec.parallelize.context.split_tensor import (
    Rule,
    SplitTensor,
    is_split,
    note_mixing,
    part_of,
    shape_of,
    split,
    whole_of,
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Those that torch does not tag, or knows under another name.
_POINTWISE = (
    "float double half bfloat16 int long bool contiguous detach clone copy fill zero masked_fill zeros_like ones_like "
    "empty_like full_like silu gelu relu relu6 leaky_relu elu selu celu mish softplus hardtanh hardswish hardsigmoid "
    "log_sigmoid multiply divide subtract negative absolute floor_divide __rsub__ __rdiv__ __rpow__ __rmod__ "
    "__floordiv__ __rfloordiv__ __and__ __or__ __xor__ __iand__ __ior__ __ixor__ __invert__ __eq__"
)
# Where each takes the dimensions that it works along, and its default. None is all of them.
_ALONG: dict[tuple[int, int | None], str] = {
    (1, None): "softmax log_softmax sum mean prod amax amin max min argmax argmin any all var std var_mean logsumexp "
    "cumsum cumprod narrow select index_select",
    (1, -1): "sort argsort glu",
    (1, 0): "unbind",
    (2, None): "norm linalg_vector_norm repeat_interleave roll",
    (2, -1): "topk",
    (2, 0): "chunk split split_with_sizes tensor_split",
    (2, 1): "normalize",
}


def argument(args: Args, kwargs: Kwargs, at: int, name: str, default: Any = None) -> Any:
    return args[at] if at < len(args) else kwargs.get(name, default)


def own_draws(cut: Cut, device: torch.device) -> AbstractContextManager[None]:
    """The group shares its generators, and each stretch of the tokens needs other numbers."""
    return seeded(int(torch.randint(2**62, (), device="cpu")) + cut.group.rank(), device)


def _wrapped(result: Any, cut: Cut) -> Any:
    return map_tensors(partial(split, cut=cut), result)


def _on_part(func: Any, args: Args, kwargs: Kwargs) -> Any:
    rest, kwargs = map_tensors(whole_of, (args[1:], kwargs)) if tensors_in((args[1:], kwargs)) else (args[1:], kwargs)
    return func(args[0].part, *rest, **kwargs)


# Element by element.


def _pointwise(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name, operands = func.__name__, [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    first = next((tensor for tensor in operands if is_split(tensor)), None)
    in_place = name in ("__iand__", "__ior__", "__ixor__") or (name.endswith("_") and not name.endswith("__"))
    if first is None or (in_place and first is not args[0]) or "device" in kwargs or (name, len(args)) == ("where", 1):
        return NotImplemented
    after = first.part.ndim - first.cut.dim

    def own(value: Any) -> Any:
        return part_of(value, first.cut.on(len(shape_of(value)) - after)) if isinstance(value, Tensor) else value

    result = func(*map(own, args), **{key: own(value) for key, value in kwargs.items()})
    return _wrapped(result, first.cut.on(max(len(shape_of(tensor)) for tensor in operands) - after))


def _cast(func: Any, args: Args, kwargs: Kwargs) -> Any:
    def like(tensor: Tensor) -> Tensor:
        return tensor.part if isinstance(tensor, SplitTensor) else tensor

    (tensor, *rest), kwargs = args, {key: like(value) for key, value in kwargs.items()}
    if not is_split(tensor):
        return func(tensor, *map(like, rest), **kwargs)
    if len(args) + len(kwargs) == 1:  # asks for its type's name
        return NotImplemented
    result = func(tensor.part, *map(like, rest), **kwargs)
    if result.device != tensor.part.device:
        return NotImplemented
    return tensor if result is tensor.part else split(result, tensor.cut)


def _dropout(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if not (argument(args, kwargs, 1, "p") and argument(args, kwargs, 2, "training", kwargs.get("train"))):
        return tensor
    note_mixing()
    with own_draws(tensor.cut, tensor.device):
        return split(_on_part(func, args, kwargs), tensor.cut)


# Along other dimensions.


def _along(at: int, default: int | None, func: Any, args: Args, kwargs: Kwargs) -> Any:
    given = argument(args, kwargs, at, next((key for key in ("dims", "axis") if key in kwargs), "dim"), default)
    dims = given if isinstance(given, (tuple, list)) else [given]
    if not (is_split(tensor := args[0]) and dims and all(type(dim) is int for dim in dims)):
        return NotImplemented
    cut, ndim = tensor.cut, tensor.part.ndim
    if cut.dim in (dims := [dim % ndim for dim in dims]):
        return NotImplemented
    lower = cut.on(cut.dim - sum(dim < cut.dim for dim in dims))
    return map_tensors(lambda part: split(part, cut if part.ndim == ndim else lower), _on_part(func, args, kwargs))


def _on_last(count: Any, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`count(args, kwargs)` is the number of last dimensions that it works on."""
    if not is_split(tensor := args[0]) or tensor.cut.dim >= tensor.part.ndim - count(args, kwargs):
        return NotImplemented
    return split(_on_part(func, args, kwargs), tensor.cut)


def _normalized(args: Args, kwargs: Kwargs) -> int:
    shape = argument(args, kwargs, 1, "normalized_shape")
    return len(shape) if isinstance(shape, Sequence) else 1


def _padded(args: Args, kwargs: Kwargs) -> float:
    return len(argument(args, kwargs, 1, "pad")) // 2


def _classes(args: Args, kwargs: Kwargs) -> float:
    return 0 if argument(args, kwargs, 1, "num_classes", -1) > 0 else math.inf


def _indexed(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`gather` and `scatter`."""
    tensor, dim, operands = args[0], argument(args, kwargs, 1, "dim"), tensors_in((args, kwargs))
    if not is_split(tensor) or type(dim) is not int or dim % tensor.part.ndim == (cut := tensor.cut).dim:
        return NotImplemented
    if any(shape_of(operand)[cut.dim : cut.dim + 1] != (cut.size,) for operand in operands):
        return NotImplemented
    args, kwargs = map_tensors(partial(part_of, cut=cut), (args, kwargs))
    return split(func(*args, **kwargs), cut)


def _joined(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`cat` and `stack`. A key-value cache starts from an empty tensor."""
    stacks, dim = func.__name__ == "stack", argument(args, kwargs, 1, "dim", kwargs.get("axis", 0))
    kept = [tensor for tensor in args[0] if stacks or shape_of(tensor) != (0,)]
    first = next(filter(is_split, kept))
    cut, dim = first.cut, dim % (first.part.ndim + stacks)
    if dim == cut.dim and not stacks and len(kept) > 1:
        return NotImplemented
    parts = [tensor if shape_of(tensor) == (0,) else part_of(tensor, cut) for tensor in args[0]]
    return split(func(parts, dim), cut.on(cut.dim + (stacks and dim <= cut.dim)))


# Views.


def _permuted(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    marked = torch.empty([1 + (dim == tensor.cut.dim) for dim in range(tensor.part.ndim)], device="meta")
    return split(_on_part(func, args, kwargs), tensor.cut.on(func(marked, *args[1:], **kwargs).shape.index(2)))


def _reshaped(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, shape = args[0], shape_of(args[0])
    outline = func(torch.empty(shape, dtype=tensor.dtype, device="meta"), *args[1:], **kwargs)
    if not is_split(tensor) or outline.dtype != tensor.dtype or not outline.numel():
        return NotImplemented
    cut, before = tensor.cut, 1
    start = math.prod(shape[: cut.dim]) * cut.outer  # the tokens are a factor of the flat index, from here on
    for dim, size in enumerate(outline.shape):
        if start % before == 0 and before * size % (start * cut.length) == 0:
            new = Cut(cut.group, dim, cut.length, start // before, before * size // (start * cut.length))
            return split(tensor.part.reshape(new.part_shape(outline.shape)), new)
        before *= size
    return NotImplemented


def _as_other(name: str, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`view_as` and its kin."""
    return getattr(args[0], name)(argument(args, kwargs, 1, "other").shape)


def _repeated(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """`expand` and `repeat`."""
    tensor = args[0]
    sizes = list(args[1] if len(args) == 2 and isinstance(args[1], Sequence) else args[1:])
    if kwargs or not is_split(tensor) or not all(type(size) is int for size in sizes):
        return NotImplemented
    cut = tensor.cut.on(tensor.cut.dim + len(sizes) - tensor.part.ndim)
    if func.__name__ == "expand" and sizes[cut.dim] == cut.size:
        sizes[cut.dim] = -1
    keeps_tokens = sizes[cut.dim] == (-1 if func.__name__ == "expand" else 1)
    return split(func(tensor.part, sizes), cut) if keeps_tokens else NotImplemented


def _sliced(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, index = args[0], list(args[1]) if isinstance(args[1], tuple) else [args[1]]
    if not is_split(tensor) or not all(type(item) in (int, slice, type(None), type(...)) for item in index):
        return NotImplemented
    rest = [slice(None)] * (tensor.part.ndim - sum(isinstance(item, (int, slice)) for item in index))
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = rest
    cut = tensor.cut
    place = [at for at, item in enumerate(index) if item is not None][cut.dim]
    if not isinstance(index[place], slice) or index[place].indices(cut.size) != (0, cut.size, 1):
        return NotImplemented
    if index[place] != slice(None):  # it might not cover a longer input
        note_mixing()
    index[place] = slice(None)
    return split(tensor.part[tuple(index)], cut.on(sum(type(item) is not int for item in index[:place])))


def _assigned(func: Any, args: Args, kwargs: Kwargs) -> Any:
    view, value = _sliced(func, args[:2], kwargs), args[2]
    if view is NotImplemented or (isinstance(value, Tensor) and value.ndim > view.ndim):
        return NotImplemented
    (view.copy_ if isinstance(value, Tensor) else view.fill_)(value)
    return None


# Products.


def _matmul(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Also `addmm` and `baddbmm`. Attention written out in these keeps its queries split, and joins its keys."""
    if len(args) != (3 if "add" in func.__name__ else 2):
        return NotImplemented
    *added, left, right = args
    if not is_split(left) or right.ndim < 2 or (after := left.ndim - left.cut.dim) == 1:
        return NotImplemented
    added = [part_of(tensor, left.cut.on(tensor.ndim - after)) for tensor in added]
    right = whole_of(right) if after == 2 else part_of(right, left.cut.on(right.ndim - after))
    result = func(*added, left.part, right, **kwargs)
    return split(result, left.cut.on(result.ndim - after))


def _einsum(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not isinstance(args[0], str) or "->" not in args[0]:
        return NotImplemented
    operands = list(args[1]) if isinstance(args[1], (list, tuple)) else list(args[1:])
    inputs, output = args[0].replace(" ", "").split("->")
    covered = [tensor.ndim - len(term) + 3 for term, tensor in zip(inputs.split(","), operands, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in args[0])
    terms = [term.replace("...", spare[:n][::-1]) for term, n in zip(inputs.split(","), covered, strict=True)]
    output = output.replace("...", "".join(letter for letter in spare[::-1] if letter in "".join(terms)))
    for term, tensor in zip(terms, operands, strict=True):
        if is_split(tensor) and (letter := term[tensor.cut.dim]) in output and all(t.count(letter) < 2 for t in terms):
            parts = [part_of(each, tensor.cut.on(t.find(letter))) for t, each in zip(terms, operands, strict=True)]
            return split(func(args[0], *parts), tensor.cut.on(output.index(letter)))
    return NotImplemented


RULES: dict[str, Rule] = {
    **{name: partial(_along, *where) for where, names in _ALONG.items() for name in names.split()},
    **dict.fromkeys(("to", "type", "type_as"), _cast),
    "data": lambda func, args, kwargs: args[0].apart_from_autograd(),
    "dropout": _dropout,
    "linear": partial(_on_last, lambda *_: 1),
    "one_hot": partial(_on_last, _classes),
    "pad": partial(_on_last, _padded),
    **dict.fromkeys(("layer_norm", "rms_norm"), partial(_on_last, _normalized)),
    "view_as_real": partial(_on_last, lambda *_: 0),
    "view_as_complex": partial(_on_last, lambda *_: 1),
    **dict.fromkeys(("gather", "scatter", "scatter_", "scatter_add", "scatter_add_"), _indexed),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), _joined),
    **dict.fromkeys(("transpose", "swapaxes", "permute", "movedim", "t", "T", "mT"), _permuted),
    **dict.fromkeys(("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"), _reshaped),
    **{f"{name}_as": partial(_as_other, name) for name in ("view", "reshape", "expand")},
    **dict.fromkeys(("expand", "repeat"), _repeated),
    "__getitem__": _sliced,
    "__setitem__": _assigned,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"), _matmul),
    "einsum": _einsum,
}


@cache
def rule_for(name: str) -> Rule | None:
    plain = name if name.startswith("__") else name.removesuffix("_")
    return RULES.get(name) or (_pointwise if plain in _POINTWISE.split() or is_pointwise(plain) else None)
