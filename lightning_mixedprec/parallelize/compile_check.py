"""Holding a compiled block against the plain one. See Note [Self-checks].

Both run again in the backward pass, as a recomputed block does. In the forward pass a second run would add to whatever
the block's hooks collect, such as a router's loss.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lightning_mixedprec.compat.autograd import saving_plainly
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.compat.operations import without_dispatch_modes
from lightning_mixedprec.core import tf32
from lightning_mixedprec.core.autocast import device_for
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.draws import random_state
from lightning_mixedprec.core.dtensors import like, local
from lightning_mixedprec.core.module_state import ModuleState
from lightning_mixedprec.core.self_check import SelfCheckError, Sketch, difference, path_of, pattern, rounding
from lightning_mixedprec.parallelize.activation_checkpointing import fork

_ROUNDINGS, _LEAST = 32, 1e-3  # how far the compiler's other order of roundings may take a row
Call = Callable[..., Any]


def checked_call(block: nn.Module, run: Call, compiled: Call | None, plain: Call, args: Any, kwargs: Any) -> Any:
    """`run(*args, **kwargs)`. `compiled` is that again, or None if it is a CUDA graph, which cannot be run twice."""
    if any(isinstance(inner, FSDPModule) for inner in block.modules() if inner is not block):
        return run(*args, **kwargs)  # another pass would reduce their gradients
    check = _Check(block, compiled, plain, args, kwargs)
    output = run(*args, **kwargs)
    check.after_forward(output)
    return output


class _Check:
    def __init__(self, block: nn.Module, compiled: Call | None, plain: Call, args: Any, kwargs: Any) -> None:
        self._block, self._path, self._compiled, self._plain = block, path_of(block), compiled, plain
        self._device = device = device_for(block, args, kwargs)
        self._arguments = fork([*args]), fork(kwargs)
        self._writes = [(tensor, tensor._version) for tensor in tensors_in(self._arguments)]
        self._state, self._random = (
            ModuleState(block, (*args, *kwargs.values()), thorough=True),
            random_state(self._device),
        )
        kind = device.type
        mode = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled()
        self._autocast = partial(torch.autocast, kind, *mode)
        self._tf32, self._threads = tf32.as_now(), torch.get_num_threads()
        self._limit = max(_ROUNDINGS * rounding(kind, *tensors_in(args), *block.parameters()), _LEAST)

    def after_forward(self, output: Any) -> None:
        self._state.drop_unchanged()
        self._draws = not torch.equal(self._random, random_state(self._device))
        self._outputs = list(map(Sketch.of, tensors_in(output)))
        if nodes := [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None]:
            waiting = [self]  # the graph must not keep the inputs alive after the check
            nodes[0].register_hook(lambda *_: waiting.pop().compare() if waiting else None)

    def compare(self) -> None:
        if not self._state.is_whole or any(tensor._version != version for tensor, version in self._writes):
            return  # an input has been overwritten
        if torch.get_num_threads() != self._threads:  # a GPU's backward thread has its own, and dynamo guards on it
            torch.set_num_threads(self._threads)
        gradients = None
        if self._compiled is not None:
            _, gradients, drew_again = self._rerun(self._compiled)
            if drew_again:
                self._stop("draws random numbers in its backward pass")
        if self._draws:
            return  # the compiler draws other numbers from one seed
        outputs, expected, _ = self._rerun(self._plain)
        if (gap := difference(self._outputs, outputs, most_rows=True)) > self._limit:
            self._stop(f"gives an output that is {gap:.0%} off the plain one's")
        if gradients is not None and (gap := _gradient_gap(gradients, expected)) > self._limit:
            self._stop(f"gives a gradient that is {gap:.0%} off the plain one's")

    def _stop(self, found: str) -> None:
        raise SelfCheckError(
            f"Compiled, {self._path} {found}. No update was made with it.\n"
            "Pass FSDP2Strategy(compile_blocks=False), or put @torch.compiler.disable on the code that differs."
        )

    def _rerun(self, call: Call) -> tuple[list[Sketch], list[Sketch], bool]:
        """The outputs, the gradients, and whether the backward pass drew random numbers."""
        leaves: dict[int, Tensor] = {}

        def leaf(tensor: Tensor) -> Tensor:
            return leaves.setdefault(id(tensor), tensor.detach().requires_grad_()) if tensor.requires_grad else tensor

        args, kwargs = map_tensors(leaf, (fork(self._arguments[0]), fork(self._arguments[1])))
        devices = [] if self._device.type == "cpu" else [self._device]
        with without_dispatch_modes(), torch.random.fork_rng(devices), self._state.restored(), self._tf32():
            with torch.enable_grad(), self._autocast(), saving_plainly():
                outputs = tensors_in(call(*args, **kwargs))
            sketches, before = list(map(Sketch.of, outputs)), random_state(self._device)
            ends = [tensor for tensor in outputs if tensor.requires_grad]
            starts = [*leaves.values(), *(weight for weight in self._block.parameters() if weight.requires_grad)]
            if not (ends and starts):
                return sketches, [], False
            given = [like(end, pattern(end, local(end).shape).to(end.dtype) / 64) for end in ends]
            gradients = torch.autograd.grad(ends, starts, given, allow_unused=True, materialize_grads=True)
            return sketches, list(map(Sketch.of, gradients)), not torch.equal(before, random_state(self._device))


def _gradient_gap(found: list[Sketch], expected: list[Sketch]) -> float:
    """Some, such as that of the keys' bias, are nothing but rounding."""
    sizes = [float(sketch.values[0].norm()) for sketch in expected]
    pairs = [(one, other) for one, other, size in zip(found, expected, sizes, strict=True) if size > 0.05 * max(sizes)]
    return max((difference([one], [other], most_rows=True) for one, other in pairs), default=0.0)
