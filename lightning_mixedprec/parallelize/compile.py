"""Per-block `torch.compile`. It sits inside our hooks, so they cause no graph break."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.compat.modules import allow_compilations, limit_compilations
from lightning_mixedprec.core.names import modules_by_path
from lightning_mixedprec.core.overrides import make_methods, override_forward
from lightning_mixedprec.core.parsing import parse_bool, parse_fields
from lightning_mixedprec.planning.plan import Plan


def parse_compile_options(value: object) -> dict[str, Any] | None:
    """Arguments for `torch.compile`, or None not to compile."""
    if not isinstance(value, Mapping):
        return {} if parse_bool(value, "compile_blocks", default=False) else None
    options = parse_fields(value, "compile_blocks", list(inspect.signature(torch.compile).parameters)[1:])
    for name, given in options.items():
        if name in ("fullgraph", "dynamic", "disable"):
            options[name] = parse_bool(given, f"compile_blocks[{name!r}]")  # to torch, "false" is true
        elif name in ("backend", "mode") and isinstance(given, str):
            options[name] = given.strip().lower()
        elif isinstance(given, Mapping):
            options[name] = dict(given)
    return options


def apply_compile(root: nn.Module, plan: Plan, options: Mapping[str, Any]) -> None:
    if not plan.blocks:
        raise ValueError('compile_blocks found no blocks in this model. Name them, such as blocks=["EncoderLayer"].')
    modules = modules_by_path(root)
    # One compiled function for all, so that blocks which are alike share their code.
    compiled = _Compiled(dict(options), len(plan.blocks))
    for block in dict.fromkeys(modules[path] for path in plan.blocks):
        override_forward(block, compiled)


class _Compiled:
    def __init__(self, options: dict[str, Any], blocks: int) -> None:
        self._options, self._blocks = options, blocks
        self._function = torch.compile(_call, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Compiled, (self._options, self._blocks)

    def __call__(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        before = allow_compilations(self._blocks)
        try:
            return self._function(forward, *args, **kwargs)
        finally:
            limit_compilations(before)


def share_compiled_code(root: nn.Module, plan: Plan) -> None:
    """Call this once all overrides are in place. Without it each block is compiled anew."""
    modules = modules_by_path(root)
    make_methods(inner for path in plan.blocks for inner in modules[path].modules() if inner is not modules[path])


def _call(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
