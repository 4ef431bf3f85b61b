"""The operations that are known to be right on each rank's own part. See Note [Shards act whole].

A rule takes an ATen operator and its arguments, and returns `NotImplemented` where they do not suit it. Its results are
`Part`s. Anything that has no rule runs on whole tensors, so leaving one out costs only time.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lightning_mixedprec.compat.dtensor import changed_spec, contiguous_strides, on_dim, own_slices, sharded_dim
from lightning_mixedprec.compat.modules import map_tensors, outside_inference

aten = torch.ops.aten
Rule = Callable[[Any, tuple[Any, ...], dict[str, Any], "Ranks"], Any]

# They act on each element alone, but are not tagged so.
_ELEMENTWISE = {"copy", "fill", "zero", "masked_fill", "where", "isclose", "floor_divide", "threshold", "hardtanh"}
_COPIES = {"clone", "_to_copy", "_pin_memory", "empty_like", "zeros_like", "ones_like", "full_like"}
_FUSED = {"_fused_adam", "_fused_adamw", "_fused_sgd", "_fused_adagrad"}


class Part(NamedTuple):
    local: Tensor
    spec: Any


class Ranks(NamedTuple):
    """What a rule needs of the other ranks."""

    require_all: Callable[[], None]
    whole: Callable[[Tensor], Tensor]


def is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and not all(placement.is_replicate() for placement in tensor.placements)


def is_ranks_own(tensor: Tensor) -> bool:
    """An ordinary tensor that may differ from rank to rank. What is computed from one is ordinary too."""
    return not isinstance(tensor, DTensor) and (tensor.ndim > 0 or tensor.requires_grad)


def _is_cut(tensor: Tensor) -> bool:
    return is_split(tensor) and not any(placement.is_partial() for placement in tensor.placements)  # type: ignore[attr-defined]


@cache
def rule_for(op: Any) -> Rule | None:
    if op.namespace != "aten":
        return None
    name = op.overloadpacket.__name__
    stem, has_out = name.removesuffix("_"), any(argument.is_out for argument in op._schema.arguments)
    gives_tensors = all(isinstance(result.type, torch.TensorType) for result in op._schema.returns)
    if gives_tensors and _is_elementwise(stem, op.tags):
        return _elementwise
    if has_out:
        return None
    if stem in _FUSED or (stem.startswith("_foreach_") and _is_elementwise(stem.removeprefix("_foreach_"), ())):
        return _for_each
    return _BY_NAME.get(name)


def _is_elementwise(stem: str, tags: Sequence[Any]) -> bool:
    packet = getattr(aten, stem, None)
    tags = [*tags, *(tag for name in (packet.overloads() if packet else ()) for tag in getattr(packet, name).tags)]
    known = torch.Tag.pointwise in tags or stem in _ELEMENTWISE or stem in _COPIES
    # `max` and `min` are elementwise for two operands, and reductions for one.
    return known and torch.Tag.nondeterministic_seeded not in tags and stem not in ("max", "min")


# Each element alone.


def _layout_for(operands: list[Tensor], targets: list[Tensor]) -> DTensor | None:
    """The operand that the result is laid out as, if each rank can compute its own part."""
    if len(operands) == 1:
        return operands[0] if _is_cut(operands[0]) else None  # type: ignore[return-value]
    if not targets and any(map(is_ranks_own, operands)):
        return None
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in operands))
    fitting = [tensor for tensor in targets or operands if _is_cut(tensor) and tensor.shape == shape]
    if not fitting or not all(_lies_as(target, fitting[0]) and target.shape == shape for target in targets):
        return None
    return fitting[0]  # type: ignore[return-value]


def _lies_as(tensor: Any, layout: Any) -> bool:
    """Whether their parts match, perhaps by broadcasting along a dimension that is not cut."""
    if not isinstance(tensor, DTensor):
        return False
    if tensor._spec is layout._spec:
        return True
    if (tensor.placements, tensor.ndim) != (layout.placements, layout.ndim) or tensor.device_mesh != layout.device_mesh:
        return False
    dims = (sharded_dim(placement) for placement in layout.placements)
    return all(dim is None or tensor.shape[dim] == layout.shape[dim] for dim in dims)


def _own_part(layout: DTensor, ranks: Ranks, tensor: Tensor) -> Tensor:
    """An ordinary tensor must be the same on every rank."""
    if _lies_as(tensor, layout):
        return tensor._local_tensor  # type: ignore[attr-defined]
    value = ranks.whole(tensor)
    return value.expand(layout.shape)[own_slices(layout)].to(layout.device) if value.ndim else value


def _elementwise(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    operands = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    outs = [value for value in kwargs.values() if isinstance(value, Tensor)] if op._schema.is_mutable else []
    targets: list[Any] = outs or list(args[: op._schema.is_mutable])
    layout = _layout_for(operands, targets)
    if layout is None or not isinstance(args[0], Tensor) or kwargs.get("layout", torch.strided) != torch.strided:
        return NotImplemented
    local_args, local_kwargs = map_tensors(partial(_own_part, layout, ranks), (args, kwargs))
    result = op(*local_args, **local_kwargs)
    if targets:
        torch.autograd.graph.increment_version([target._local_tensor for target in targets])
        return targets[0] if len(targets) == 1 else tuple(targets)
    made_contiguous = kwargs.get("memory_format") == torch.contiguous_format
    stride = contiguous_strides(layout.shape) if made_contiguous else None
    return map_tensors(lambda part: Part(part, changed_spec(layout._spec, stride=stride, dtype=part.dtype)), result)  # type: ignore[arg-type, return-value]


def _for_each(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    """An optimizer's step comes this way, with hundreds of tensors that lie as those of the first list do."""
    specs = [getattr(tensor, "_spec", None) for tensor in args[0]] if isinstance(args[0], list) else None
    if specs is None or (parts := _parts_of_lists(args, specs, ranks)) is None:
        return NotImplemented
    result = op(*parts, **map_tensors(ranks.whole, kwargs))
    if result is None:
        torch.autograd.graph.increment_version(parts[0])  # these operators do not
        return None
    if not isinstance(result, list) or not all(isinstance(part, Tensor) for part in result):
        return NotImplemented  # a fused optimizer's functional form
    pairs = zip(result, specs, strict=True)
    return [part if spec is None else Part(part, changed_spec(spec, dtype=part.dtype)) for part, spec in pairs]


