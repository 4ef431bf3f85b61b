"""Finding out whether a module treats each token alone, by running it on a few. See Note [Self-checks].

A router or a statistic is stopped at its first operation that has no row for each token, which is before it can add
to a loss that is collected elsewhere. What passes is then compared, whole against in tiles, with its gradients: on
those few, and along each axis of the real input, which shows what mixes frames, or tokens that lie far apart.
"""

import gc
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.autograd import saving_plainly
from lightning_mixedprec.compat.modules import parameter_table, storage_of
from lightning_mixedprec.compat.operations import InterceptionOfParts, Operation, spread, without_dispatch_modes
from lightning_mixedprec.core.autocast import without_cast_cache
from lightning_mixedprec.core.module_state import ModuleState
from lightning_mixedprec.core.self_check import SelfCheckError, Sketch, difference, pattern, rounding

_ROWS, _LENGTH = 2, 11  # a product that no width has
_TOKENS = _ROWS * _LENGTH
_LONGEST_LINE = 512  # of tokens
_ROUNDINGS, _LEAST = 8, 1e-4
Call = Callable[[Tensor], Any]


class Verdict(NamedTuple):
    obstacle: str | None  # completes "it ..."
    saved: float = 0  # the bytes for each token that it would keep for the backward pass, beside its input


class _Unfit(BaseException):
    """It passes through the module's own `except Exception`."""


@contextmanager
def with_weights(module: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Meanwhile the module has `change(weight)` for each weight that trains."""
    slots = [(table, name, p) for table in map(parameter_table, module.modules()) for name, p in table.items()]
    slots = [(table, name, p) for table, name, p in slots if p is not None and p.requires_grad]
    changed = {id(weight): change(weight) for weight in {id(p): p for *_, p in slots}.values()}  # type: ignore[arg-type]
    try:
        for table, name, weight in slots:
            table[name] = changed[id(weight)]  # type: ignore[assignment]
        yield
    finally:
        for table, name, weight in slots:
            table[name] = weight


def judge(
    module: nn.Module, path: str, call: Call, x: Tensor, tile: int, may_draw: bool, is_tiled: bool = False
) -> Verdict:
    """`call(x)` runs `module`. It leaves no trace, and takes no more memory than a tile of that many tokens.

    If it `is_tiled` already, only whether that is right counts.
    """
    state, watch = ModuleState(module, thorough=False), _Watch(may_draw)
    devices = [] if x.is_cpu else [x.device]
    with without_dispatch_modes(), torch.random.fork_rng(devices), without_cast_cache(), state.restored():
        try:
            verdict = Verdict(None, _try(module, call, x, tile, watch, is_tiled))
        except _Unfit as unfit:
            verdict = Verdict(str(unfit))
        except Exception as error:
            verdict = Verdict(f"cannot run on a few tokens ({type(error).__name__})")
    if watch.of_tokens:
        gc.collect()
    if watch.of_tokens:
        raise SelfCheckError(
            f"{path} keeps its activations outside the model, so it cannot run in tiles, and has kept some of a trial. "
            "No update was made with them.\nPass FSDP2Strategy(activation_checkpointing=True), or keep them in an "
            "attribute of the module."
        )
    return verdict


def _try(module: nn.Module, call: Call, x: Tensor, tile: int, watch: "_Watch", is_tiled: bool) -> float:
    shape = (*[1] * (x.ndim - 3), _ROWS, _LENGTH) if x.ndim > 2 else (_TOKENS,)
    rows = pattern(x, (_TOKENS, x.shape[-1])).to(x.dtype).requires_grad_()
    state, saved = ModuleState(module), dict[Any, int]()

    def note(tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and storage_of(tensor) in watch.of_tokens and storage_of(tensor) is not given:
            saved[weakref.ref(storage_of(tensor))] = storage_of(tensor).nbytes()
        return tensor.detach()

    watch.of_tokens.add(given := storage_of(rows))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), InterceptionOfParts(watch):
        output = call(rows.view(*shape, -1))
    if type(output) is not Tensor or output.shape[:-1] != shape:
        raise _Unfit("gives something else than a row for each token")
    if state.has_changed:
        raise _Unfit("changes its own state")
    if not (is_tiled or sum(saved.values()) >= rows.nbytes):
        raise _Unfit("keeps little more than its input")
    for inner in module.modules() if watch.has_drawn else ():
        inner.training = False
    _compare(module, call, x, shape)
    for axis, length in enumerate(x.shape[:-1]):
        if length > shape[axis]:
            line = min(length, max(tile, _TOKENS), _LONGEST_LINE)
            _compare(module, call, x, [line if at == axis else 1 for at in range(x.ndim - 1)])
    return sum(saved.values()) / _TOKENS


def _compare(module: nn.Module, call: Call, x: Tensor, shape: Sequence[int]) -> None:
    count = math.prod(shape)
    rows = pattern(x, (count, x.shape[-1])).to(x.dtype).requires_grad_()

    def in_tiles() -> Tensor:
        return torch.cat([call_on_rows(call, tile, x.ndim) for tile in rows.split(max(count // 3, 1))])

    whole = _results(module, rows, lambda: call(rows.view(*shape, -1)).reshape(count, -1))
    limit = max(_ROUNDINGS * rounding(x.device.type, x, *module.parameters()), _LEAST)
    if difference(_results(module, rows, in_tiles), whole) > limit:
        raise _Unfit("computes something else in tiles")


def call_on_rows(call: Call, rows: Tensor, dimensions: int) -> Tensor:
    return call(rows[(None,) * (dimensions - 2)]).reshape(len(rows), -1)


def _results(module: nn.Module, rows: Tensor, run: Callable[[], Tensor]) -> list[Sketch]:
    """Of the output and the gradients. Twins take the weights' places, so that no hook of theirs runs."""
    leaves = [rows]

    def twin(weight: Tensor) -> Tensor:
        leaves.append(weight.detach().requires_grad_())
        return leaves[-1]

    with with_weights(module, twin), saving_plainly():
        output = run()
    given = pattern(output, output.shape).abs().to(output.dtype) / 64
    with torch.autocast(rows.device.type, enabled=False):
        gradients = torch.autograd.grad(output, leaves, given, allow_unused=True, materialize_grads=True)
    return list(map(Sketch.of, (output, *gradients)))


class _Watch:
    """Follows what is computed from the tokens."""

    def __init__(self, may_draw: bool) -> None:
        self._may_draw, self.has_drawn = may_draw, False
        self.of_tokens: weakref.WeakSet[Any] = weakref.WeakSet()
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self, operation: Operation) -> Any:
        if operation.is_view:
            return operation.run()
        if operation.is_collective:
            raise _Unfit("has a collective")
        if any(storage_of(tensor) not in self._made for tensor in operation.written):
            raise _Unfit("writes to its input or its own state")
        self.has_drawn |= operation.draws
        if self.has_drawn and not self._may_draw:
            raise _Unfit("draws random numbers, as dropout does")
        result = operation.run()
        outputs = [value for value in spread([result]) if isinstance(value, Tensor) and value.numel()]
        self._made.update(map(storage_of, outputs))
        if any(isinstance(value, Tensor) and storage_of(value) in self.of_tokens for value in operation.operands):
            if not outputs or not all(map(_has_token_rows, outputs)):
                raise _Unfit("mixes or routes tokens")
            self.of_tokens.update(map(storage_of, outputs))
        return result


def _has_token_rows(tensor: Tensor) -> bool:
    is_index = not tensor.is_floating_point() and tensor.dtype != torch.bool
    return not is_index and _TOKENS in accumulate(tensor.shape, mul)
