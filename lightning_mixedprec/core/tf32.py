"""True fp32 for protected code, forward and backward, while other fp32 matmuls stay in TF32.

Note [True fp32]
    Torch reads its TF32 switches, which are the whole process's, as it launches a kernel. So they are off while
    protected code runs, and while each autograd node that it made does. A compiled graph has no such moments. There the
    same calls, `_begin` and `_end`, run as the graph is traced, and replace its matmuls by operators that switch.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from lightning_mixedprec.compat.autograd import next_node_number, node_number
from lightning_mixedprec.compat.compiler import last_traced_node, twin_of
from lightning_mixedprec.compat.modules import never_compiled, without_function_modes
from lightning_mixedprec.core.containers import tensors_in

aten = torch.ops.aten
_HOOKED = "lightning_mixedprec.true_fp32"


def switch_off() -> ExitStack:
    """Turn off all that shortens fp32, on a CPU too. Returns what undoes it."""
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    backends = [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    undo = ExitStack()
    for backend in backends:
        undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    # The older switches must agree with these. They cannot be read if the user has set only the newer ones.
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = False
    for backend in backends:
        backend.fp32_precision = "ieee"
    return undo


class _Switch:
    """Off while anyone holds it. Autograd runs nodes in a thread for each device."""

    def __init__(self) -> None:
        self.holders, self._undo, self._lock = 0, ExitStack(), threading.Lock()

    def add(self, holders: int) -> None:
        with self._lock:
            before, self.holders = self.holders, max(self.holders + holders, 0)
            if self.holders and not before:
                self._undo = switch_off()
            elif before and not self.holders:
                self._undo.close()


class _Stretch(NamedTuple):
    """Protected code that has begun."""

    first: int  # the number of its first autograd node
    traced: Any  # the last node that the compiler had recorded before it
    results: list["weakref.ref[Tensor]"]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.begun: list[_Stretch] = []
        self.in_module = False


_SWITCH, _THREAD = _Switch(), _Thread()


def reset() -> None:
    """Call this between steps: a backward pass that raised inside protected code has left TF32 off."""
    _SWITCH.add(-_SWITCH.holders)


def as_now() -> Callable[[], Any]:
    """A context in which a recomputation finds the switches as they are now, whichever node asks for it."""
    return partial(_held_by, _SWITCH.holders)


@contextmanager
def _held_by(holders: int) -> Iterator[None]:
    _SWITCH.add(change := holders - _SWITCH.holders)
    try:
        yield
    finally:
        _SWITCH.add(-change)


def without_tf32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a protected module, which may lie within another."""
    if torch.compiler.is_compiling():
        with _NotingResults():
            return _as_stretch(forward, args, kwargs)
    if _THREAD.in_module and _SWITCH.holders:
        return forward(*args, **kwargs)
    outer, _THREAD.in_module = _THREAD.in_module, True
    try:
        with _NotingResults():
            return _as_stretch(forward, args, kwargs)
    finally:
        _THREAD.in_module = outer


@contextmanager
def true_fp32() -> Iterator[None]:
    """For code that is not being compiled, though it may call some that is."""
    _enter()
    try:
        with _NotingResults():
            yield
    finally:
        _leave(())


class _NotingResults(TorchFunctionMode):
    """Also those that the code keeps in an attribute, and does not return."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__get__":  # such as `shape`
            return func(*args)
        if torch.compiler.is_compiling():  # perhaps in a graph of its own, within a stretch
            return _as_stretch(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        if _THREAD.begun:  # a mode follows a backward pass into another thread
            _THREAD.begun[-1].results.extend(map(weakref.ref, tensors_in(result)))
        return result


def _as_stretch(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    result = None
    _begin()
    try:
        result = function(*args, **kwargs)
    finally:
        _end(tensors_in(result))
    return result


@torch.compiler.allow_in_graph
def _begin() -> None:
    _enter()


@torch.compiler.allow_in_graph
def _end(results: list[Tensor]) -> None:
    _leave(results)


@never_compiled
def _enter(*unused: Any) -> None:
    _THREAD.begun.append(_Stretch(next_node_number(), last_traced_node(), []))
    _SWITCH.add(1)


@never_compiled
def _leave(results: Any, *unused: Any) -> None:
    first, traced, noted = _THREAD.begun.pop()
    _SWITCH.add(-1)
    if traced is not None:
        while (traced := traced.next).op != "root":
            traced.target = _SWITCHING.get(traced.target, traced.target)
    with without_function_modes():
        nodes = [result.grad_fn for result in (*results, *(alive() for alive in noted)) if result is not None]
    _hook(nodes, range(first, next_node_number()))


def _hook(nodes: list[Node | None], made: range) -> None:
    """What a hooked node makes under `create_graph` is hooked in turn."""
    while nodes:
        node = nodes.pop()
        if node is not None and node_number(node) in made and not node.metadata.get(_HOOKED):  # type: ignore[attr-defined]
            node.metadata[_HOOKED] = True  # type: ignore[index]
            node.register_prehook(_enter)
            node.register_hook(_leave)
            nodes += [earlier for earlier, _ in node.next_functions]


def _switching(op: Any) -> Any:
    """An operator that is `op` with TF32 off."""

    def run(*args: Any, **kwargs: Any) -> Any:
        with _held_by(1):
            return op(*args, **kwargs)

    return twin_of(op, run)


# All that ATen's other operators come down to, of what has a TF32 kernel and can be compiled.
_MULTIPLYING = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm, aten.convolution, aten.convolution_backward)
_SWITCHING = {op.default: _switching(op.default) for op in _MULTIPLYING}