def _parts_of_lists(args: tuple[Any, ...], specs: list[Any], ranks: Ranks) -> list[Any] | None:
    parts: list[Any] = []
    for value in args:
        if isinstance(value, list) and value and isinstance(value[0], Tensor):
            pairs = zip(value, specs, args[0], strict=True)
            # One spec is shared by a weight, its gradient and its state.
            own = [
                tensor._local_tensor if spec is not None and getattr(tensor, "_spec", None) is spec else None
                for tensor, spec, _ in pairs
            ]
            for index in [index for index, part in enumerate(own) if part is None]:
                if type(value[index]) is Tensor and value[index].ndim == 0:  # such as a count of steps
                    own[index] = value[index]
                    continue
                if (part := _part_in_list(value[index], args[0][index], ranks)) is None:
                    return None
                own[index] = part
            parts.append(own)
        else:
            parts.append(ranks.whole(value) if isinstance(value, DTensor) else value)
    return parts if all(map(_is_cut_spec, {spec.placements for spec in specs if spec is not None})) else None


def _is_cut_spec(placements: Any) -> bool:
    return not any(p.is_partial() for p in placements) and not all(p.is_replicate() for p in placements)


def _part_in_list(tensor: Tensor, first: Tensor, ranks: Ranks) -> Tensor | None:
    if not isinstance(tensor, DTensor):
        return tensor if tensor.ndim == 0 or not isinstance(first, DTensor) else None
    return tensor._local_tensor if isinstance(first, DTensor) and _lies_as(tensor, first) else None


