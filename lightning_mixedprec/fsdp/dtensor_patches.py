"""Making shards answer to hook code as whole tensors would.

Note [Whole semantics]
    On a DTensor `w.norm().item()` is one rank's part, `w[0].zero_()` changes a temporary copy, `w.normal_()` can draw
    the same numbers on every rank, and `torch.save` writes one shard, all without a word. A DTensor cannot be
    subclassed without losing torch's fused paths, so these methods are replaced on the class. They differ from
    torch's only for our shards and what is computed from them, and not in a known optimizer's step. They stay for good:
    a value can outlive its model, and torch's caches keep its mesh alive, so nothing tells when the last one is gone.

Note [Our meshes]
    A computed value shows where it came from only by its mesh. Torch takes that from a cache, which hands back the
    first of all equal meshes that it met. So shards lie on a copy of the mesh that is equal, and so mixes with the
    user's, but hashes differently, which keeps the two apart in every cache. The result of an operation on both may
    lie on either. From the first such operation on, both count as ours.
"""

import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.dtensors import laid_out_as, local, whole

Meet = Callable[[str], None]


@dataclass
class _Meeting:
    """Any of these makes the same collective, so ranks need not agree on which models have been collected."""

    models: list[weakref.WeakMethod[Meet]] = field(default_factory=list)
    without_model: Meet | None = None

    def __call__(self, activity: str) -> None:
        if meet := next(filter(None, (model() for model in self.models)), self.without_model):
            meet(activity)


_MEETINGS: dict[DeviceMesh, _Meeting] = {}


class _Switch(threading.local):
    native = False


_switch = _Switch()


