"""Hooks through which every call into the model passes, whichever module the caller starts at."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.utils.hooks import RemovableHandle

from lightning_mixedprec.compat.autograd import next_node_number
from lightning_mixedprec.compat.modules import never_compiled
from lightning_mixedprec.core.containers import replace_tensors
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.fsdp.block import Block
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.fsdp.schedule import BlockCall
from lightning_mixedprec.planning.callable_modules import callable_modules
from lightning_mixedprec.planning.plan import Plan

_FORWARD = TrainingState.FORWARD


def install_forward_hooks(root: nn.Module, plan: Plan, runtime: Runtime) -> list[RemovableHandle]:
    by_path = {path: _BlockHooks(block, runtime, plan, path) for path, block in runtime.blocks.items()}
    handles = []
    for hooks in by_path.values():
        handles.append(hooks.block.module.register_forward_pre_hook(hooks.before, prepend=True, with_kwargs=True))
        handles.append(hooks.block.module.register_forward_hook(hooks.after, always_call=True))
    owners = {module: hooks for hooks in by_path.values() for module in hooks.block.module.modules()}
    owners.update({hooks.block.module: hooks for hooks in by_path.values()})
    for module in callable_modules(root, plan):
        if module in owners:
            override_forward(module, _inside_block, owners[module])
        else:
            override_forward(module, _outside_blocks, runtime)
    return handles


def _outside_blocks(forward: Forward, runtime: Runtime, /, *args: Any, **kwargs: Any) -> Any:
    if runtime.state.depth:
        return forward(*args, **kwargs)
    runtime.enter()
    try:
        output = forward(*args, **kwargs)
    except BaseException as error:
        runtime.leave(error)
        raise
    runtime.leave()
    return output


def _inside_block(forward: Forward, hooks: "_BlockHooks", /, *args: Any, **kwargs: Any) -> Any:
    """A module inside a block, called from outside the block, gathers the block for itself."""
    if torch.compiler.is_compiling() or hooks.block.state._training_state is _FORWARD or not hooks.block.is_idle:
        return forward(*args, **kwargs)
    output = None
    try:
        args, kwargs = hooks.enter(args, kwargs)
        output = forward(*args, **kwargs)
    finally:
        output = hooks.leave(output)
    return output


class _BlockHooks:
    def __init__(self, block: Block, runtime: Runtime, plan: Plan, path: str) -> None:
        self.block, self._runtime = block, runtime
        ordinary = path not in dict(plan.regions)
        self._input_dtype = plan.compute if plan.policy.cast_forward_inputs and ordinary else None
        self._output_dtype = plan.policy.output_dtype if ordinary else None
        self._calls: list[BlockCall] = []  # that have not returned

    @never_compiled
    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._input_dtype is not None:
            # The main input only: time steps, masks and rotary tables arrive whole.
            if args and _is_activation(args[0]):
                args = (args[0].to(self._input_dtype), *args[1:])
            elif not args and _is_activation(kwargs.get("hidden_states")):
                kwargs = {**kwargs, "hidden_states": kwargs["hidden_states"].to(self._input_dtype)}
        return self.enter(args, kwargs)

    @never_compiled
    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if (dtype := self._output_dtype) is not None:
            output = replace_tensors(lambda tensor: tensor.to(dtype) if _is_activation(tensor) else tensor, output, [])
        return self.leave(output)

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._runtime.enter()
        self._calls.append(call := BlockCall(self.block.before_backward, next_node_number()))
        return self.block.before_forward(call, args, kwargs)

    def leave(self, output: Any) -> Any:
        if not self._calls:  # entering failed
            return output
        try:
            return self.block.after_forward(self._calls.pop(), output)
        finally:
            self._runtime.leave()


def _is_activation(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim >= 2 and value.size(-1) > 1
