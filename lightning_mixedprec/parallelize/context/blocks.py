"""Splitting the tokens at the first block of a list, and joining them after the last.

Whatever surrounds a block, such as FSDP2's hooks and recomputation, gets plain parts. So do the layers in it that take
each token by itself, where they are linear, compiled or tiled.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_mixedprec.compat.autograd import in_backward, in_custom_function, next_node_number, path_taken
from lightning_mixedprec.compat.modules import forward_hooks, map_tensors, never_compiled, own_attributes
from lightning_mixedprec.compat.patch import MethodPatch, Patch
from lightning_mixedprec.core.containers import replace_tensors, tensors_in
from lightning_mixedprec.core.draws import dropout_rates, seeded
from lightning_mixedprec.core.module_state import ModuleState
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.core.self_check import SelfCheckError, path_of
from lightning_mixedprec.distributed.cuts import Cut
from lightning_mixedprec.fsdp.block import Block
from lightning_mixedprec.fsdp.sharded_model import unsharded_class
from lightning_mixedprec.parallelize.activation_checkpointing import is_cache
from lightning_mixedprec.parallelize.context.attention import teach_split_tensors
from lightning_mixedprec.parallelize.context.rules import own_draws
from lightning_mixedprec.parallelize.context.split_tensor import SplitTensor, Trace, is_split, part_of, split, whole_of
from lightning_mixedprec.parallelize.tiling import in_tiles_if_asked, is_tiling

Cuts = dict[Any, Cut]  # by a value's place among arguments or outputs


def kind_of(module: nn.Module, plain: tuple[type, ...] = (bool, str, type(None))) -> Hashable:
    """Modules of one kind have the same classes and shapes inside, and the same attributes of the `plain` types."""
    return tuple(
        (
            path,
            unsharded_class(inner),
            inner.training,
            tuple((name, tuple(weight.shape)) for name, weight in inner.named_parameters(recurse=False)),
            tuple((n, v) for n, v in own_attributes(inner).items() if type(v) in plain and not n.startswith("_")),
        )
        for path, inner in module.named_modules()
    )


def exact_kind_of(module: nn.Module) -> Hashable:
    return kind_of(module, (bool, str, type(None), int, float))


def main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, int] | None:
    """Its place among the arguments, and the dimension of its tokens: the longest but for the features."""
    for place, value in (*enumerate(args), *kwargs.items()):
        is_dense = type(value) in (Tensor, SplitTensor) and value.layout == torch.strided and not value.is_nested
        if is_dense and value.is_floating_point() and value.ndim > 1:
            return place, max(reversed(range(value.ndim - 1)), key=value.size)
    return None


def value_at(args: tuple[Any, ...], kwargs: dict[str, Any], place: Any) -> Any:
    return kwargs[place] if isinstance(place, str) else args[place]


def with_value(args: tuple[Any, ...], kwargs: dict[str, Any], place: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(place, str):
        return args, {**kwargs, place: change(kwargs[place])}
    return (*args[:place], change(args[place]), *args[place + 1 :]), kwargs


@dataclass(eq=False)
class Context:
    """What a model's blocks share."""

    group: dist.ProcessGroup
    # The exact kinds of layer that the check saw take each token by itself, with their input's dimensions and cut one.
    token_wise: set[tuple[Hashable, int, int]] = field(default_factory=set)
    compiled: Callable[..., Any] | None = None
    paths: dict[nn.Module, set[Hashable]] = field(default_factory=dict)  # that compiled layers have taken

    def __post_init__(self) -> None:
        teach_split_tensors()

    def split_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The same arguments where they are split already, or too short, or go on from a cache as generation does."""
        values = (*args, *kwargs.values())
        if any(map(is_split, values)) or (main := main_input(args, kwargs)) is None:
            return args, kwargs
        place, dim = main
        length = value_at(args, kwargs, place).shape[dim]
        if length < self.group.size() or any(is_cache(value) and _has_begun(value) for value in values):
            return args, kwargs
        cut = Cut(self.group, dim, length)
        return with_value(args, kwargs, place, lambda whole: split(cut.first_part(whole_of(whole)), cut))

    def install_inside(self, blocks: Iterable[nn.Module]) -> None:
        for block in blocks:
            override_forward(block, _on_split_tensors)

    def install_layers(self, block: nn.Module, declared: set[nn.Module]) -> None:
        """`declared` are known to take each token by itself, as linear layers are."""
        for layer in block.modules():
            is_callable = type(layer).forward is not nn.Module.forward
            if layer is not block and is_callable and next(layer.parameters(), None) is not None:
                if layer in declared or type(layer).forward is nn.Linear.forward:
                    override_forward(layer, _on_parts)
                else:
                    override_forward(layer, _on_parts_if_token_wise, layer, self)

    def install_outside(self, blocks: Mapping[nn.Module, bool], holders: Iterable[nn.Module]) -> None:
        """`blocks` says of each whether it is the last of its list, and `holders` are the modules that call them."""
        for block, is_last in blocks.items():
            override_forward(block, _around_block, self, is_last)
        for holder in holders:
            override_forward(holder, _with_whole_outputs)


def _has_begun(cache: Any) -> bool:
    return not torch.is_grad_enabled() and bool(cache.get_seq_length())


def _to_parts(values: Any) -> tuple[Any, Cuts]:
    """Of a tensor, or of those directly in a tuple, a list or a dict."""
    if isinstance(values, Tensor):
        return (values.part, {None: values.cut}) if is_split(values) else (whole_of(values), {})
    if type(values) not in (tuple, list, dict):
        return values, {}
    items = dict(values) if type(values) is dict else dict(enumerate(values))
    cuts = {place: value.cut for place, value in items.items() if is_split(value)}
    parts = {place: _to_parts(value)[0] if isinstance(value, Tensor) else value for place, value in items.items()}
    return parts if type(values) is dict else type(values)(parts.values()), cuts


def _from_parts(values: Any, cuts: Cuts) -> Any:
    if not cuts or None in cuts:
        return split(values, cuts[None]) if cuts else values
    items = dict(values) if type(values) is dict else dict(enumerate(values))
    items |= {place: split(items[place], cut) for place, cut in cuts.items()}
    return items if type(values) is dict else type(values)(items.values())


class _Call:
    """How a block's arguments and outputs are cut. It travels among the arguments, so a second run has it too."""

    def __init__(self, args: Cuts, kwargs: Cuts) -> None:
        self.args, self.kwargs, self.outputs = args, kwargs, Cuts()


