"""Seeing what a step's code does with the shards, so that a block's weights work outside that block.

Note [Gather on use]
    While a step runs, each shard is of a subclass with a `__torch_function__`. A use that autograd records, or that
    combines the weight with ordinary tensors, gets the working copy, and its group stays gathered until the backward
    pass has ended. Other reads, and all edits, stay on the shards and at their precision. In backward passes and
    updates the shards are of their own class again, as torch's multi-tensor paths demand.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_mixedprec.compat.autograd import (
    before_custom_functions,
    before_func_grad,
    in_custom_function,
    unobserved,
)
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.distributed.mesh import spans
from lightning_mixedprec.fsdp.gathered_value import as_shard_of, gather_if_kept, is_kept_shard, marked
from lightning_mixedprec.fsdp.operations import call_as_base_class, name_of, written_by
from lightning_mixedprec.fsdp.own_values import OwnGradients
from lightning_mixedprec.fsdp.param import PlannedParam
from lightning_mixedprec.fsdp.param_group import PlannedGroup
from lightning_mixedprec.fsdp.shard_rules import is_ranks_own
from lightning_mixedprec.fsdp.shard_tensor import ShardTensor
from lightning_mixedprec.fsdp.step_state import Caller, Phase, StepState

# These need no values, or give their own answer on a shard.
_QUERIES = (
    "size dim ndimension numel nelement stride element_size data_ptr untyped_storage storage_offset get_device "
    "is_contiguous is_floating_point is_complex is_inference is_pinned is_shared requires_grad_ retain_grad "
    "register_hook register_post_accumulate_grad_hook backward item tolist numpy new new_empty new_zeros new_ones "
    "new_full new_tensor empty_like zeros_like ones_like full_like __hash__ __len__ __repr__ "
    "__format__ __dir__ __set__ __delete__ __reduce_ex__ __deepcopy__ __bool__ __float__ __int__"
)
_ON_SHARDS = frozenset(_QUERIES.split())
# What these give is known as a view of its weight, so that a later use of it can take the working copy's.
_VIEWS = {"detach", "t", "T", "mT", "transpose", "permute"}


class ShardUses:
    """See Note [Gather on use]."""

    def __init__(
        self, params: list[PlannedParam], state: StepState, gather: Callable[[PlannedGroup], None], own: OwnGradients
    ) -> None:
        self._params, self._state, self._gather, self._own_gradients = params, state, gather, own
        self._watching = False
        self._shard_ids: dict[int, PlannedParam] | None = None
        self._views: Any = WeakIdKeyDictionary()
        # Weakly, because torch's caches keep classes alive.
        self._class = _watched_class(reference := weakref.ref(self))
        self.watch_transforms = before_func_grad(lambda t: self._gathered(t) if type(t) is self._class else t)
        self.watch_functions = before_custom_functions(partial(_for_function, reference))

    def for_function(self, value: Any) -> Any:
        return self._gathered(value) if type(value) is self._class and self._state.can_gather else value

    def full_tensor(self, shard: Tensor) -> Tensor | None:
        """Torch's would give each rank's own gradient to its own part, and average nothing."""
        if not (self._state.can_gather and torch.is_grad_enabled() and shard.requires_grad and self._source(shard)[0]):
            return None
        return self._exact_operand(shard)

    def watch(self, on: bool) -> None:
        if on == self._watching:
            return
        self._watching, self._shard_ids = on, None
        before, after = (ShardTensor, self._class) if on else (self._class, ShardTensor)
        for p in self._params:
            if type(shard := p.sharded_param) is before:
                shard.__class__ = after

    @property
    def _by_shard(self) -> dict[int, PlannedParam]:
        """Most steps never ask."""
        if self._shard_ids is None:
            self._shard_ids = {id(p.sharded_param): p for p in self._params} if self._watching else {}
        return self._shard_ids

    def call(self, function: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = tensors_in((args, kwargs))
        shards = [tensor for tensor in operands if type(tensor) is self._class]
        with torch._C.DisableTorchFunction():
            written = [tensor for tensor in written_by(name, args, kwargs) if isinstance(tensor, DTensor)]
            gathers = not written and self._needs_gather(name, operands, shards)
            for shard in written:
                self.note_edit(shard, operands)
        if function is torch.autograd.grad and self._state.can_gather:
            args, kwargs = map_tensors(self._as_graph_input, (args, kwargs))
        elif name == "__set__":
            args = map_tensors(partial(as_shard_of, args[0]), args)
        elif gathers and any(map(is_kept_shard, operands)):
            args, kwargs = map_tensors(self._exact_operand, (args, kwargs))
        elif gathers:
            alone = len(shards) == len(operands)
            args, kwargs = map_tensors(lambda tensor: self._operand(tensor, alone), (args, kwargs))
        result = call_as_base_class(shards, function, args, kwargs)
        if gathers:
            return marked(result, operands)
        if name.startswith("new_") and self._state.can_gather and _is_replicated(result):
            return marked(result.to_local().clone(), shards)  # such as a recurrent state, or the start of a sum
        if written or name in _ON_SHARDS:
            return result
        return self._watch_result(result, name, lambda weight: function(weight, *args[1:], **kwargs), shards[0])

    def note_edit(self, shard: Tensor, operands: list[Tensor]) -> None:
        if (param := self._source(shard)[0]) is not None:
            param.group.before_shard_edit()
            if self._own_gradients.ranks_may_differ and any(map(is_ranks_own, operands)):
                self._own_gradients.hold_whole(param)

    def _needs_gather(self, name: str, operands: list[Tensor], shards: list[Tensor]) -> bool:
        if name in _ON_SHARDS or name == "detach" or not self._state.can_gather:
            return False
        if name in ("to", "type_as") and operands[0] is not shards[0]:
            return False
        trainable = any(shard.requires_grad for shard in shards)
        if trainable and torch.is_grad_enabled():
            return any(self._source(shard)[0] for shard in shards)
        if trainable and in_custom_function():
            return False  # its gradient would be a whole one, and go to the shard
        plain = [tensor for tensor in operands if not isinstance(tensor, DTensor)]
        return any(tensor.ndim or tensor.requires_grad or not shards[0].ndim for tensor in plain)

    def _source(self, shard: Tensor) -> tuple[PlannedParam | None, Callable[[Tensor], Tensor] | None]:
        """Its parameter, if any, and how it is a view of that."""
        return self._views.get(shard) or (self._by_shard.get(id(shard)), None)

    def _watch_result(self, result: Any, name: str, view: Callable[[Tensor], Tensor], operand: Tensor) -> Any:
        param, earlier = self._source(operand)
        is_view = name in _VIEWS and param is not None
        if not (is_view or self._state.can_gather):
            return result
        for tensor in tensors_in(result):
            if type(tensor) is ShardTensor:
                tensor.__class__ = self._class
                if is_view:
                    self._views[tensor] = param, (lambda weight: view(earlier(weight))) if earlier else view
        return result

    def _operand(self, tensor: Tensor, alone: bool) -> Tensor:
        if type(tensor) is not self._class:
            return tensor
        state = self._state
        if state.in_step_code and state.caller is Caller.TRAINING_STEP and not torch.is_grad_enabled():
            return self._whole(tensor)  # such as a moving average, which must not be rounded
        gathered = self._gathered(tensor)
        if not (alone and state.in_step_code):
            return gathered
        # A penalty is summed as under DDP: over the whole weight, and in its storage dtype.
        if isinstance(gathered, DTensor) and not spans(gathered.device_mesh, "expert"):
            gathered = gathered.full_tensor()
        return gathered.to(tensor.dtype)

    def _exact_operand(self, tensor: Tensor) -> Tensor:
        """Beside a kept copy of a weight, from which the weight may differ by less than 16 bits can tell."""
        if type(tensor) is not self._class:
            return gather_if_kept(tensor)
        exact = self._whole(tensor)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return exact
        copy = self._gathered(tensor)
        copy = copy.full_tensor() if isinstance(copy, DTensor) else copy
        return exact + (copy - copy.detach())

    def _gathered(self, shard: Tensor) -> Tensor:
        param, view = self._source(shard)
        if param is None:
            return self._whole(shard)
        self._gather(param.group)
        return view(param.working_copy) if view else param.working_copy

    def _whole(self, shard: Any) -> Tensor:
        with unobserved():
            return shard.values_as_whole("an operation with an ordinary tensor")

    def _as_graph_input(self, tensor: Tensor) -> Tensor:
        param = self._by_shard.get(id(tensor))
        if param is None or not param.has_copy:
            return tensor
        if param.group.is_unsharded and self._state.phase is Phase.FORWARD:
            self._state.held.add(param.group)
        return param.working_copy


def _for_function(reference: "weakref.ref[ShardUses]", value: Any) -> Any:
    return value if (uses := reference()) is None else uses.for_function(value)


def _is_replicated(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and all(placement.is_replicate() for placement in tensor.placements)


def _watched_class(reference: "weakref.ref[ShardUses]") -> Any:
    def torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_attribute = getattr(function, "__name__", "") == "__get__"
        if torch.compiler.is_compiling() or (is_attribute and name_of(function) not in _VIEWS):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if (uses := reference()) is not None:
            return uses.call(function, name_of(function), args, kwargs)
        shards = [tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is cls]
        return call_as_base_class(shards, function, args, kwargs)

    def assign(shard: Tensor, value: Tensor) -> None:
        if (uses := reference()) is not None:
            with torch._C.DisableTorchFunction():
                uses.note_edit(shard, [value])
        ShardTensor.data.__set__(shard, value)

    def full_tensor(shard: ShardTensor, **options: Any) -> Tensor:
        value = None if (uses := reference()) is None or options else uses.full_tensor(shard)
        return ShardTensor.full_tensor(shard, **options) if value is None else value

    members = {"__torch_function__": classmethod(torch_function), "data": property(Tensor.detach, assign)}
    return type(ShardTensor.__name__, (ShardTensor,), {**members, "full_tensor": full_tensor, "__slots__": ()})