def _new(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    """`new_zeros` and its kin read no values."""
    like, shape, *rest = args
    if _is_cut(like) and tuple(shape) == like.shape:
        part = op(like._local_tensor, like._local_tensor.shape, *rest, **kwargs)
        return Part(part, changed_spec(like._spec, stride=contiguous_strides(shape), dtype=part.dtype))
    return replicated(op(like._local_tensor, shape, *rest, **kwargs), like._spec)


def replicated(value: Tensor, spec: Any) -> Part:
    placements = (Replicate(),) * spec.mesh.ndim
    return Part(value, changed_spec(spec, placements, value.shape, value.stride(), value.dtype))


# Views. They keep the version counter of the part, which shows an edit.


def _permuted(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    tensor = args[0]
    if not _is_cut(tensor):
        return NotImplemented
    order = op(torch.empty([*range(tensor.ndim)], device="meta"), *args[1:]).shape  # each size is its dimension
    placements = _moved(tensor.placements, order.index)
    shape, stride = ([sizes[dim] for dim in order] for sizes in (tensor.shape, tensor.stride()))
    with outside_inference():
        return Part(tensor._local_tensor.permute(order), changed_spec(tensor._spec, placements, shape, stride))


def _moved(placements: Sequence[Any], new_dim: Callable[[int], int | None]) -> tuple[Any, ...]:
    def moved(placement: Any) -> Any:
        dim = None if (old := sharded_dim(placement)) is None else new_dim(old)
        return Replicate() if dim is None else on_dim(placement, dim)

    return tuple(map(moved, placements))


def _viewed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    """If it keeps the rows, or joins them and every rank has as many."""
    tensor, wanted = args
    by_rows = _is_cut(tensor) and all(sharded_dim(placement) in (None, 0) for placement in tensor.placements)
    if not by_rows or isinstance(wanted, torch.dtype) or not tensor.numel():
        return NotImplemented
    if not (tensor.is_contiguous() and (part := tensor._local_tensor).is_contiguous()):
        return NotImplemented
    shape, rows = torch.empty(tensor.shape, device="meta").view(wanted).shape, len(tensor)
    cuts = math.prod(tensor.device_mesh.size(at) for at, how in enumerate(tensor.placements) if not how.is_replicate())
    if not shape or not (shape[0] == rows or (shape[0] % rows == 0 and rows % cuts == 0)):
        return NotImplemented
    with outside_inference():
        part = part.view(len(part) * (shape[0] // rows), *shape[1:])
    return Part(part, changed_spec(tensor._spec, shape=shape, stride=contiguous_strides(shape)))


# Reductions. Each rank reduces its part, and all of them then reduce the ranks' results.


class _Reduction(NamedTuple):
    first: Callable[..., Tensor]  # of a part, given `dim` and `keepdim`
    second: Callable[..., Tensor]  # of the ranks' results
    neutral: Callable[[torch.dtype], Any]  # what an empty part gives


def _extreme(largest: bool) -> _Reduction:
    def neutral(dtype: torch.dtype) -> Any:
        if dtype.is_floating_point:
            return -math.inf if largest else math.inf
        limits = None if dtype == torch.bool else torch.iinfo(dtype)
        return not largest if limits is None else limits.min if largest else limits.max

    function = torch.amax if largest else torch.amin
    return _Reduction(function, function, neutral)


def _summing(dtype: torch.dtype) -> _Reduction:
    return _Reduction(partial(torch.sum, dtype=_wide(dtype)), torch.sum, lambda _: 0)


def _norm(order: float, dtype: torch.dtype) -> _Reduction:
    second = partial(torch.linalg.vector_norm, ord=order) if order else torch.sum
    first = partial(torch.linalg.vector_norm, ord=order, dtype=_wide(dtype))
    return _Reduction(first, second, lambda _: math.inf if order < 0 else 0)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _reduce(tensors: list[Any], dims: Sequence[int], keepdim: bool, how: _Reduction, ranks: Ranks) -> list[Part]:
    """The tensors are laid out alike. If there are several, all of each is reduced, and they share one collective."""
    parts = []
    for tensor in tensors:
        part, own = tensor._local_tensor, sorted(dim % tensor.ndim for dim in dims) or range(tensor.ndim)
        if any(part.shape[dim] == 0 for dim in own):
            shape = [1 if dim in own else size for dim, size in enumerate(part.shape)]
            dtype = how.first(part.new_zeros(1), dim=0).dtype
            part = part.new_full(shape, how.neutral(dtype), dtype=dtype)
            parts.append(part if keepdim else part.squeeze(tuple(own)))
        else:
            parts.append(how.first(part, dim=tuple(own), keepdim=keepdim))
    values, mesh = torch.stack(parts), tensor.device_mesh
    across = [at for at, placement in enumerate(tensor.placements) if sharded_dim(placement) in own]
    if across:
        ranks.require_all()
    for at in across:
        mine = values.to(mesh.device_type).contiguous()
        everyone = mine.new_empty(mesh.size(at), *mine.shape)
        if mine.numel():  # as bytes, because the backends lack some dtypes
            dist.all_gather(list(everyone.view(torch.uint8)), mine.view(torch.uint8), mesh.get_group(at))
        values = how.second(everyone, dim=0).to(values.device)
    kept = [dim for dim in range(tensor.ndim) if keepdim or dim not in own]
    shape = [1 if dim in own else tensor.shape[dim] for dim in kept]
    placements = _moved(tensor.placements, lambda dim: None if dim in own else kept.index(dim))
    spec = changed_spec(tensor._spec, placements, shape, contiguous_strides(shape), values.dtype)
    return [Part(value.clone(), spec) for value in values]


def _cast(part: Part, dtype: torch.dtype, divisor: float | None = None) -> Part:
    value = part.local if divisor is None else part.local / divisor
    return Part(value.to(dtype), changed_spec(part.spec, dtype=dtype))


def _reduced(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    tensor, name = args[0], op.overloadpacket.__name__
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    with_indices = name in ("max", "min") and len(given) > 1
    if not _is_cut(tensor) or not tensor.numel() or tensor.is_complex() or with_indices:
        return NotImplemented
    # Torch checks the arguments, and says what the result's dtype is.
    dtype = op(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), *args[1:], **kwargs).dtype
    dims = [dim] if isinstance(dim := given.get("dim"), int) else dim or ()
    count = math.prod(tensor.shape[dim] for dim in dims) if dims else tensor.numel()
    if name in ("any", "all") and dim == []:  # these alone then reduce nothing
        return NotImplemented
    reduce = partial(_reduce, dims=dims, keepdim=given.get("keepdim", False), ranks=ranks)
    if name in ("var", "std"):
        wide = tensor.to(_wide(dtype))
        correction = 1 if given.get("correction") is None else given["correction"]
        squares = (wide - wide.mean(dims, keepdim=True)).square()
        variance = _cast(reduce([squares], how=_summing(dtype))[0], wide.dtype, max(count - correction, 0))
        return _cast(variance if name == "var" else Part(variance.local.sqrt(), variance.spec), dtype)
    if name in ("sum", "mean"):
        tensor, how = tensor.to(given.get("dtype") or tensor.dtype), _summing(dtype)
    elif name in ("any", "all", "count_nonzero"):
        tensor, how = tensor != 0, _summing(dtype) if name == "count_nonzero" else _extreme(name == "any")
    elif name == "linalg_vector_norm":
        how = _norm(given.get("ord", 2), dtype)
    else:
        how = _extreme(name.endswith("max"))
    return _cast(reduce([tensor], how=how)[0], dtype, count if name == "mean" else None)


def _norm_of_each(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    tensors, first = args[0], args[0][0]
    given = dict(zip(("self", "ord", "dtype"), args, strict=False)) | kwargs
    alike = all(
        _is_cut(tensor) and tensor.numel() and (tensor.dtype, tensor.device) == (first.dtype, first.device)
        and (tensor.placements, tensor.device_mesh) == (first.placements, first.device_mesh)
        for tensor in tensors
    )  # fmt: skip
    if not alike or not first.is_floating_point():
        return NotImplemented
    dtype = given.get("dtype") or first.dtype
    return [_cast(part, dtype) for part in _reduce(tensors, (), False, _norm(given.get("ord", 2), dtype), ranks)]


def _multiplied(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    """Rows that are cut, times a matrix that every rank has."""
    left, right = args[:2]
    by_rows = _is_cut(left) and all(sharded_dim(placement) in (None, 0) for placement in left.placements)
    if len(args) > 2 or not by_rows or not isinstance(right, DTensor) or is_split(right):
        return NotImplemented
    shape = len(left), right.shape[1]
    part = op(left._local_tensor, ranks.whole(right))
    return Part(part, changed_spec(left._spec, shape=shape, stride=contiguous_strides(shape)))


def _dot(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    left, right = args
    alike = _is_cut(left) and _lies_as(right, left) and left.ndim == 1 and left.dtype == right.dtype
    if not alike or not left.is_floating_point():
        return NotImplemented
    return (left.to(_wide(left.dtype)) * right).sum().to(left.dtype)


def _equal(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    left, right = args
    if left.shape != right.shape:
        return False
    alike = _is_cut(left) and _lies_as(right, left) and left.numel()
    return bool((left == right).all()) if alike else NotImplemented


def _of_own_part(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ranks: Ranks) -> Any:
    return op(args[0]._local_tensor, *args[1:], **kwargs)


_BY_NAME: dict[str, Rule] = {
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), _new),
    **dict.fromkeys(("t", "transpose", "permute"), _permuted),
    **dict.fromkeys(("view", "_unsafe_view"), _viewed),
    **dict.fromkeys(("sum", "mean", "var", "std", "linalg_vector_norm", "count_nonzero"), _reduced),
    **dict.fromkeys(("max", "min", "amax", "amin", "any", "all"), _reduced),
    **dict.fromkeys(("is_pinned", "record_stream"), _of_own_part),
    "_foreach_norm": _norm_of_each,
    "mm": _multiplied,
    "dot": _dot,
    "equal": _equal,
    "is_same_size": lambda op, args, kwargs, ranks: args[0].shape == args[1].shape,
}
