"""The class of a shard, of its gradient and optimizer state, and of all that is computed from them.

Note [Shards act whole]
    On torch's DTensor `w.norm().item()` is one rank's part, `w[0].zero_()` changes a temporary copy and `w.normal_()`
    can draw the same rows on every rank, all without a word. This subclass decides for each ATen operator, and so for
    every spelling of a call. What `shard_rules` knows to be right stays on the ranks' parts. All else runs on gathered
    copies, and what its schema says that it writes goes back. No result is ever a partial sum.

    A view that no rule covers is a view of such a copy. The copy is gathered again if its shard has changed, and a
    write to it is passed on.
"""

import copy
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.autograd import accumulator_of
from lightning_mixedprec.compat.dtensor import (
    as_stock,
    changed_spec,
    dispatch_to_subclass,
    laid_out_alike,
    local_part,
    mark_as_alias,
    own_slices,
    refuse_as_data,
    register_for_foreach,
    set_layout,
)
from lightning_mixedprec.compat.modules import (
    TENSOR_GRAD,
    map_tensors,
    never_compiled,
    outside_inference,
    times_written,
)
from lightning_mixedprec.compat.operations import decomposed, is_being_traced, spread, written_arguments
from lightning_mixedprec.core.dropped_bits import DROPPED, dropped_bits, pass_on
from lightning_mixedprec.core.dtensors import exact, exact_dtype, laid_out_as, whole, write_part
from lightning_mixedprec.fsdp.parameter_class import from_noted_class
from lightning_mixedprec.fsdp.shard_rules import Part, Ranks, is_ranks_own, is_split, replicated, rule_for

aten = torch.ops.aten
_ALIASING = (aten.detach.default, aten.alias.default)
# Those that `.data` or `detach` gave, by their id.
_ALIASES: "weakref.WeakValueDictionary[int, ShardTensor]" = weakref.WeakValueDictionary()
# The ids of the shards that autograd has given a gradient past FSDP2, since their last update.
REACHED_BY_AUTOGRAD: set[int] = set()
# For each sharded model, a function of it and a shard. If the shard is the model's, it makes the model whole again.
UNSHARDERS: weakref.WeakKeyDictionary[Any, Callable[[Any, Tensor], bool]] = weakref.WeakKeyDictionary()


class RankCheck:
    """What precedes each collective on shards. It raises unless all ranks have come.

    The latest model that is alive makes it. Each makes the same collective, so ranks need not agree on which those are.
    """

    def __init__(self) -> None:
        self._models: list[weakref.WeakMethod[Callable[[str], None]]] = []
        self._without_model: Callable[[str], None] | None = None

    def use(self, of_model: Callable[[str], None], without_model: Callable[[str], None]) -> None:
        others = [model for model in self._models if model() not in (None, of_model)]
        self._models, self._without_model = [weakref.WeakMethod(of_model), *others], without_model

    def __call__(self, activity: str) -> None:
        if check := next(filter(None, (model() for model in self._models)), self._without_model):
            check(activity)


require_all_ranks = RankCheck()


class _Copy:
    """All of a shard. While a view of it lives, later gathers of the shard fill the same memory."""

    _alive: "weakref.WeakValueDictionary[int, _Copy]" = weakref.WeakValueDictionary()

    def __init__(self, shard: DTensor) -> None:
        self.shard, self._part, self._seen = shard, shard._local_tensor, -1
        self.value: Any = None

    @classmethod
    def of(cls, shard: DTensor, require_all: Callable[[], None]) -> "_Copy":
        """It always gathers: only some ranks may have kept a view."""
        found = cls._alive.get(id(shard._local_tensor))
        if found is None or found.shard._spec is not shard._spec:
            found = cls._alive[id(shard._local_tensor)] = cls(shard)
        found._gather(require_all)
        return found

    def _gather(self, require_all: Callable[[], None]) -> None:
        require_all()
        with outside_inference():
            shard = self.shard
            value = whole(as_stock(exact(shard)))
            if self.value is None:
                self.value = torch.empty_strided(shard.shape, shard.stride(), dtype=value.dtype, device=shard.device)
            self.value.copy_(value)
        self._seen = times_written(shard)

    def refresh(self, require_all: Callable[[], None]) -> None:
        if times_written(self.shard) != self._seen:
            self._gather(require_all)

    def write_back(self) -> None:
        shard = self.shard
        if any(placement.is_partial() for placement in shard.placements):
            raise RuntimeError("A DTensor that is a partial sum cannot be written to from a shard. Redistribute it.")
        if shard._local_tensor.numel():
            write_part(shard, self.value[own_slices(shard)])
        torch.autograd.graph.increment_version(shard._local_tensor)
        self._seen = times_written(shard)


