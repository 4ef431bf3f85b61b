"""What torch keeps private about DTensors and meshes."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch._library import simple_registry
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils import _foreach_utils

from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.versions import require

_LIBRARY = torch.library.Library("aten", "IMPL")
AUTOCAST_DEVICE_TYPES = tuple(torch._C._autocast_supported_devices())


def wrap_where_it_is(reference: DTensor, part: Tensor) -> DTensor:
    """`DTensor.from_local`, without its move to the mesh's device and outside autograd. A shard gives a shard."""
    spec = changed_spec(reference._spec, dtype=part.dtype)
    if hasattr(type(reference), "with_part"):
        return type(reference).with_part(part.detach(), spec)  # type: ignore[attr-defined]
    return DTensor(part.detach(), spec, requires_grad=False)


def changed_spec(
    spec: Any,
    placements: Sequence[Placement] | None = None,
    shape: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """A DTensor's layout, shape and dtype. It is `spec` itself where nothing changes, which is quick to compare."""
    old = spec.tensor_meta
    new = TensorMeta(
        old.shape if shape is None else torch.Size(shape),
        old.stride if stride is None else tuple(stride),
        dtype or old.dtype,
    )
    if placements is None and new == old:
        return spec
    return DTensorSpec(spec.mesh, spec.placements if placements is None else tuple(placements), tensor_meta=new)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(make_contiguous_strides_for(tuple(shape)))


def sharded_dim(placement: Placement) -> int | None:
    """Also for the placement that sharding gives a tensor-parallel weight, which is no `Shard`."""
    return getattr(placement, "dim", None)


def on_dim(placement: Any, dim: int) -> Placement:
    factor = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(dim, **factor)


def as_stock(tensor: Tensor) -> Tensor:
    """A DTensor of a subclass as torch's own, with the same memory."""
    is_subclass = isinstance(tensor, DTensor) and type(tensor) is not DTensor
    return DTensor(tensor._local_tensor, tensor._spec, requires_grad=False) if is_subclass else tensor  # type: ignore[attr-defined]


def set_layout(tensor: DTensor, part: Tensor, spec: Any) -> None:
    """Give `tensor` other values, and with them perhaps another shape, dtype or device."""
    tensor._local_tensor, tensor._spec = part, spec
    with torch._C.DisableTorchFunction():
        torch._C.TensorBase.data.__set__(tensor, DTensor(part, spec, requires_grad=False))  # type: ignore[attr-defined]


def mark_as_alias(view: Tensor, base: Tensor) -> None:
    """Torch's C++ code tells a view from a copy by their storages, though a DTensor's holds nothing."""
    torch._functionalize_unsafe_set(view, base)


def register_for_foreach(kind: type) -> None:
    """As DTensor registers itself. Optimizers and clipping take their multi-tensor paths only for listed classes."""
    for module in (import_module("torch.optim.optimizer"), _foreach_utils):
        require(module, "_foreach_supported_types")
        module._foreach_supported_types.append(kind)


def dispatch_to_subclass(kind: type) -> None:
    """Torch 2.11 takes any subclass of DTensor past its `__torch_dispatch__`, but not past a rule for the operator."""
    if torch.__version__ >= "2.12":
        return
    holder = simple_registry.GenericTorchDispatchRuleHolder
    require(holder, "register")
    stock = holder.__init__

    def rule(kind: Any, *call: Any) -> Any:
        return kind.__torch_dispatch__(*call)

    def with_rule(rules: Any, *args: Any) -> None:
        stock(rules, *args)
        rules.register(kind, rule)

    for entry in list(simple_registry.singleton._data.values()):
        entry.torch_dispatch_rules.register(kind, rule)
    Patch(holder, "__init__", with_rule)  # an operator gets its entry at its first call


def refuse_as_data(kind: type) -> None:
    """`ordinary.data = shard` would leave a tensor with no memory. Only this check sees it, and only for subclasses."""
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checked(target: Tensor, value: Tensor) -> bool:
        if isinstance(value, kind) and type(target) in (Tensor, torch.nn.Parameter):
            raise RuntimeError(
                "An ordinary tensor cannot take a shard as its `.data`. Write `tensor.data.copy_(value)`, or assign "
                "`value.full_tensor()`, on every rank."
            )
        return check._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, value)

    if not torch._C._dispatch_has_kernel_for_dispatch_key(check.name(), "PythonTLSSnapshot"):
        _LIBRARY.impl(check, checked, "PythonTLSSnapshot")


def own_slices(tensor: DTensor) -> tuple[slice, ...]:
    """Where this rank's shard lies in the whole tensor."""
    sizes, corner = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))


def merged_mesh(mesh: DeviceMesh, outer: str | None, merged: tuple[str, ...]) -> DeviceMesh:
    """The `merged` dimensions of `mesh` as one, below `outer` if there is one."""
    flat = mesh[merged]._flatten()
    return DeviceMesh._concatenate([mesh[outer], flat]) if outer else flat


def drop_values(parameter: Tensor) -> None:
    """Free the memory of a parameter that has been replaced."""
    parameter.grad = None
    if isinstance(parameter, DTensor):
        del parameter._local_tensor
    elif not hasattr(parameter, "__tensor_flatten__"):  # such a wrapper's values are among its attributes
        parameter.data = torch.empty(0, dtype=parameter.dtype, device=parameter.device)


def local_part(tensor: Any) -> Any:
    """A DTensor's local tensor, outside autograd and faster than `to_local`. Anything else is returned as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def layout_of(tensor: Any) -> tuple[DeviceMesh, tuple[Placement, ...]] | None:
    """A DTensor's mesh and placements, in one call."""
    spec = getattr(tensor, "_spec", None)
    return None if spec is None else (spec.mesh, spec.placements)


def laid_out_alike(one: Any, other: Any) -> bool:
    """FSDP2 gives a gradient its parameter's own spec, so there is seldom anything to compare."""
    return getattr(one, "_spec", None) is getattr(other, "_spec", None) or layout_of(one) == layout_of(other)


def as_own_result(tensor: Tensor) -> Tensor:
    """What `to_local` gives may not have arrived, and autograd refuses to edit it in place. This copies nothing."""
    return tensor if torch.compiler.is_compiling() else torch.ops.aten._unsafe_view(tensor, tensor.shape)
