"""Per-block `torch.compile`. It sits inside our hooks, so they cause no graph break."""

import inspect
import threading
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.compat.compiler import compiling_blocks, launching_without_gil
from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.names import modules_by_path
from lightning_mixedprec.core.overrides import Forward, make_methods, override_forward
from lightning_mixedprec.core.parsing import parse_bool, parse_fields, parse_float
from lightning_mixedprec.core.self_check import is_due
from lightning_mixedprec.parallelize.activation_checkpointing import is_cache
from lightning_mixedprec.parallelize.compile_check import checked_call
from lightning_mixedprec.parallelize.cuda_graphs import GraphSteps, RecurringShapes
from lightning_mixedprec.parallelize.tiling import is_tiling
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.presets import KEPT_ACTIVATIONS
from lightning_mixedprec.precision.cast_check import without_cast_check
from lightning_mixedprec.stored import stored

_BUDGET = "activation_memory_budget"
_UNTIL_REPLAYED = 4  # batches: torch warms a graph up and records it first
# The modes that use CUDA graphs, each with its like that does not.
_WITHOUT_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}


def parse_compile_options(value: object) -> dict[str, Any] | None:
    """Arguments for `torch.compile`, or None not to compile."""
    if not isinstance(value, Mapping):
        return {} if parse_bool(value, "compile_blocks", default=False) else None
    names = list(inspect.signature(torch.compile).parameters)[1:]
    options = parse_fields(value, "compile_blocks", [*names, _BUDGET])
    for name, given in options.items():
        if name in ("fullgraph", "dynamic", "disable"):
            options[name] = parse_bool(given, f"compile_blocks[{name!r}]")  # to torch, "false" is true
        elif name in ("backend", "mode") and isinstance(given, str):
            options[name] = given.strip().lower()
        elif name == _BUDGET:
            options[name] = parse_float(given, f"compile_blocks[{name!r}]")
            if not 0 <= options[name] <= 1:
                raise ValueError(f"compile_blocks[{name!r}]={given!r} must be from 0 to 1.")
        elif isinstance(given, Mapping):
            options[name] = dict(given)
    return options


def uses_cuda_graphs(options: Mapping[str, Any]) -> bool:
    return options.get("mode") in _WITHOUT_GRAPHS


def recomputing_cheap_operations(options: Mapping[str, Any]) -> dict[str, Any]:
    return {_BUDGET: KEPT_ACTIVATIONS, **options}


def apply_compile(root: nn.Module, plan: Plan, options: Mapping[str, Any], watched: bool) -> GraphSteps | None:
    """Returns what must surround each training step, if the blocks run as CUDA graphs.

    `watched`: the watchdog's thread must be able to run while a launch is blocked. See Note [Stalls].
    """
    if not plan.blocks:
        raise ValueError('compile_blocks found no blocks in this model. Name them, such as blocks=["EncoderLayer"].')
    modules = modules_by_path(root)
    blocks = dict.fromkeys(modules[path] for path in plan.blocks)
    checks = not plan.fp8  # its casts round otherwise when compiled, and another run would move its scales
    # One compiled function for all, so that blocks which are alike share their code.
    if plan.mesh.sharded or not uses_cuda_graphs(options):
        compiled = _Compiled(launching_without_gil(options) if watched else dict(options), len(plan.blocks))
        for block in blocks:
            override_forward(block, _checked, block if checks else None, compiled)
        return None
    steps = GraphSteps()
    graphed = _Compiled({"dynamic": False, **options}, len(plan.blocks), as_graph=True)
    compiled = _Compiled({**options, "mode": _WITHOUT_GRAPHS[options["mode"]]}, len(plan.blocks))
    for block in blocks:
        override_forward(block, _as_graph, block if checks else None, steps, RecurringShapes(), graphed, compiled)
    return steps


def compiled_call(plan: Plan, options: Mapping[str, Any], watched: bool, modules: int) -> Callable[..., Any]:
    """For any of so many modules on shards. It takes their `forward`, the module, and the call's arguments."""
    compiled = _Compiled(launching_without_gil(options) if watched else dict(options), modules)
    return lambda forward, module, *args, **kwargs: _checked(
        forward, None if plan.fp8 else module, compiled, *args, **kwargs
    )


class _Thread(threading.local):
    is_off = False


_thread = _Thread()


def uncompiled() -> Patch:
    """Meanwhile this thread's blocks run plainly."""
    return Patch(_thread, "is_off", True)


def _is_off() -> bool:
    return _thread.is_off or is_tiling()


def _checked(forward: Forward, block: nn.Module | None, compiled: "_Compiled", /, *args: Any, **kwargs: Any) -> Any:
    if block is None or torch.compiler.is_compiling() or _is_off() or not is_due("compilation", block):
        return compiled(forward, *args, **kwargs)
    run = partial(compiled, forward)
    return checked_call(block, run, run, forward, args, kwargs)


def _as_graph(
    forward: Forward,
    block: nn.Module | None,
    steps: GraphSteps,
    shapes: RecurringShapes,
    graphed: "_Compiled",
    compiled: "_Compiled",
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """See Note [Memory of CUDA graphs]."""
    if torch.compiler.is_compiling() or _is_off() or not (steps.in_step and shapes.admits(args, kwargs)):
        return _checked(forward, block, compiled, *args, **kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        return map_tensors(torch.clone, graphed(forward, *args, **kwargs))

    if block is not None and is_due("CUDA graph", block, _UNTIL_REPLAYED):
        return checked_call(block, run, None, forward, args, kwargs)
    return run(*args, **kwargs)


def _graphed_or_compiled(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Older pickles name this."""
    return _as_graph(forward, None, *args, **kwargs)


@stored
class _Compiled:
    def __init__(self, options: dict[str, Any], blocks: int, as_graph: bool = False) -> None:
        self._options, self._blocks, self._as_graph = options, blocks, as_graph
        self._budget, self._advised = options.get(_BUDGET), False
        arguments = {name: value for name, value in options.items() if name != _BUDGET}
        self._function = torch.compile(_call_for(as_graph, bool(options.get("fullgraph"))), **arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self._options, self._blocks, self._as_graph)

    def __call__(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_off():
            return forward(*args, **kwargs)
        # Each block has its own place in a key-value cache, so each would be compiled, for every stage of generation.
        if any(map(is_cache, (*args, *kwargs.values()))):
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            if not self._advised:
                self._advised = True
                rank_zero_info("The model fills a key-value cache, so each block compiles anew. Pass use_cache=False.")
        with compiling_blocks(self._blocks, self._budget), without_cast_check():
            return self._function(forward, *args, **kwargs)


def share_compiled_code(root: nn.Module, plan: Plan) -> None:
    """Call this once all overrides are in place. Without it each block is compiled anew."""
    modules = modules_by_path(root)
    make_methods(inner for path in plan.blocks for inner in modules[path].modules() if inner is not modules[path])


def _call(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@cache
def _call_for(*kind: bool) -> Callable[..., Any]:
    """Dynamo keeps compiled code, what it has seen of shapes, and a decision to skip with a function's code."""
    return FunctionType(_call.__code__.replace(co_name=f"_call_{'_'.join(map(str, kind))}"), globals())