def _checking(name: str) -> Callable[[], None]:
    return partial(require_all_ranks, f"called {name} on a shard, or on a value computed from one")


def _values(tensor: Tensor, require_all: Callable[[], None]) -> tuple[Tensor, _Copy | None]:
    """All of `tensor`, and the copy that must be written back if that is changed."""
    if not isinstance(tensor, DTensor):
        return tensor, None
    if is_split(tensor):
        gathered = _Copy.of(tensor, require_all)
        return gathered.value, gathered
    if (viewed := vars(tensor).get("_viewed")) is not None:
        viewed.refresh(require_all)
    return tensor._local_tensor, viewed


def _wrapped(part: Any, viewed: _Copy | None = None) -> Any:
    if not isinstance(part, Part):
        return type(part)(map(_wrapped, part)) if type(part) in (list, tuple) else part
    # A view of an ordinary tensor is one too, and shares its version counter.
    with torch.inference_mode(part.local.is_inference()):
        tensor = ShardTensor(part.local, part.spec, requires_grad=False)
    if viewed is not None:
        vars(tensor)["_viewed"] = viewed
    return tensor


@never_compiled
def _dispatch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (result := decomposed(op, args, kwargs)) is not NotImplemented:
        return result
    result = _run(op, args, kwargs)
    for view in spread([result]) if _is_view(op) and isinstance(args[0], DTensor) else ():
        mark_as_alias(view, args[0])
    return result


def _is_view(op: Any) -> bool:
    return op.is_view or op is aten._unsafe_view.default


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op in _ALIASING:
        with torch.inference_mode(args[0].is_inference()):
            alias = ShardTensor(args[0]._local_tensor, args[0]._spec, requires_grad=False)
        if (viewed := vars(args[0]).get("_viewed")) is not None:
            vars(alias)["_viewed"] = viewed
        _ALIASES[id(alias)] = alias
        pass_on(args[0], alias, shared=True)
        return alias
    lowered = {
        id(t): t
        for t in spread([*args, *kwargs.values()])
        if isinstance(t, ShardTensor) and DROPPED in t.__dict__ and dropped_bits(t)
    }
    if lowered and (result := _with_dropped_bits(op, args, kwargs, lowered)) is not NotImplemented:
        return result
    return _by_rule(op, args, kwargs)


