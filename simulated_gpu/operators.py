"""Values for torch's kernels. After a real CUDA operator has launched them, the CPU's fills the same memory."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from simulated_gpu import counter, driver
from simulated_gpu.host import (
    is_large,
    leaves,
    map_leaves,
    on_host,
    store,
    unobserved,
    wants_values,
    without_values,
    zero_small,
)
from simulated_gpu.stand_ins import STAND_INS, embedding_backward_for_few

aten = torch.ops.aten
_NARROW = (torch.bfloat16, torch.float16)
# Their host code reads what their kernels wrote, or calls a library that the driver lacks. Each waits on a real GPU.
_ONLY_ON_HOST = ("nonzero", "masked_select", "unique", "bincount", "repeat_interleave", "equal", "linalg", "fft")
_NO_KERNELS = ("empty", "resize", "set_", "view", "as_strided", "_reshape_alias", "record_stream", "unfold", "is_set")
_MATMULS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_}
_libraries = []  # a library's kernels last as long as it does


def install() -> None:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "fsdp")}
    _libraries.extend(libraries.values())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for name in (*registered, "aten::copy_"):
            namespace, _, path = name.partition("::")
            packet, _, overload = path.partition(".")
            in_python = f"{namespace}/{path}/CUDA" in torch.library._impls and namespace != "aten"
            has_kernels = not in_python and (not packet.startswith(_NO_KERNELS) or packet.endswith("backward"))
            if namespace in libraries and has_kernels:
                op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
                libraries[namespace].impl(op, _kernel_for(op), "CUDA", with_keyset=True)
    torch.cuda._sleep = without_values()(torch.cuda._sleep)


def _kernel_for(op: Any) -> Callable[..., Any]:
    real, only_on_host = torch.library.get_kernel(op, "CUDA"), any(word in op.name() for word in _ONLY_ON_HOST)

    @torch._disable_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with unobserved():
            if op is aten.pow.Scalar:  # its host code wraps the number in a way that cannot be handed to Python
                return args[1].new_full((), args[0], dtype=torch.result_type(*args)).pow(args[1])
            if op is aten.histc.default:  # a CPU has none for integers
                return op(on_host(args[0]).double(), *args[1:]).to(args[0])
            if only_on_host or op is aten.histc.out:  # its host code reads the input's range
                return _run_on_host(op, args, kwargs)
            before = driver().launches_of_thread()
            with without_values():
                try:
                    results = real.call_boxed(keys, *_with_tensors(op, args, torch.result_type), **kwargs)
                except Exception as error:
                    error.__traceback__ = None  # on a GPU the caller's frame is the last
                    raise
            if wants_values() and driver().launches_of_thread() != before:
                _fill(op, args, kwargs, results)
            return results

    return kernel


def _run_on_host(op: Any, args: Any, kwargs: Any) -> Any:
    counter("waits").value += 1
    device = next(value.device for value in leaves((args, kwargs)) if isinstance(value, Tensor) and value.is_cuda)
    outs = [kwargs[argument.name] for argument in op._schema.arguments if argument.is_out]
    results = op(*map_leaves(on_host, args), **map_leaves(_apart_on_host, kwargs))
    if not outs:
        moved = map_leaves(lambda value: value.to(device) if isinstance(value, Tensor) else value, results)
        return tuple(moved) if isinstance(results, tuple) else moved
    for out, result in zip(outs, leaves(results), strict=True):
        store(out.resize_(result.shape), result)
    return outs[0] if len(outs) == 1 else tuple(outs)


def _apart_on_host(value: Any) -> Any:
    """With memory of its own, which the operator may resize."""
    return on_host(value).clone() if isinstance(value, Tensor) else on_host(value)


def _fill(op: Any, args: Any, kwargs: Any, results: Any) -> None:
    if not any(map(is_large, leaves((args, kwargs, results)))):
        store(results, _compute(op, args, kwargs))
    elif not op._schema.is_mutable:
        zero_small(results)


def _compute(op: Any, args: Any, kwargs: Any) -> Any:
    """Returns the results, and writes to the arguments that `op` changes."""
    if op.namespace == "fsdp":  # copies, of bytes too
        return op(*map_leaves(on_host, args), **map_leaves(on_host, kwargs))
    if op is aten.embedding_dense_backward.default and args[0].dtype in _NARROW and args[1].numel() <= 3072:
        return embedding_backward_for_few(*map(on_host, args))
    function = STAND_INS.get(op.name().removesuffix("_out").removesuffix(".out"), op)
    if function is op and not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU"):
        from torch._decomp import decomposition_table

        function = decomposition_table[op]
    wide_args, wide_kwargs = map_leaves(_widened, (args, kwargs))
    wide_args = _with_tensors(op, wide_args, lambda _, number: torch.float64 if isinstance(number, float) else None)
    if op.overloadpacket in _MATMULS and torch.backends.cuda.matmul.fp32_precision == "tf32":
        factors = [index for index, value in enumerate(args) if isinstance(value, Tensor)][-2:]
        for index in factors:
            wide_args[index] = _as_tf32(wide_args[index])
    if torch.Tag.nondeterministic_seeded in op.tags:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(_seed_of_draw(args, kwargs))
            results = function(*wide_args, **wide_kwargs)
    else:
        results = function(*wide_args, **wide_kwargs)
    for index, argument in enumerate(op._schema.arguments):
        if argument.is_write or argument.name.startswith("running_"):  # batch norm's schema hides its writes
            if index < len(args):
                store(args[index], wide_args[index])
            else:
                store(kwargs.get(argument.name), wide_kwargs.get(argument.name))
    return results


def _widened(value: Any) -> Any:
    """A GPU computes in fp32 and rounds once."""
    value = on_host(value)
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _NARROW else value
    return torch.float32 if any(value is dtype for dtype in _NARROW) else value


def _as_tf32(factor: Tensor) -> Tensor:
    if factor.dtype != torch.float32:
        return factor
    rounded = ((factor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return rounded.where(factor.isfinite(), factor)


def _seed_of_draw(args: Any, kwargs: Any) -> int:
    """The host code has moved the device's generator on, so equal states give equal draws, as on a GPU."""
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
    generator = given[0] if given else torch.cuda.default_generators[torch.cuda.current_device()]
    return hash((generator.initial_seed(), generator.get_offset())) % 2**32


def _with_tensors(op: Any, args: Any, dtype_of: Callable[[Any, Any], Any]) -> list[Any]:
    """Python is handed the 1 of `x + 1` as a number, where the operator wants a tensor."""
    args = list(args)
    for index in _tensor_places(op):
        if index < len(args) and type(value := args[index]) in (bool, int, float, complex):
            other = next((given for given in args if isinstance(given, Tensor)), 0)
            exact = torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
            args[index] = exact.to(dtype_of(other, value))
    return args


@cache
def _tensor_places(op: Any) -> list[int]:
    return [index for index, argument in enumerate(op._schema.arguments) if str(argument.type) == "Tensor"]
