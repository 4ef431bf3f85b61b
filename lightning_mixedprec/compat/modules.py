"""Private attributes of torch's modules and tensors."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils._device import DeviceContext

from lightning_mixedprec.compat.patch import Patch

# The real ones, for tensor classes that override them.
TENSOR_DATA: Any = torch._C.TensorBase.data
TENSOR_GRAD: Any = torch._C.TensorBase.grad


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to each tensor in it. Where nothing changes it is the same object."""
    if isinstance(value, Tensor):
        return function(value)
    leaves, structure = _pytree.tree_flatten(value)
    mapped = [function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return value if all(map(operator.is_, mapped, leaves)) else _pytree.tree_unflatten(mapped, structure)


def tensor_without_storage(kind: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


without_torch_function = torch._C.DisableTorchFunctionSubclass
without_function_modes = torch._C.DisableTorchFunction  # nor subclasses
has_storage = torch._C._has_storage
# Raises on a CPU. On a GPU it stops the run as torch's own index checks do, with no wait for the device.
assert_on_device = torch._assert_async


def free_pinned_memory() -> None:
    """Torch keeps what has been pinned once, and the system can neither use nor swap it."""
    torch._C._host_emptyCache()  # type: ignore[attr-defined, unused-ignore]


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def times_written(tensor: Tensor) -> int:
    """It grows with each edit. A DTensor and its local part count theirs separately."""
    part = getattr(tensor, "_local_tensor", None)
    return (0 if tensor.is_inference() else tensor._version) + (0 if part is None else times_written(part))


@contextmanager
def outside_inference() -> Iterator[None]:
    """For tensors that outlive the call. Below autograd this also has views share their base's version counter."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def non_persistent(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def parameter_of_class(kind: type, value: Tensor, requires_grad: bool) -> nn.Parameter:
    """Past the class's constructor, whose arguments are its own."""
    return Tensor._make_subclass(kind, value, requires_grad)


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


buffer_table: Callable[[nn.Module], dict[str, Tensor | None]] = operator.attrgetter("_buffers")


def carry_over(old: Tensor, new: Tensor) -> None:
    """Give a parameter's replacement its attributes and hooks."""
    vars(new).update({name: value for name, value in vars(old).items() if name not in vars(new)})
    if old._backward_hooks or old._post_accumulate_grad_hooks:
        trainable = new.requires_grad
        new.requires_grad_(True)
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
        new.requires_grad_(trainable)


class _Watched(dict[str, nn.Parameter | None]):
    """A module's parameter table that reports attribute reads. `parameters()` iterates, so it is not reported."""

    module: nn.Module
    on_read: Callable[[], None]

    def __getitem__(self, name: str) -> nn.Parameter | None:
        self.on_read()
        return dict.__getitem__(self.module._parameters, name)  # the report may have put another table there


def watch_parameter_reads(module: nn.Module, on_read: Callable[[], None] | None) -> None:
    """Call `on_read` before each `module.weight`, until this is called again with None."""
    table = dict(module._parameters.items())
    if on_read is not None:
        table = _Watched(table)
        table.module, table.on_read = module, on_read
    vars(module)["_parameters"] = table


def set_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    # `setattr` reads the old value first, which a watched table would report; recurrent layers need it all the same.
    if isinstance(module, nn.RNNBase):
        setattr(module, name, parameter)
    else:
        module._parameters[name] = parameter


never_compiled = torch._disable_dynamo


_REGISTRIES = frozenset(vars(nn.Module())) - {"_buffers", "training"}


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes and its table of buffers, without torch's tables of parameters, children and hooks."""
    return {name: value for name, value in vars(module).items() if name not in _REGISTRIES}


def storage_of(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def watch_meta_device(note: Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]) -> None:
    """Tell `note` of each call under `torch.device("meta")`, and of its result. Other devices are left as they are."""

    class Watching(DeviceContext):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = super().__torch_function__(func, types, args, kwargs)
            if not torch.compiler.is_compiling():
                note(func, args, kwargs or {}, result)
            return result

    stock = DeviceContext.__init__

    def initialise(context: DeviceContext, device: Any) -> None:
        stock(context, device)
        if context.device.type == "meta" and type(context) is DeviceContext:
            context.__class__ = Watching

    Patch(DeviceContext, "__init__", initialise)


def is_compiled_module(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def forward_hooks(module: nn.Module) -> tuple[list[Any], list[Any]]:
    """Those that run before it, and those after."""
    return list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())


child_table: Callable[[nn.Module], dict[str, nn.Module | None]] = operator.attrgetter("_modules")
