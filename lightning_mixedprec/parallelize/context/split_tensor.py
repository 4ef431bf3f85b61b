"""An activation of which each rank holds some tokens.

Note [Split tensors]
    A `SplitTensor` has the whole tensor's shape, so a model's code runs on it unchanged. An operation that has a rule
    runs on this rank's part, and takes the matching part of any whole operand, such as a rotary table or a mask. Any
    other operation gets the whole tensor, joined from all ranks. So what is unknown is slow, and never wrong. Autograd
    records the operations on the parts. See Note [Gradients in a context group].
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeGuard

import torch
from torch import Tensor

from lightning_mixedprec.compat.autograd import in_backward, in_custom_backward, in_custom_function
from lightning_mixedprec.compat.modules import (
    map_tensors,
    never_compiled,
    tensor_without_storage,
    times_written,
    without_torch_function,
)
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.distributed.cuts import Cut

Rule = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # its result, or `NotImplemented`

_SIZES = {"shape", "size", "numel", "nelement", "__len__", "nbytes"}
_DESCRIBING = {"dim", "ndim", "ndimension", "dtype", "device", "layout", "itemsize", "element_size", "get_device"}
_DESCRIBING |= {f"is_{what}" for what in "cuda cpu meta mps xpu nested sparse quantized floating_point complex".split()}  # noqa: SIM905
_OF_THE_PART = {"requires_grad", "grad_fn", "is_leaf", "is_contiguous", "is_inference", "_base", "_version"}
_OF_THE_PART |= {f"new_{what}" for what in ("empty", "zeros", "ones", "full", "tensor")}
# What follows these must go through the whole tensor.
_BINDING = {"register_hook", "retain_grad", "requires_grad_", "__set__"}


@dataclass
class Trace:
    """What split tensors go through during the check."""

    current: ClassVar["Trace | None"] = None
    mixing: int = 0  # how often tokens have met, or their number or places have counted
    joined_for: dict[str, None] = field(default_factory=dict)
    made: list["weakref.ref[SplitTensor]"] = field(default_factory=list)


def note_mixing() -> None:
    if Trace.current is not None:
        Trace.current.mixing += 1


class _Joined:
    """A whole tensor, and the part that it was joined from. An edit of either must reach the other."""

    def __init__(self, part: Tensor, cut: Cut) -> None:
        self._part, self._cut, self.is_viewed = part, cut, False
        # Whoever reads first may want no gradient, and a later reader may. And edits must be counted.
        with torch.inference_mode(False), torch.enable_grad():
            self.whole = cut.join(part)
        self._versions = times_written(self.whole), times_written(part)

    @property
    def is_edited(self) -> bool:
        return times_written(self.whole) != self._versions[0]

    def settle(self, uncounted: bool) -> bool:
        """False if it is out of date, and nothing else can read it. `uncounted` if the part may have such edits."""
        is_behind = times_written(self._part) != self._versions[1]
        if self.is_edited:
            self._part.copy_(self._cut.part(self.whole))
        elif is_behind or uncounted:
            if not self.is_viewed:
                return False
            part = self._part if is_behind else self._part.detach()
            (self.whole if is_behind else self.whole.data).copy_(self._cut.join(part))
        self._versions = times_written(self.whole), times_written(self._part)
        return True


def _shares_memory(tensor: Tensor, other: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.untyped_storage() is other.untyped_storage()


class SplitTensor(Tensor):
    """See Note [Split tensors]."""

    rule_for: ClassVar[Callable[[str], Rule | None]]
    cut: Cut
    _local_tensor: Tensor  # as a DTensor calls it, so that whatever measures tensors finds it
    _first_version: int
    _is_recomputed: bool
    _joined: _Joined | None = None
    _viewed: list[_Joined]  # the wholes of which the model has a view. All views of one part share this list.
    _stays_whole = _is_data = False

    @property
    def part(self) -> Tensor:
        if len(self._viewed) > 1 and any(joined.is_edited for joined in self._viewed):
            raise RuntimeError(
                "Under context_parallel_size, some tokens of a tensor were edited in place, and another view of it has "
                "been sliced along the tokens too. Slice a clone, or assign to the tensor, as in x[:, 0] = 0."
            )
        self._settle(uncounted=False)
        return self._local_tensor

    def _settle(self, uncounted: bool) -> None:
        own = [] if self._joined is None or self._joined.is_viewed else [self._joined]
        for joined in sorted(own + self._viewed, key=lambda joined: not joined.is_edited):
            if not joined.settle(uncounted):
                self._joined = None

    def whole(self) -> Tensor:
        part = self.part
        note_mixing()
        if self._joined is None:
            self._joined = _Joined(part, self.cut)
        return self._joined.whole

    def apart_from_autograd(self) -> "SplitTensor":
        """As `data`, whose edits are not counted."""
        part = self.part
        if self._joined is not None and not self._joined.is_viewed:
            self._joined = None
        (data := split(part.data, self.cut))._is_data = True
        return data

    def _follow(self, result: Any, on_part: bool) -> None:
        """After an operation on it, which may have edited it or given a view."""
        for tensor in tensors_in(result):
            if isinstance(tensor, SplitTensor):
                if _shares_memory(tensor._local_tensor, self._local_tensor):
                    tensor._viewed = self._viewed
                    tensor._is_data |= self._is_data
            elif (joined := self._joined) and not joined.is_viewed and _shares_memory(tensor, joined.whole):
                joined.is_viewed = True
                self._viewed.append(joined)
        self._settle(uncounted=self._is_data or (on_part and self._local_tensor.is_inference()))

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _SIZES or name in _DESCRIBING or name == "__hash__":
            if name in _SIZES:
                note_mixing()
            with without_torch_function():
                return func(*args, **kwargs)
        if name in _OF_THE_PART and isinstance(args[0], SplitTensor) and not args[0]._stays_whole:
            return func(args[0]._local_tensor, *map_tensors(whole_of, args[1:]), **kwargs)
        operands = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, SplitTensor)]
        if (
            name in _BINDING
            or in_custom_function()
            or (in_custom_backward() and not all(tensor._is_recomputed for tensor in operands))
        ):
            for tensor in operands:
                tensor._keep_whole()
        rule = None if "out" in kwargs or any(t._stays_whole for t in operands) else cls.rule_for(name)
        if rule is not None and args and (result := rule(func, args, kwargs)) is not NotImplemented:
            if isinstance(args[0], SplitTensor):
                args[0]._follow(result, on_part=True)
            return result
        if Trace.current is not None:
            Trace.current.joined_for[name.strip("_")] = None
        args, kwargs = map_tensors(whole_of, (tuple(args), kwargs))
        with nullcontext() if operands else without_torch_function():  # or they are in an object that nothing can open
            result = func(*args, **kwargs)
        for tensor in operands:
            tensor._follow(result, on_part=False)
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def joined(tensor: Tensor) -> Tensor:  # and not kept, since no graph is recorded here
            return tensor.cut.join(tensor.part.detach()) if isinstance(tensor, SplitTensor) else tensor

        with without_torch_function():
            args, kwargs = map_tensors(joined, (tuple(args), kwargs or {}))
            return func(*args, **kwargs)

    def _keep_whole(self) -> None:
        """A custom `Function` has its own backward pass, whose gradient reaches the part through `_InGraph`."""
        is_stale = self._local_tensor.requires_grad and times_written(self._local_tensor) != self._first_version
        if is_stale and in_custom_function() and not self._stays_whole:
            raise RuntimeError(
                "Under context_parallel_size, an autograd.Function was given a tensor that had been edited in place. "
                "Give it a clone."
            )
        self._stays_whole = True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return split(self.part.detach().clone(), self.cut)


def split(part: Tensor, cut: Cut) -> SplitTensor:
    tensor = _InGraph.apply(part, cut) if part.requires_grad and torch.is_grad_enabled() else _around(part, cut)
    if Trace.current is not None:
        Trace.current.made.append(weakref.ref(tensor))
    return tensor


def _around(part: Tensor, cut: Cut) -> SplitTensor:
    tensor = tensor_without_storage(SplitTensor, cut.whole_shape(part.shape), part.dtype, part.device)
    tensor._local_tensor, tensor.cut, tensor._first_version = part, cut, times_written(part)
    tensor._is_recomputed, tensor._viewed = in_backward(), []
    return tensor


class _InGraph(torch.autograd.Function):
    """Autograd sees a split tensor itself only where that is given to a custom `Function` or to C++ code."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, cut: Cut) -> Tensor:
        ctx.cut = cut
        ctx.set_materialize_grads(False)
        return _around(part, cut)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if gradient is None else ctx.cut.sum_of_parts(whole_of(gradient)), None


def is_split(value: object) -> TypeGuard[SplitTensor]:
    return isinstance(value, SplitTensor) and not value._stays_whole


def whole_of(tensor: Tensor) -> Tensor:
    return tensor.whole() if isinstance(tensor, SplitTensor) else tensor


def shape_of(tensor: Tensor) -> torch.Size:
    """For a rule, whose reading of it is not the model's."""
    with without_torch_function():
        return tensor.shape


def part_of(value: Any, cut: Cut) -> Any:
    """Of an operand that broadcasts along the cut dimension, or lacks it, all."""
    if not isinstance(value, Tensor):
        return value
    if is_split(value) and value.cut == cut:
        return value.part
    whole = whole_of(value)
    if cut.dim < 0 or whole.shape[cut.dim] == 1:
        return whole
    note_mixing()
    return cut.part(whole)