@never_compiled
def _around_block(forward: Forward, context: Context, is_last: bool, /, *args: Any, **kwargs: Any) -> Any:
    (args, positional), (kwargs, named) = map(_to_parts, context.split_input(args, kwargs))
    call = _Call(positional, named)
    output = _from_parts(forward(*args, **kwargs, _mixedprec_cuts=call), call.outputs)
    # A custom function's outputs, as under reentrant checkpointing, get a history that their parts lack.
    return replace_tensors(whole_of, output, []) if is_last or in_custom_function() else output


def _on_split_tensors(forward: Forward, /, *args: Any, _mixedprec_cuts: _Call | None = None, **kwargs: Any) -> Any:
    if (call := _mixedprec_cuts) is None:
        return forward(*args, **kwargs)
    output, call.outputs = _to_parts(forward(*_from_parts(args, call.args), **_from_parts(kwargs, call.kwargs)))
    return output


def _with_whole_outputs(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Such as a router's logits, which one rank alone may then read."""
    return replace_tensors(whole_of, forward(*args, **kwargs), [])


def hide_from_fsdp(block: Block) -> list[Patch]:
    return [MethodPatch(block, "before_forward", _before_forward), MethodPatch(block, "after_forward", _after_forward)]


def _before_forward(method: Callable[..., Any], call: Any, args: Any, kwargs: Any) -> Any:
    (args, positional), (kwargs, named) = _to_parts(args), _to_parts(kwargs)
    args, kwargs = method(call, args, kwargs)
    return _from_parts(args, positional), _from_parts(kwargs, named)


def _after_forward(method: Callable[..., Any], call: Any, output: Any) -> Any:
    output, cuts = _to_parts(output)
    return _from_parts(method(call, output), cuts)


# Layers that take each token by itself.


def _on_parts(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    first = next(filter(is_split, (*args, *kwargs.values())), None)
    if first is not None and first.cut.dim < first.ndim - 1:
        args, kwargs = map_tensors(partial(part_of, cut=first.cut), (args, kwargs))
        return map_tensors(partial(split, cut=first.cut), forward(*args, **kwargs))
    args, kwargs = map_tensors(whole_of, (args, kwargs))
    return forward(*args, **kwargs)


def _on_parts_if_token_wise(forward: Forward, layer: nn.Module, context: Context, /, *args: Any, **kwargs: Any) -> Any:
    """Only the compiler and tiles need a plain tensor. A split one is right even if the layer mixes tokens later."""
    if torch.compiler.is_compiling() or (context.compiled is None and not is_tiling()):
        return forward(*args, **kwargs)
    if not (args and is_split(tensor := args[0])) or tensors_in((args[1:], kwargs)):
        return forward(*args, **kwargs)
    inside = list(layer.modules())
    has_hooks = any(any(forward_hooks(inner)) for inner in inside[1:])  # which would see only a part
    if has_hooks or (exact_kind_of(layer), tensor.ndim, tensor.cut.dim) not in context.token_wise:
        return forward(*args, **kwargs)
    run = forward if context.compiled is None else partial(context.compiled, forward, layer)
    draws = any(inner.training for inner in inside) and dropout_rates(layer)
    start = next_node_number()
    with own_draws(tensor.cut, tensor.device) if draws else nullcontext():
        output = in_tiles_if_asked(layer, run, tensor.part, *args[1:], **kwargs)
    # A layer that is compiled anew may have taken a new path. Tiles check that themselves.
    if not (is_tiling() or in_backward()) and (taken := path_taken([output], start)):
        paths = context.paths.setdefault(layer, {taken})
        if taken not in paths:
            paths.add(taken)
            _stop_if_mixing(layer, partial(forward, *args, **kwargs), tensor.device)
    return split(output, tensor.cut)


def _stop_if_mixing(layer: nn.Module, run: Callable[[], Any], device: torch.device) -> None:
    trace = Trace()
    with torch.no_grad(), seeded(0, device), ModuleState(layer).restored(), Patch(Trace, "current", trace):
        run()
    if trace.mixing:
        raise SelfCheckError(
            f"Under context_parallel_size, {path_of(layer)} has begun to mix tokens, and compiled it sees only this "
            "rank's. No update was made with it.\nPass FSDP2Strategy(compile_blocks=False)."
        )
