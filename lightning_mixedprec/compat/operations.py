"""Seeing each tensor operation and each autograd node, which torch allows only through private APIs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "fsdp")


class Operation:
    """One call of a kernel, below autograd and autocast: dtypes are those that really run."""

    def __init__(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.kernel, self.args, self.kwargs = kernel, args, kwargs
        self.name, self.is_view, self.is_collective, self._written = _describe(kernel)

    @property
    def operands(self) -> list[Any]:
        """The arguments, with lists spread out and without the `out` tensors."""
        given = [*self.args, *(value for key, value in self.kwargs.items() if key not in self._written.values())]
        return spread(given)

    @property
    def written(self) -> list[Tensor]:
        given = [self.args[at] if at < len(self.args) else self.kwargs.get(key) for at, key in self._written.items()]
        return [tensor for tensor in spread(given) if isinstance(tensor, Tensor)]

    @property
    def is_repeatable(self) -> bool:
        """Whether it is one of torch's own kernels, and draws no random numbers."""
        kernel = self.kernel
        own = isinstance(kernel, torch._ops.OpOverload) and kernel.namespace == "aten"
        return own and torch.Tag.nondeterministic_seeded not in kernel.tags

    @property
    def draws(self) -> bool:
        """Whether it draws random numbers. Attention is tagged so with no dropout too."""
        kernel = self.kernel
        if not isinstance(kernel, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded not in kernel.tags:
            return False
        arguments = {argument.name: argument.default_value for argument in kernel._schema.arguments}
        return (arguments | dict(zip(arguments, self.args, strict=False)) | self.kwargs).get("dropout_p") != 0

    @property
    def returns(self) -> int:
        return len(self.kernel._schema.returns)

    def takes(self, keyword: str) -> bool:
        return any(argument.name == keyword and argument.kwarg_only for argument in self.kernel._schema.arguments)

    def mapped(self, change: Callable[[Any], Any]) -> "Operation":
        """The same kernel, with `change` applied to each argument and to each item of a list."""

        def apply(value: Any) -> Any:
            return list(map(apply, value)) if type(value) in (list, tuple) else change(value)

        if not isinstance(self.kernel, torch._ops.OpOverload):
            return self
        return Operation(self.kernel, tuple(map(apply, self.args)), {k: apply(v) for k, v in self.kwargs.items()})

    def with_arguments(self, values: dict[str, Any]) -> "Operation":
        """With these values for any of the positional arguments that have their names."""
        if not isinstance(self.kernel, torch._ops.OpOverload) or self.kernel.namespace != "aten":
            return self
        named = zip(self.kernel._schema.arguments, self.args, strict=False)
        return Operation(self.kernel, tuple(values.get(formal.name, given) for formal, given in named), self.kwargs)

    def run(self) -> Any:
        return self.kernel(*self.args, **self.kwargs)


def spread(value: Any) -> list[Any]:
    leaves = []
    for item in value if isinstance(value, (list, tuple)) else [value]:
        if isinstance(item, (list, tuple)):
            leaves += spread(item)
        else:
            leaves.append(item)
    return leaves


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """All that a call may change. A collective's schema names none of it, nor batch norm's its statistics."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return spread([given.get(name) for name in _written_names(op)])


@cache
def _written_names(op: Any) -> list[str]:
    info = torch._C._SchemaInfo(op._schema)
    return [a.name for a in op._schema.arguments if op.namespace == "c10d" or info.is_mutable(a.name)]


def decomposed(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of an operator that is written in others, or `NotImplemented`. Inference mode lets those through."""
    return op.decompose(*args, **kwargs) if _is_composite(op) else NotImplemented


@cache
def _is_composite(op: Any) -> bool:
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has("CompositeImplicitAutograd") and not has("CPU") and not has("CompositeExplicitAutograd")


def is_pointwise(name: str) -> bool:
    """Whether torch tags an operator of this name so, and it gives tensors and draws no random numbers."""
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("_") else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    tags = {tag for overload in overloads for tag in overload.tags}
    return torch.Tag.pointwise in tags and not tags & {
        torch.Tag.nondeterministic_seeded,
        torch.Tag.data_dependent_output,
    }


def is_being_traced() -> bool:
    """By the compiler, at any of its stages."""
    return torch._guards.TracingContext.try_get() is not None


@cache
def _describe(kernel: Any) -> tuple[str, bool, bool, dict[int, str]]:
    name = kernel.__name__.partition(".")[0]
    if not isinstance(kernel, torch._ops.OpOverload):
        return name, False, False, {}
    written = {at: a.name for at, a in enumerate(kernel._schema.arguments) if a.alias_info and a.alias_info.is_write}
    return name, kernel.is_view or name == "_unsafe_view", kernel.namespace in _COLLECTIVES, written


class Interception(TorchDispatchMode):
    """Within this context `handle` runs each operation."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Operation], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(Operation(func, args, kwargs or {}))


class InterceptionOfParts(Interception):
    """It meets the plain tensors inside a subclass such as DTensor, and compiled code stays compiled."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if torch._guards.active_fake_mode() is not None:  # DTensor works out shapes
            return func(*args, **(kwargs or {}))
        return self._handle(Operation(func, args, kwargs or {}))


def alias_of(tensor: Tensor) -> Tensor:
    """One with no graph that counts the writes to `tensor`, also if it is made below autograd."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


@contextmanager
def measuring() -> Iterator[None]:
    """For measurements: no mode, autocast or autograd sees them."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def arrived(value: Any) -> Any:
    """The result of a functional collective, outside autograd. Anything else is returned as it is."""
    return value.trigger_wait() if isinstance(value, AsyncCollectiveTensor) else value


def readable(value: Any) -> Tensor | None:
    """The dense tensor that holds this rank's values of `value`, if it has any. FSDP2 frees storage under tensors."""
    if isinstance(value, DTensor):
        value = value._local_tensor
    value = arrived(value)
    if not isinstance(value, Tensor) or type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if value.layout != torch.strided or value.is_nested or value.is_meta or not torch._C._has_storage(value):
        return None
    return value if value.numel() and value.untyped_storage().nbytes() else None


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def bare_function(node: Node) -> tuple[type, list[torch.dtype]] | None:
    """For a custom autograd function with no `custom_fwd`: its class, and the dtypes of its differentiable inputs."""
    if not isinstance(node, BackwardCFunction) or hasattr(node, "_fwd_used_autocast"):
        return None
    dtypes = [earlier._input_metadata[at].dtype for earlier, at in node.next_functions if earlier is not None]
    return node._forward_cls, dtypes


def is_weight_copy(tensor: Tensor) -> bool:
    """Whether `tensor` is a parameter, autocast's copy of one, or a view of either."""
    base = tensor if tensor._base is None else tensor._base
    node = base.grad_fn
    if node is not None and node.name().startswith("ToCopyBackward"):
        base = getattr(node.next_functions[0][0], "variable", base)
    return isinstance(base, nn.Parameter)


_AUTOCAST_KEYS = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}  # type: ignore[attr-defined, unused-ignore]


@cache
def losses_in_fp32_on_cpu_only() -> list[Any]:
    """The loss operators that autocast has a rule for on a CPU, and none on CUDA."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = set(registered("AutocastCPU")) - set(registered("AutocastCUDA"))
    paths = [name.removeprefix("aten::").partition(".") for name in sorted(names) if "_loss" in name]
    return [getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in paths]


def has_cuda_autocast_rule(name: str) -> bool:
    return name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")


@contextmanager
def autocast_rules(rules: Mapping[tuple[str, str], Callable[..., Any]]) -> Iterator[None]:
    """Each rule runs, with autocast off, in place of its operator on its type of device, unless that has one."""

    def run(rule: Callable[..., Any], key: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            return rule(*args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    try:
        for (name, device_type), rule in rules.items():
            key = _AUTOCAST_KEYS[device_type]
            if not torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
                library.impl(name, partial(run, rule, key), key.name)
        yield
    finally:
        library._destroy()


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def without_top_mode(kind: type) -> AbstractContextManager[Any]:
    """Takes the innermost function mode off meanwhile, if it is of this class."""
    is_on = isinstance(torch.overrides._get_current_function_mode(), kind)
    return torch.overrides._pop_mode_temporarily() if is_on else nullcontext()
