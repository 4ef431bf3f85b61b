"""All that we do differently from one release of FSDP2 to the next.

Torch 2.15 gave FSDP2 a dtype for each parameter, gradients of several dtypes in one reduction, and a call that ends a
backward pass. `Current` uses those, and `Before215` does the same through internals.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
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

_NO_LABEL = nullcontext()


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

    def gradient(self, param: Any) -> Tensor | None:
        """This rank's whole gradient, not yet reduced."""
        return TENSOR_GRAD.__get__(param._unsharded_param)

    def set_gradient(self, param: Any, gradient: Tensor | None) -> None:
        TENSOR_GRAD.__set__(param._unsharded_param, gradient)

    def reduce(self, group: Any, gradients: dict[Any, Tensor | None], stock: Callable[[], None]) -> None:
        """Reduce the gradient of every trainable parameter, or zeros. `stock` is the group's `post_backward`.

        `gradients` is emptied, so that FSDP2 can free them.
        """
        gradients.clear()
        stock()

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

    def gradient(self, param: Any) -> Tensor | None:
        if param.unsharded_accumulated_grad is None:
            return TENSOR_GRAD.__get__(param._unsharded_param)
        param.accumulate_unsharded_grad_if_needed()
        return param.unsharded_accumulated_grad

    def set_gradient(self, param: Any, gradient: Tensor | None) -> None:
        TENSOR_GRAD.__set__(param._unsharded_param, None)
        param.unsharded_accumulated_grad = gradient

    def reduce(self, group: Any, gradients: dict[Any, Tensor | None], stock: Callable[[], None]) -> None:
        """A reduction takes one dtype in and one out, so each pair has its own. Widening all would triple memory."""
        kinds: defaultdict[tuple[torch.dtype, torch.dtype], list[Any]] = defaultdict(list)
        with without_torch_function():
            for param in gradients:
                kinds[param._unsharded_param.dtype, param.orig_dtype].append(param)
        order = list(kinds)
        if len(order) > 1:
            for param in gradients:
                self.set_gradient(param, None)
            # Each waits for the one before, so the largest goes last and overlaps the rest of the backward pass.
            order.sort(key=lambda kind: sum(param._orig_size.numel() for param in kinds[kind]))
        for compute, storage in order:
            self._set_alike(kinds[compute, storage], gradients, compute, group._reduce_dtype)
            group._orig_dtype = storage
            stock()

    def _set_alike(
        self, params: list[Any], gradients: dict[Any, Tensor | None], compute: torch.dtype, reduce: torch.dtype
    ) -> None:
        taken = list(map(gradients.pop, params))
        # Those that were held back under accumulation are in the reduce dtype already.
        fresh = {gradient.dtype for gradient in taken if gradient is not None} <= {compute}
        for param, gradient in zip(params, taken, strict=True):
            if gradient is None:
                gradient = torch.zeros_like(param._unsharded_param, dtype=compute)
            self.set_gradient(param, gradient if fresh else gradient.to(reduce))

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
    return Patch(_fsdp_param_group, "record_function", _label)


def _label(name: str) -> AbstractContextManager[Any]:
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _NO_LABEL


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
