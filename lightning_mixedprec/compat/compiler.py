"""The compiler's private settings, and what we mend in its choice of the activations to keep."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import flop_counter
from torch.utils.checkpoint import CheckpointPolicy

from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.versions import require

# Graphs that were split without `_keeping_draws` are in users' caches on disk.
_CACHE_TAG = "+draws-kept"


def last_traced_node() -> fx.Node | None:
    """Of the graph of ATen operators that the compiler is recording, if it is."""
    mode = get_proxy_mode()
    return None if mode is None else next(iter(reversed(mode.tracer.graph.nodes)))


def launching_without_gil(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those for `torch.compile`. Inductor's own launcher holds the GIL while a full queue blocks it."""
    arguments = dict(arguments)
    if arguments.get("backend", "inductor") != "inductor" or (arguments.get("mode") and arguments.get("options")):
        return arguments  # torch refuses the latter
    of_mode = torch._inductor.list_mode_options(arguments.pop("mode", None) or "default", arguments.get("dynamic"))
    return arguments | {"options": {"use_static_cuda_launcher": False, **of_mode, **(arguments.get("options") or {})}}


def compiling_backward_without_autocast() -> AbstractContextManager[None]:
    """As we run it. Torch would compile it under the caller's autocast, even for code that had turned that off."""
    return import_module("torch._functorch.config").patch(backward_pass_autocast="off")


def forgetting_step_marks() -> Patch:
    """After one `cudagraph_mark_step_begin`, torch expects marks from every user of CUDA graphs in the process."""
    marks = import_module("torch._inductor.cudagraph_trees").MarkStepBox
    return Patch(marks, "mark_step_counter", marks.mark_step_counter)


@contextmanager
def compiling_blocks(blocks: int, kept_activations: float | None) -> Iterator[None]:
    """Surrounds each call of a compiled block, since any may compile."""
    dynamo, compiler = torch._dynamo.config, torch.compiler.config
    functorch: Any = import_module("torch._functorch.config")
    partitioners: Any = import_module("torch._functorch.partitioners")
    before = dynamo.recompile_limit, compiler.cache_key_tag, functorch.activation_memory_budget
    # Blocks share one code object, and past its limit dynamo would run those that differ without compiling them.
    dynamo.recompile_limit = max(before[0], 8 + 2 * blocks)
    compiler.cache_key_tag += _CACHE_TAG
    if kept_activations is not None:
        functorch.activation_memory_budget = kept_activations
    try:
        with Patch(
            partitioners, "choose_saved_values_set", partial(_keeping_draws, partitioners.choose_saved_values_set)
        ):
            yield
    finally:
        dynamo.recompile_limit, compiler.cache_key_tag, functorch.activation_memory_budget = before


def _keeping_draws(choose: Callable[..., list[fx.Node]], graph: fx.Graph, roles: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch's choice of values to save, and any more that backward needs in order to draw no number again.

    Under a memory budget torch recomputes random operations as it does any other, from a generator that has moved on.
    """
    require(roles, "required_bw_nodes", "is_required_fw")
    with _counting_grouped_queries():
        saved = dict.fromkeys(choose(graph, roles, *args, **kwargs))
    waiting = [node for node in roles.required_bw_nodes if node.op != "output"]
    recomputed = set(waiting)
    while waiting:
        for node in waiting.pop().all_input_nodes:
            if node in saved or node in recomputed:
                continue
            source = node
            while source.target is operator.getitem:
                source = source.all_input_nodes[0]
            if roles.is_required_fw(source) and not _is_repeatable(source):
                saved[node] = None
                source.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            else:
                recomputed.add(node)
                waiting.append(node)
    return list(saved)


def _is_repeatable(node: fx.Node) -> bool:
    """Only torch's own operators say whether they draw, so another's result is kept."""
    op = node.target
    if not isinstance(op, torch._ops.OperatorBase):  # a constant, or arithmetic on sizes
        return True
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("aten", "prims", "lightning_mixedprec"):
        return False
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return True
    arguments = {argument.name: argument.default_value for argument in op._schema.arguments}
    arguments |= dict(zip(arguments, node.args, strict=False)) | node.kwargs
    return arguments.get("dropout_p") == 0  # attention


def _counting_grouped_queries() -> ExitStack:
    """Under a budget torch counts FLOPs, and before 2.13 refuses attention with fewer keys' heads than queries'."""
    patches, stock = ExitStack(), flop_counter.sdpa_flop_count

    def count(query: Any, key: Any, value: Any) -> int:
        return stock(query, *((shape[0], query[1], *shape[2:]) for shape in (key, value)))

    if torch.__version__ < "2.13":
        patches.enter_context(Patch(flop_counter, "sdpa_flop_count", count))
    return patches


def twin_of(op: Any, run: Callable[..., Any]) -> Any:
    """An operator of ours with the schema of `op`, which the compiler calls and does not look into."""
    name, _, signature = str(op._schema).removeprefix("aten::").partition("(")
    torch.library.define(qualified := f"lightning_mixedprec::{name}", f"({signature}")
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, lambda *args, **kwargs: op(*args, **kwargs))
    return getattr(torch.ops.lightning_mixedprec, name).default
