"""All that we do differently from one release of FSDP2 to the next.

Torch 2.15 gave FSDP2 a dtype for each parameter, gradients of several dtypes in one reduction, and a call that ends a
backward pass. `Current` uses those, and `Before215` does the same through internals.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_common import HSDPMeshInfo
from torch.distributed.fsdp._fully_shard._fully_shard import get_cls_to_fsdp_cls

from lightning_mixedprec.compat.modules import TENSOR_GRAD, without_torch_function
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.versions import require

_NO_LABEL = partial(next, itertools.repeat(nullcontext()))  # whatever the name, with no frame of Python

Kind = tuple[torch.dtype, torch.dtype]
Stock = Callable[[torch.dtype | None], None]


class Current:
    """`root` is the outermost `FSDPModule`, `group` an `FSDPParamGroup` and `param` an `FSDPParam`."""

    def policy(self, computes: Mapping[Tensor, torch.dtype], reduce: torch.dtype) -> MixedPrecisionPolicy:
        """For one group. FSDP2 casts to one dtype only, so a parameter that needs another must cast itself."""
        common = commonest_cast(computes)
        kept = {id(parameter) for parameter, dtype in computes.items() if dtype != common}
        override: Any = {"param_dtype_override_fn": lambda p: p.dtype if id(p) in kept else None}
        return MixedPrecisionPolicy(common, reduce, cast_forward_inputs=False, **override)

    def init_dtypes(self, group: Any, stock: Callable[[], None], computes: list[torch.dtype]) -> None:
        """`stock` is the group's own `_init_mp_dtypes`."""
        with _frozen(group):
            stock()

    def start(self, root: Any) -> None:
        root.set_manual_backward_finalization(True)
        root.set_reduce_scatter_unused_params(True)

    def gradients(self, params: Iterable[Any]) -> dict[Any, Tensor | None]:
        """This rank's whole gradients, not yet reduced, for those that have been gathered."""
        return {param: TENSOR_GRAD.__get__(param._unsharded_param) for param in params if param.has_copy}

    def set_gradients(self, gradients: Mapping[Any, Tensor | None]) -> None:
        for param, gradient in gradients.items():
            copy: Any = param._unsharded_param
            if gradient is not None and copy.grad_dtype not in (None, gradient.dtype):
                TENSOR_GRAD.__set__(copy, None)
                copy.grad_dtype = None  # FSDP2 sets it again
            TENSOR_GRAD.__set__(copy, gradient)

    def reduce(self, group: Any, gradients: dict[Any, Tensor | None], stock: Stock, narrow: bool) -> None:
        """Reduce the gradient of every trainable parameter, or zeros. `stock` runs the group's `post_backward`.

        With `narrow`, it is told their compute dtype, which they are all in. `gradients` is emptied, so that FSDP2 can
        free them.
        """
        if narrow:
            with Patch(group, "reduce_scatter_unused_params", False):
                for compute, _ in self._by_kind(gradients, None):
                    stock(compute)
        else:
            gradients.clear()
            stock(None)

    def _by_kind(self, gradients: dict[Any, Tensor | None], wide: torch.dtype | None) -> Iterator[Kind]:
        """Leaves the gradients of one compute and storage dtype in place at a time.

        They are in the first, since widening all would triple memory. Given `wide`, sums of micro-batches are in that.
        """
        kinds: defaultdict[Kind, list[Any]] = defaultdict(list)
        for param in gradients:
            kinds[param.compute_dtype, param.orig_dtype].append(param)
        order = list(kinds)
        if len(order) > 1:
            self.set_gradients(dict.fromkeys(gradients))
            # Each waits for the one before, so the largest goes last and overlaps the rest of the backward pass.
            order.sort(key=lambda kind: sum(param._orig_size.numel() for param in kinds[kind]))
        for kind in order:
            self._set_alike(kinds[kind], gradients, wide)
            yield kind

    def _set_alike(self, params: list[Any], gradients: dict[Any, Tensor | None], wide: torch.dtype | None) -> None:
        taken = dict(zip(params, map(gradients.pop, params), strict=True))
        with without_torch_function():
            compute = params[0]._unsharded_param.dtype
            fresh = wide is None or {gradient.dtype for gradient in taken.values() if gradient is not None} <= {compute}
            dtype = compute if fresh else wide
            for param, gradient in taken.items():
                taken[param] = (
                    torch.zeros_like(param._unsharded_param, dtype=dtype) if gradient is None else gradient.to(dtype)
                )
            self.set_gradients(taken)

    def wait_for_reductions(self, root: Any) -> None:
        context = root._get_fsdp_state()._state_ctx
        context.post_backward_final_callback_queued = False
        root.finalize_backward()


