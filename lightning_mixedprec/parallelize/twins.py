"""For the check: a copy of a block that stands alone in fp32, and a short input for it."""

import copy
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.modules import buffer_table, child_table, own_attributes, parameter_table
from lightning_mixedprec.compat.patch import Wrapper
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.draws import switch_off_dropout
from lightning_mixedprec.core.overrides import remove_overrides
from lightning_mixedprec.fsdp.sharded_model import forget_sharding, unsharded_class
from lightning_mixedprec.parallelize.activation_checkpointing import is_cache
from lightning_mixedprec.parallelize.context.blocks import main_input, value_at, with_value
from lightning_mixedprec.parallelize.context.split_tensor import whole_of

_TOKENS = 24
_LONGEST_UNCUT = 4096
_PERIOD = 65521
_DEEPEST = 7  # containers and objects around a tensor among a call's arguments


@cache
def _normal() -> Tensor:
    return torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


def noise(shape: Any, number: int, device: torch.device) -> Tensor:
    """Normal, and the same for one `number` on every rank and kind of device."""
    count = math.prod(shape)
    return _normal().roll(7919 * number)[:count].to(device).repeat(-(-count // _PERIOD))[:count].view(shape)


def widened(tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, copy=True)


def twin_of(
    block: nn.Module, quantized: set[nn.Module], sizes: dict[nn.Module, int], device: torch.device
) -> nn.Module:
    """With no hook, no override and no dropout. `sizes` has fewer experts for modules of them.

    Its matrices are noise. That needs no gather, and hides no fault as a matrix of zeros or an outlier would.
    """
    made: dict[int, Any] = {}

    def weight_for(weight: Tensor, shape: tuple[int, ...]) -> nn.Parameter:
        if not weight.is_floating_point():
            return nn.Parameter(weight.detach().clone(), requires_grad=False)
        values = noise(shape, len(made), device).to(torch.promote_types(weight.dtype, torch.float32))
        if len(shape) > 1:
            return nn.Parameter(values.mul_(shape[-1] ** -0.5))
        return nn.Parameter(values.mul_(0.1).add_(1 if isinstance(weight, DTensor) else widened(weight)))

    def copied(module: nn.Module) -> nn.Module:
        if id(module) in made:
            return made[id(module)]
        if module in quantized:
            module = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")  # type: ignore[arg-type]
        twin = object.__new__(unsharded_class(module))
        nn.Module.__init__(twin)
        made[id(module)], made[id(twin)] = twin, module  # a stand-in must live on, or another could get its id
        vars(twin).update({name: _own(value) for name, value in own_attributes(module).items()})
        vars(twin)["gradient_checkpointing"] = False
        remove_overrides(twin)
        forget_sharding(twin)
        for name, value in list(vars(twin).items()):
            while isinstance(value, Wrapper):  # one of our patches, which would act on the block itself
                value = value.inner
            if isinstance(value, MethodType) and value.__self__ is module:
                vars(twin)[name] = MethodType(value.__func__, twin)
            elif name == "forward":  # it would run the block's own weights
                del vars(twin)[name]
        for name, weight in dict.items(parameter_table(module)):
            if weight is not None and id(weight) not in made:
                shape = (sizes[module], *weight.shape[1:]) if module in sizes else tuple(weight.shape)
                made[id(weight)] = weight_for(weight, shape)
            vars(twin).pop(name, None)
            parameter_table(twin)[name] = None if weight is None else made[id(weight)]
        buffer_table(twin).update({name: _own(value) for name, value in buffer_table(module).items()})
        child_table(twin).update({n: None if m is None else copied(m) for n, m in child_table(module).items()})
        return twin

    twin = copied(block)
    switch_off_dropout(twin)
    return twin


def _own(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if isinstance(value, DTensor) else widened(whole_of(value))
    return copy.copy(value) if type(value) in (list, dict, set) else value


def _apart(change: Callable[[Tensor], Tensor], value: Any, depth: int = _DEEPEST) -> Any:
    """With no key-value cache, and in containers and objects of its own, to which a block may add."""
    inner = partial(_apart, change, depth=depth - 1)
    if isinstance(value, Tensor):
        return change(value)
    if is_cache(value):
        return None
    if not depth or callable(value):
        return value
    if isinstance(value, tuple):
        return type(value)(*map(inner, value)) if hasattr(value, "_fields") else type(value)(map(inner, value))
    if isinstance(value, (list, deque, dict)):
        twin = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = inner(item)
        return twin
    if hasattr(value, "__dict__") and (isinstance(value, Collection) or tensors_in(vars(value))):
        vars(twin := copy.copy(value)).update(inner(vars(value)))
        return twin
    return value


def short_inputs(
    args: Any, kwargs: Any, ranks: int, change: Callable[[Tensor], Tensor], whole_length: bool = False
) -> Iterator[tuple[Any, Any]]:
    """Ways to shorten a call, of which the first that the block takes will do. `change` gets each other tensor.

    The length is odd, so that it is split unevenly.
    """
    main = main_input(args, kwargs)
    place, dim = main or (None, 0)
    hidden = None if main is None else value_at(args, kwargs, place)
    length = 0 if hidden is None else hidden.shape[dim]
    short = max(_TOKENS, 2 * ranks) + 1
    ways = [(short, squares) for squares in (False, True) if length > short and not whole_length]
    for kept, squares in ways + [(length, False)] * (whole_length or length <= _LONGEST_UNCUT):

        def cut(tensor: Tensor, kept: int = kept, squares: bool = squares) -> Tensor:
            if tensor is hidden:  # only its shape counts
                shape = [kept if at == dim else size for at, size in enumerate(tensor.shape)]
                return torch.empty(shape, dtype=torch.promote_types(tensor.dtype, torch.float32), device=tensor.device)
            tensor = whole_of(tensor)
            dims = [at for at, size in enumerate(tensor.shape) if size == length]
            is_mask = dims[-2:] == [tensor.ndim - 2, tensor.ndim - 1] and (tensor.ndim == 4) != squares
            for at in dims[-2:] if is_mask else [dim] if dim in dims else dims[:1]:
                tensor = tensor.narrow(at, 0, kept)
            return change(widened(tensor))

        yield _apart(cut, (args, kwargs))


def on_meta(call: tuple[Any, Any]) -> tuple[Any, Any]:
    def moved(tensor: Tensor) -> Tensor:
        return widened(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    return _apart(moved, call)


def with_noise(call: tuple[Any, Any], number: int) -> tuple[Any, Any, list[Tensor]]:
    """A copy of a call, and its main input, which is new and wants a gradient."""
    args, kwargs = _apart(torch.clone, call)
    if (main := main_input(args, kwargs)) is None:
        return args, kwargs, []
    leaves = []

    def fresh(old: Tensor) -> Tensor:
        leaves.append(noise(old.shape, number, old.device).to(old.dtype, copy=True).requires_grad_())
        return leaves[0].clone()  # which the block may edit

    args, kwargs = with_value(args, kwargs, main[0], fresh)
    return args, kwargs, leaves