def _with_dropped_bits(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], lowered: dict[int, Any]) -> Any:
    """See Note [Dropped bits]. Results have the dtype that the weight arrived in, but for plain copies."""
    name = op.overloadpacket.__name__
    thawed = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in lowered.values())
    if thawed or name.endswith("_like") or name.startswith(("new_", "is_", "record_")) or is_being_traced():
        return NotImplemented
    if name in ("clone", "_to_copy", "_pin_memory") and kwargs.get("dtype") in (None, args[0].dtype):
        pass_on(args[0], twin := _by_rule(op, args, kwargs), shared=False)
        return twin
    if _is_view(op) or torch.Tag.inplace_view in op.tags:
        return _on_whole(op, args, kwargs, _checking(name))
    wide = {key: exact(tensor) for key, tensor in lowered.items()}
    result = _by_rule(op, *map_tensors(lambda tensor: wide.get(id(tensor), tensor), (args, kwargs)))
    for tensor in written_arguments(op, args, kwargs):
        if id(tensor) in wide:
            write_part(tensor, local_part(wide[id(tensor)]))
    originals = {id(wide[key]): tensor for key, tensor in lowered.items()}
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def _by_rule(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rule, require_all, traced = rule_for(op), _checking(op.overloadpacket.__name__), is_being_traced()
    tracked = [t for t in spread(args) if isinstance(t, DTensor) and t.requires_grad] if torch.is_grad_enabled() else []
    if traced and (tracked or not op._schema.is_mutable):
        return _as_in_torch(op, args, kwargs)
    for tensor in tracked:
        _expect_whole_gradient(tensor)
    if rule is not None:
        result = rule(op, args, kwargs, Ranks(require_all, lambda tensor: _values(tensor, require_all)[0]))
        if result is not NotImplemented:
            return _wrapped(result)
    if op.overloadpacket.__name__.startswith("_foreach_") and isinstance(args[0], list) and len(args[0]) > 1:
        return _one_by_one(op, args, kwargs)
    return _as_in_torch(op, args, kwargs) if traced else _on_whole(op, args, kwargs, require_all)


def _as_in_torch(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A compiled graph can hold no check of the ranks, and reads no value out. There torch's own rules stand."""
    stock_args, stock_kwargs = map_tensors(as_stock, (args, kwargs))
    result = op(*stock_args, **stock_kwargs)
    if op._schema.is_mutable:
        return None if result is None else kwargs.get("out", args[0])
    return map_tensors(lambda tensor: ShardTensor(tensor._local_tensor, tensor._spec, requires_grad=False), result)  # type: ignore[attr-defined]


def _one_by_one(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
    """Lists may hold both kinds of tensor, and need not be gathered all at once."""
    results: list[Tensor] = []
    for index in range(len(args[0])):
        named = zip(args, op._schema.arguments, strict=False)
        own = [
            value[index : index + 1] if isinstance(value, list) or argument.name == "scalars" else value
            for value, argument in named
        ]
        results += op(*own, **kwargs) or ()
    return results or None


def _on_whole(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], require_all: Callable[[], None]) -> Any:
    operands = {id(value): value for value in spread([*args, *kwargs.values()]) if isinstance(value, Tensor)}
    ours = [tensor for tensor in operands.values() if isinstance(tensor, DTensor)]
    written = [value for value in written_arguments(op, args, kwargs) if isinstance(value, DTensor)]
    reshapes = torch.Tag.inplace_view in op.tags
    if reshapes and any(vars(tensor).get("_is_param") for tensor in written):
        raise RuntimeError(
            f"{op.overloadpacket.__name__} would change the shape or the memory of a sharded parameter. Assign to its "
            "`.data`, or call trainer.strategy.unshard_model() on every rank first."
        )
    found = {id(tensor): _values(tensor, require_all) for tensor in ours}
    # Each gets a tensor of its own, whose shape the operator may change.
    with outside_inference():
        values = {key: value.detach() for key, (value, _) in found.items()}
    whole_args, whole_kwargs = map_tensors(lambda tensor: values.get(id(tensor), tensor), (args, kwargs))
    if _is_view(op):
        with outside_inference():
            result = op(*whole_args, **whole_kwargs)
    else:
        result = op(*whole_args, **whole_kwargs)
    for work in spread([result]) if op.namespace == "c10d" else ():
        if isinstance(work, torch.ScriptObject):
            dist.Work.unbox(work).wait()
    for tensor in written:
        value, (before, gathered) = values[id(tensor)], found[id(tensor)]
        if (value.shape, value.stride(), value.data_ptr()) != (before.shape, before.stride(), before.data_ptr()):
            _become(tensor, value, gathered if reshapes and op.overloadpacket is not aten.set_ else None)
        elif gathered is not None:
            gathered.write_back()

    originals = {id(value): operands[key] for key, value in values.items()} if op._schema.is_mutable or written else {}
    stays_ordinary = any(map(is_ranks_own, operands.values()))

    def finished(value: Any) -> Any:
        if id(value) in originals or id(value) in operands or value.layout != torch.strided:
            return originals.get(id(value), value)
        if _is_view(op) and isinstance(args[0], DTensor):
            return _wrapped(replicated(value, args[0]._spec), found[id(args[0])][1])
        if stays_ordinary or _is_view(op):
            return value
        # So that what is as large as a weight takes no more memory than its shard.
        cut = next((t for t in ours if is_split(t) and t.shape == value.shape and value.is_contiguous()), None)
        if cut is not None and cut.is_contiguous() and not any(how.is_partial() for how in cut.placements):
            return _wrapped(Part(value[own_slices(cut)].clone(), changed_spec(cut._spec, dtype=value.dtype)))
        return _wrapped(replicated(value, ours[0]._spec))

    return map_tensors(finished, result)


def _become(tensor: Any, value: Tensor, gathered: _Copy | None) -> None:
    """An operator has changed the shape of `value`, which stood for `tensor`."""
    if gathered is not None and gathered.shard is tensor:
        gathered.shard = _wrapped(Part(tensor._local_tensor, tensor._spec))
    set_layout(tensor, *replicated(value, tensor._spec))
    vars(tensor)["_viewed"] = gathered


def _expect_whole_gradient(tensor: Tensor) -> None:
    """Outside a step autograd may reach the shard itself, with this rank's gradient of all of it."""
    if tensor.is_leaf and is_split(tensor) and not (node := accumulator_of(tensor)).metadata:
        node.metadata["averages"] = True
        node.register_prehook(partial(_averaged_part, tensor.detach(), id(tensor)))


def _averaged_part(shard: Tensor, identity: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    REACHED_BY_AUTOGRAD.add(identity)
    (gradient,) = gradients
    if gradient is not None and not isinstance(gradient, DTensor):
        require_all_ranks("ran a backward pass through a shard")
        gradient = gradient.detach().to_dense().to(shard.device_mesh.device_type) / dist.get_world_size()  # type: ignore[attr-defined]
        dist.all_reduce(gradient := gradient.contiguous())
    return (None if gradient is None else laid_out_as(shard, gradient),)


class ShardTensor(DTensor):
    """See Note [Shards act whole]."""

    __slots__ = ()
    __getattr__ = from_noted_class

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})

    @staticmethod
    def with_part(part: Tensor, spec: Any) -> "ShardTensor":
        return ShardTensor(part, spec, requires_grad=False)

    @staticmethod
    def __tensor_unflatten__(*arguments: Any) -> "ShardTensor":
        stock = DTensor.__tensor_unflatten__(*arguments)
        return ShardTensor(stock._local_tensor, stock._spec, requires_grad=stock.requires_grad)

    def values_as_whole(self, name: str) -> Tensor:
        """An ordinary tensor, outside autograd and not to be written to. `name` is the call that wants it."""
        with torch._C.DisableTorchFunctionSubclass():
            return _values(self, _checking(name))[0]

    def _before_use_by_hand(self, name: str) -> None:
        if vars(self).get("_viewed") is not None:
            self.values_as_whole(name)
        if torch.is_grad_enabled() and self.requires_grad and not torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                _expect_whole_gradient(self)

    def full_tensor(self, **options: Any) -> Tensor:
        return DTensor.full_tensor(self if self.requires_grad else exact(self), **options)  # type: ignore[arg-type]

    def to_local(self, **options: Any) -> Tensor:
        self._before_use_by_hand("to_local")
        return super().to_local(**options)

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        self._before_use_by_hand("redistribute")
        return super().redistribute(*args, **kwargs)

    # Torch reads these from a tensor's own memory.

    def tolist(self) -> Any:
        return self.values_as_whole("tolist").tolist()

    def numpy(self, **options: Any) -> Any:
        array = self.values_as_whole("numpy").numpy(**options)
        if is_split(self) or vars(self).get("_viewed") is not None:
            array.flags.writeable = False  # a write would be lost
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return self.values_as_whole("dlpack").clone().__dlpack__(**options)

    def apply_(self, function: Callable[..., Any]) -> Tensor:
        return self.copy_(self.values_as_whole("apply_").clone().apply_(function))

    def data_ptr(self) -> int:
        """It tells weights apart. A kernel would run past the end of a real address, and at this one it faults."""
        return id(self._local_tensor) | 1 << 62

    def __float__(self) -> float:
        return float(self.values_as_whole("float"))

    def __int__(self) -> int:
        return int(self.values_as_whole("int"))

    def __index__(self) -> int:
        return self.values_as_whole("index").__index__()

    def __format__(self, spec: str) -> str:
        # Printing a shard needs no other rank.
        return super().__format__(spec) if self.ndim else format(self.values_as_whole("format"), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_as_whole("torch.save").clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy({name: value for name, value in vars(self).items() if name != "_viewed"}, memo))
        return twin

    def _set_grad(self, value: Any) -> None:
        is_other = isinstance(value, Tensor) and getattr(value, "_spec", None) is not self._spec
        fits = is_other and not is_split(value) and is_split(self) and value.shape == self.shape
        if fits and type(TENSOR_GRAD.__get__(self)) is not Tensor:  # see Note [A rank's own gradients]
            value = laid_out_as(self, value.values_as_whole("grad") if isinstance(value, ShardTensor) else value)
        TENSOR_GRAD.__set__(self, value)

    grad = property(TENSOR_GRAD.__get__, _set_grad, TENSOR_GRAD.__delete__)

    def _set_data(self, value: Tensor) -> None:
        """Others hold this memory, so `value` moves here. What `.data` gave before keeps its values."""
        if value.shape != self.shape and vars(self).get("_is_param"):
            _resize(self, value)
            return
        with torch.no_grad():
            if getattr(value, "_local_tensor", None) is self._local_tensor and value._spec is self._spec:  # type: ignore[attr-defined]
                return
            converts = isinstance(value, DTensor) and (
                value.dtype not in (self.dtype, exact_dtype(self)) or value.device != self.device
            )
            if converts or value.shape != self.shape:
                ours = isinstance(value, DTensor)
                set_layout(self, *((value._local_tensor, value._spec) if ours else replicated(value, self._spec)))  # type: ignore[attr-defined]
                vars(self).pop("_viewed", None)
                return
            if aliases := self.aliases():
                earlier = self._local_tensor.clone()
                for alias in aliases:
                    alias._local_tensor = earlier
                    pass_on(self, alias, shared=False)
            self.copy_(value.detach())
            is_alike = type(value) is ShardTensor and value.dtype == self.dtype and laid_out_alike(value, self)
            if is_alike and not (value._is_param or value.requires_grad or dropped_bits(self)):
                value._local_tensor, _ALIASES[id(value)] = self._local_tensor, value  # type: ignore[attr-defined, assignment]

    # Torch's `.data` has a version counter of its own, so an edit through it would leave no trace.
    data = property(Tensor.detach, _set_data)

    def _become_parameter(self, is_parameter: bool) -> None:
        vars(self)["_is_param"] = is_parameter
        _ALIASES.pop(id(self), None)  # `module.to` refuses a parameter that has a weak reference

    _is_param = property(lambda self: vars(self).get("_is_param", False), _become_parameter)

    def aliases(self) -> list["ShardTensor"]:
        """Those that `.data` or `detach` gave. For one of them, none: it is not the owner of the memory."""
        if id(self) in _ALIASES:
            return []
        return [other for other in _ALIASES.values() if other._local_tensor is self._local_tensor and other is not self]


def _resize(shard: Tensor, value: Tensor) -> None:
    """As `resize_token_embeddings` does. A shard has no room for it, so the next run lays the model out anew."""
    if not any(unshard(model, shard) for model, unshard in list(UNSHARDERS.items())):
        raise RuntimeError(
            f"A shard of shape {tuple(shard.shape)} cannot take data of shape {tuple(value.shape)}. "
            "Assign a new nn.Parameter to its module."
        )
    shard.data = whole(value).detach().cpu()  # `shard` now stands for the whole parameter


ShardTensor.__name__ = "DTensor"  # some libraries ask for that name
register_for_foreach(ShardTensor)
dispatch_to_subclass(ShardTensor)
refuse_as_data(ShardTensor)