def set_apart(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh to shard on. See Note [Our meshes]."""
    ours = copy.copy(mesh)
    ours._hash = hash((hash(mesh), 1))
    if hash(ours) == hash(mesh):
        raise RuntimeError(f"torch {torch.__version__} no longer has DeviceMesh._hash. Install an earlier release.")
    _patch_dtensor()
    _MEETINGS.setdefault(ours, _Meeting())
    return ours


def give_whole_semantics(meshes: set[DeviceMesh], meet: Meet, without_model: Meet | None = None) -> None:
    """`meet` raises unless all ranks have come; it precedes each gather.

    It is a model's method and is held weakly. The latest one that is alive is used, or else `without_model`.
    """
    _patch_dtensor()
    for mesh in meshes:
        meeting = _MEETINGS.setdefault(mesh, _Meeting())
        others = [model for model in meeting.models if model() not in (None, meet)]
        meeting.models = [weakref.WeakMethod(meet), *others]
        meeting.without_model = without_model or meeting.without_model


def meeting_for(tensor: DTensor) -> Meet | None:
    """What must precede a gather of `tensor`, or None where torch's own behaviour stands."""
    if torch.compiler.is_compiling() or _switch.native:
        return None
    meeting = _MEETINGS.get(tensor.device_mesh)
    return meeting if meeting is not None and meeting.models else None


@cache
def _patch_dtensor() -> None:
    propagator = DTensor._op_dispatcher.sharding_propagator
    propagate = propagator._propagate_tensor_meta_non_cached

    def noting_mixed_meshes(schema: Any) -> Any:
        """Torch calls this once for each kind of operation that its caches lack."""
        leaves = tree_leaves((schema.args_schema, schema.kwargs_schema))
        meshes = {leaf.mesh for leaf in leaves if isinstance(leaf, DTensorSpec)}
        for ours in meshes & _MEETINGS.keys():
            _MEETINGS.update({mesh: _MEETINGS[ours] for mesh in meshes if mesh == ours})
        return propagate(schema)

    Patch(propagator, "_propagate_tensor_meta_non_cached", noting_mixed_meshes)
    for replacement, names in _REPLACEMENTS.items():
        for name in names.split():
            Patch(DTensor, name, _dispatching(getattr(DTensor, name), replacement, name))


@contextmanager
def torch_semantics(native: bool = True) -> Iterator[None]:
    before, _switch.native = _switch.native, native
    try:
        yield
    finally:
        _switch.native = before


class WholeScalars(TorchFunctionMode):
    """`torch.tensor` on a list of DTensors, as in Lightning's `grad_norm`, fails before any method is called."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*(map_tensors(whole, args) if func is torch.tensor else args), **(kwargs or {}))


def _dispatching(original: Any, replacement: Any, name: str) -> Any:
    @wraps(original)
    def method(tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
        meet = meeting_for(tensor)
        if meet is None or all(placement.is_replicate() for placement in tensor.placements):
            return original(tensor, *args, **kwargs)

        def gather() -> Tensor:
            meet(f"called {name} on a shard, or on a value computed from one")
            return whole(tensor)

        with torch_semantics():
            result = replacement(name, tensor, gather, *args, **kwargs)
            return original(tensor, *args, **kwargs) if result is NotImplemented else result

    return method


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _store(tensor: Tensor, value: Tensor) -> Tensor:
    with torch.no_grad():
        local(tensor).copy_(local(laid_out_as(tensor, value)))
    return tensor


def _read(name: str, tensor: DTensor, gather: Any, /, *args: Any, **kwargs: Any) -> Any:
    if name == "__format__" and tensor.ndim:
        return NotImplemented  # printing a shard needs no other rank
    return getattr(gather().to(tensor.device), name)(*args, **kwargs)


def _write(name: str, tensor: DTensor, gather: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_tracked(tensor):
        return NotImplemented
    value = gather()
    args, kwargs = map_tensors(whole, (args, kwargs))
    getattr(value, name)(*args, **kwargs)
    return _store(tensor, value)


def _draw(name: str, tensor: DTensor, gather: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_tracked(tensor):
        return NotImplemented
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return _store(tensor, getattr(blank, name)(*args, **kwargs))


def _view(name: str, tensor: DTensor, gather: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_tracked(tensor):
        return NotImplemented
    value = gather().contiguous()
    args, kwargs = map_tensors(whole, (args, kwargs))
    return _Window.over(getattr(value, name)(*args, **kwargs), tensor, value)


class _Window(Tensor):
    """A view of a gathered copy. What is written to it goes on to the shard."""

    shard: Tensor
    gathered: Tensor

    @classmethod
    def over(cls, result: Any, shard: Tensor, gathered: Tensor) -> Any:
        def wrapped(view: Tensor) -> Tensor:
            if type(view) is not Tensor or view.untyped_storage() is not gathered.untyped_storage():
                return view
            window = view.as_subclass(cls)
            window.shard, window.gathered = shard, gathered
            return window

        return map_tensors(wrapped, result)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        windows = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        with torch._C.DisableTorchFunctionSubclass(), torch_semantics():
            if func is Tensor.__reduce_ex__ or func is Tensor.__deepcopy__:
                return func(args[0].clone(), *args[1:])
            versions = [0 if window.is_inference() else window._version for window in windows]
            result = func(*args, **(kwargs or {}))
            for window, version in zip(windows, versions, strict=True):
                if not window.is_inference() and window._version != version:
                    window._write_through()
                result = cls.over(result, window.shard, window.gathered)
        return result

    def _write_through(self) -> None:
        # Only the elements in view: the rest of the copy may be stale by now.
        written = torch.zeros_like(self.gathered, dtype=torch.bool)
        written.as_strided(self.size(), self.stride(), self.storage_offset() - self.gathered.storage_offset()).fill_(
            True
        )
        mask, values = (local(laid_out_as(self.shard, tensor)) for tensor in (written, self.gathered))
        with torch.no_grad():
            local(self.shard).copy_(torch.where(mask, values, local(self.shard)))


_REPLACEMENTS = {
    _read: "item tolist numpy __float__ __int__ __bool__ __format__ __reduce_ex__",
    _write: "__setitem__ index_fill_ index_copy_ index_put_ fill_diagonal_",
    _draw: "uniform_ normal_ bernoulli_ random_ exponential_",
    _view: "__getitem__ narrow select diagonal chunk split unbind",
}