class Before215(Current):
    def policy(self, computes: Mapping[Tensor, torch.dtype], reduce: torch.dtype) -> MixedPrecisionPolicy:
        return MixedPrecisionPolicy(commonest_cast(computes), reduce, cast_forward_inputs=False)

    def init_dtypes(self, group: Any, stock: Callable[[], None], computes: list[torch.dtype]) -> None:
        super().init_dtypes(group, stock, computes)
        require(group, "_orig_dtype", "_reduce_dtype")
        group._reduce_dtype = group.mp_policy.reduce_dtype
        for param, compute in zip(group.fsdp_params, computes, strict=True):
            require(param, "param_dtype", "reduce_dtype", "unsharded_accumulated_grad")
            param.reduce_dtype = group._reduce_dtype
            if compute != param.param_dtype:
                param.param_dtype = None

    def start(self, root: Any) -> None:
        pass

    def gradients(self, params: Iterable[Any]) -> dict[Any, Tensor | None]:
        found = super().gradients(params)
        for param in found:
            if param.unsharded_accumulated_grad is not None:
                param.accumulate_unsharded_grad_if_needed()
                found[param] = param.unsharded_accumulated_grad
        return found

    def set_gradients(self, gradients: Mapping[Any, Tensor | None]) -> None:
        for param, gradient in gradients.items():
            TENSOR_GRAD.__set__(param._unsharded_param, None)
            param.unsharded_accumulated_grad = gradient

    def reduce(self, group: Any, gradients: dict[Any, Tensor | None], stock: Stock, narrow: bool) -> None:
        """A reduction takes one dtype in and one out, so each pair has its own."""
        for compute, storage in self._by_kind(gradients, None if narrow else group._reduce_dtype):
            group._orig_dtype = storage
            stock(compute if narrow else None)

    def wait_for_reductions(self, root: Any) -> None:
        root._get_fsdp_state()._root_post_backward_final_callback()


def sharding_integers() -> AbstractContextManager[None]:
    """Surrounds `fully_shard`. Torch 2.11 makes each shard trainable before it freezes it, which integers cannot be."""
    if torch.__version__ >= "2.12":
        return nullcontext()
    frozen_at_first = SimpleNamespace(**{**vars(nn), "Parameter": partial(nn.Parameter, requires_grad=False)})
    return Patch(_fsdp_param, "nn", frozen_at_first)


def allow_any_bases(kind: type) -> None:
    """`fully_shard` puts `FSDPModule` before a module's class, whose first base decides how its objects lie in memory.

    With `Generic` or `ABC` first they lie otherwise. So we make that class with the bases reversed, in the usual order.
    """
    base: Any = kind
    while base.__dictoffset__:
        base = base.__base__
    if base is not object and kind not in get_cls_to_fsdp_cls() and not issubclass(kind, FSDPModule):
        order = {"mro": lambda made: [made, FSDPModule, *kind.__mro__]}
        metaclass = type(type(kind).__name__, (type(kind),), order)
        get_cls_to_fsdp_cls()[kind] = metaclass(f"FSDP{kind.__name__}", (kind, FSDPModule), {})


def labelling_on_demand() -> AbstractContextManager[None]:
    """FSDP2 labels a dozen ranges for each block of a step, at a sixth of its host time, even with no profiler."""
    return (
        nullcontext() if torch.autograd._profiler_enabled() else Patch(_fsdp_param_group, "record_function", _NO_LABEL)
    )


def commonest_cast(computes: Mapping[Tensor, torch.dtype]) -> torch.dtype | None:
    casts = [dtype for parameter, dtype in computes.items() if dtype != parameter.dtype]
    return max(casts, key=casts.count, default=None)


def groups_of(state: Any) -> list[Any]:
    """An FSDP2 state has a list of groups, or in torch 2.11 at most one."""
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))


def reshard_over(module: Any, mesh: DeviceMesh) -> None:
    """As `reshard_after_forward=mesh.shape[1]`, for which `fully_shard` makes new process groups at every call."""
    info = HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)
    for group in groups_of(module._get_fsdp_state()):
        for owner in (group, *group.fsdp_params):
            require(owner, "post_forward_mesh_info")
            owner.post_forward_mesh_info = info
        for param in group.fsdp_params:
            param._init_sharded_post_forward_param_metadata(torch.empty(param._orig_size, device="meta"))


@contextmanager
def _frozen(group: Any) -> Iterator[None]:
    """FSDP2 refuses trainable weights of two storage dtypes in a group, though it can gather and reduce them."""
    trainable = [param.sharded_param for param in group.fsdp_params if param.sharded_param.requires_grad]
    for shard in trainable:
        shard.requires_grad_(False)
    try:
        yield
    finally:
        for shard in trainable:
            shard.requires_grad_(True)


_POLICY_FIELDS = {field.name for field in dataclasses.fields(MixedPrecisionPolicy)}
fsdp_version = Current() if "param_dtype_override_fn" in _POLICY_FIELDS else Before215()
