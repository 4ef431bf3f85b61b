"""Operations that torch refuses on shards, made to give what they would on whole tensors.

Note [Shards beside plain tensors]
    In `average.lerp_(weight, 0.1)` the shard is only an operand, so no method of its own runs. But a DTensor's
    dispatcher has a table of handlers, which sees the operation. A shard that is written to takes its part of the plain
    operands, which must be the same on every rank. In any other mix the shards are gathered and the result is plain:
    the plain operand may be this rank's own. What autograd records is left to torch.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.compat.versions import require
from lightning_mixedprec.core.dtensors import laid_out_as, like, local, whole
from lightning_mixedprec.fsdp.dtensor_patches import meeting_for, torch_semantics

_COMBINING = (
    "add sub rsub mul div pow lerp addcmul addcdiv copy maximum minimum clamp where masked_fill "
    "eq ne lt le gt ge equal mse_loss dot mv"
)
_EXTREMES = "max.default min.default amax.default amin.default linalg_vector_norm.default _foreach_norm.Scalar"


@cache
def patch_operations() -> None:
    """For good. See Note [Whole semantics]."""
    require(DTensor._op_dispatcher, "_custom_op_handlers")
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    for operation in _combining_operations():
        handlers.setdefault(operation, _combine)
    for name in _EXTREMES.split():
        packet, overload = name.split(".")
        handlers.setdefault(getattr(getattr(torch.ops.aten, packet), overload), _find_extreme)


def _combining_operations() -> Iterator[Any]:
    for stem in _COMBINING.split():
        for name in (stem, f"{stem}_", f"_foreach_{stem}", f"_foreach_{stem}_"):
            if (packet := getattr(torch.ops.aten, name, None)) is not None:
                yield from (getattr(packet, overload) for overload in packet.overloads())


def _stock(operation: Any, args: Any, kwargs: Any) -> Any:
    """Torch has no way past a handler but to take it out of the table."""
    handlers = DTensor._op_dispatcher._custom_op_handlers
    handler = handlers.pop(operation, None)
    try:
        return operation(*args, **kwargs)
    finally:
        if handler is not None:
            handlers[operation] = handler


def _operands(args: Any, kwargs: Any) -> list[Tensor]:
    lists = (value if isinstance(value, (list, tuple)) else (value,) for value in (*args, *kwargs.values()))
    return [value for values in lists for value in values if isinstance(value, Tensor)]


def _combine(operation: Any, args: Any, kwargs: Any) -> Any:
    """See Note [Shards beside plain tensors]."""
    operands = _operands(args, kwargs)
    meet = meeting_for(next(tensor for tensor in operands if isinstance(tensor, DTensor)))
    if meet is None or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)):
        return _stock(operation, args, kwargs)
    written: list[Any] = _operands([kwargs.get("out", args[0])], {}) if operation._schema.is_mutable else []
    for_each = isinstance(args[0], (list, tuple))
    if for_each:  # these leave no trace, and an edit of a frozen weight must
        torch.autograd.graph.increment_version([tensor for tensor in written if not tensor.requires_grad])
    plain = [tensor for tensor in operands if not isinstance(tensor, DTensor)]
    writes_plain = not all(isinstance(tensor, DTensor) for tensor in written)
    lacks_rule = operation is torch.ops.aten._foreach_copy_.default
    if not (writes_plain or lacks_rule or any(tensor.ndim for tensor in plain)):
        return _stock(operation, args, kwargs)
    if for_each and len(args[0]) > 1:
        return _one_by_one(operation, args, kwargs)
    if not writes_plain:
        if written and "out" not in kwargs and not any(how.is_partial() for how in written[0].placements):
            return _write_own_part(operation, args, kwargs, written[0])
        if DTensor._op_dispatcher._allow_implicit_replication:
            return _stock(operation, args, kwargs)
    sharded = [tensor for tensor in operands if isinstance(tensor, DTensor)]
    if not all(how.is_replicate() for tensor in sharded for how in tensor.placements):
        meet("combined a shard with an ordinary tensor")
    device = (written or [tensor for tensor in plain if tensor.ndim])[0].device

    def gathered(tensor: Tensor) -> Tensor:
        return whole(tensor).to(device) if isinstance(tensor, DTensor) else tensor

    with torch_semantics():
        args, kwargs = map_tensors(gathered, (args, kwargs))
        return operation(*args, **kwargs)


def _write_own_part(operation: Any, args: Any, kwargs: Any, target: DTensor) -> DTensor | None:
    def own_part(tensor: Tensor) -> Tensor:
        if tensor is target:
            return local(target)
        if tensor.ndim == 0:
            return whole(tensor)
        return local(
            laid_out_as(target, tensor if tensor.shape == target.shape else whole(tensor).expand(target.shape))
        )

    with torch_semantics():
        args, kwargs = map_tensors(own_part, (args, kwargs))
        return None if operation(*args, **kwargs) is None else target


def _one_by_one(operation: Any, args: Any, kwargs: Any) -> list[Tensor] | None:
    """A list may hold both kinds of tensor, and need not be gathered all at once."""
    results: list[Tensor] = []
    for index in range(len(args[0])):
        own = [value[index : index + 1] if isinstance(value, (list, tuple)) else value for value in args]
        results += operation(*own, **kwargs) or ()
    return results or None


def _find_extreme(operation: Any, args: Any, kwargs: Any) -> Any:
    """A weight with fewer rows than ranks leaves empty shards, which have no maximum. They get one neutral element."""
    name, dims = operation.overloadpacket.__name__, args[1:2]
    if name.endswith("norm"):
        order, dims = args[1] if len(args) > 1 else 2, args[2:3]
        neutral = {math.inf: 0.0, -math.inf: math.inf}.get(order)
    else:
        neutral = -math.inf if name.endswith("max") else math.inf

    def filled(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor) or not tensor.is_floating_point() or meeting_for(tensor) is None:
            return tensor
        part = tensor._local_tensor
        if part.numel() or not tensor.numel() or neutral is None:
            return tensor
        return like(tensor, part.new_full((1,) * part.ndim, neutral))

    if neutral is not None and not any(dims):
        args = (map_tensors(filled, args[0]), *args[1:])
    return _stock(operation, args, kwargs)
