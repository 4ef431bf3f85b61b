"""Values for Inductor's code, as a CUDA graph too.

Each graph that Inductor is given, forward or backward, first runs operator by operator. Then the generated code runs
with idle kernels, and its outputs get those values. So the partition and the memory are real, and the kernels are not.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import compile_fx, inductor_prims

from simulated_gpu import LARGEST, counter, counts
from simulated_gpu.host import leaves, on_host, store, unobserved, without_values, zero_small

aten = torch.ops.aten
_compile = compile_fx._compile_fx_inner


def install() -> None:
    compile_fx._compile_fx_inner = _compile_with_values


def _compile_with_values(module: fx.GraphModule, examples: Any, **options: Any) -> Any:
    values = leaves([node.meta.get("val") for node in module.graph.nodes])
    if not any(isinstance(value, Tensor) and value.is_cuda for value in values):
        return _compile(module, examples, **options)
    graph = fx.Graph()  # a copy, because Inductor rewrites its own
    graph.output(graph.graph_copy(module.graph, {}))
    plain = fx.GraphModule(module, graph)
    with without_values():
        code = _compile(module, examples, **options)
    if not hasattr(code, "current_callable"):  # the graph has no operator
        return code
    generated = code.current_callable

    def run(inputs: list[Any]) -> Any:
        results = None if LARGEST else _run_uncounted(plain, inputs)
        with without_values(copies_too=True):
            outputs = generated(inputs)
        with unobserved():
            zero_small(outputs) if LARGEST else store(outputs, results)
        return outputs

    code.current_callable = run
    return code


def _run_uncounted(module: fx.GraphModule, inputs: list[Any]) -> Any:
    before = counts()
    with unobserved(), torch.no_grad():
        results = _Plain(module).run(*inputs)
    counter("launches").value, counter("waits").value = before.launches, before.waits
    return results


class _Plain(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is inductor_prims.random:  # torch's own ignores the seed
            size, seed, mode = args
            return getattr(torch, mode)(size, generator=_seeded(seed), dtype=torch.float32).to(seed.device)
        if target is inductor_prims.randint:
            *bounds, seed = args
            return torch.randint(*bounds, generator=_seeded(seed)).to(seed.device)
        if target is aten.view.default:  # Inductor chooses the strides of what one graph hands to the next
            target = aten.reshape.default
        return super().call_function(target, args, kwargs)


def _seeded(seed: Tensor) -> torch.Generator:
    return torch.Generator().manual_seed(int(on_host(seed)))
