"""What autograd and `torch.func` know of the pass that is running, and have no public name for."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from heapq import heappop, heappush
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from lightning_mixedprec.compat.operations import spread
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.versions import require

# Nodes are numbered as a thread makes them. Of those that are ready, a backward pass runs the highest first.
next_node_number = torch.autograd._get_sequence_nr
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")


def running_pass_and_node() -> tuple[int, int] | None:
    """The number of the backward pass that this thread is in, and that of its node."""
    node = torch._C._current_autograd_node()
    return None if node is None else (torch._C._current_graph_task_id(), node._sequence_nr())


def reachable_nodes(loss: Tensor) -> set[Node]:
    stack = [] if loss.grad_fn is None else [loss.grad_fn]
    found = set(stack)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                stack.append(node)
    return found


def path_taken(outputs: Iterable[Tensor], start: int) -> frozenset[tuple[type, type]]:
    """Which kinds of node follow which, among those from the number `start` on. Sizes and repeats do not change it."""
    stack = [
        output.grad_fn for output in outputs if output.grad_fn is not None and node_number(output.grad_fn) >= start
    ]
    seen, pairs = set(stack), set[tuple[type, type]]((type(None), type(node)) for node in stack)
    while stack:
        for earlier, _ in (node := stack.pop()).next_functions:
            if earlier is not None and node_number(earlier) >= start:
                pairs.add((type(node), type(earlier)))
                if earlier not in seen:
                    seen.add(earlier)
                    stack.append(earlier)
    return frozenset(pairs)


def earliest_first(loss: Tensor) -> Iterator[tuple[int, Node]]:
    """Each node that `loss` depends on, with its number. The walk goes on from the earliest that it has seen."""
    seen = set() if loss.grad_fn is None else {loss.grad_fn}
    heap = [(node_number(node), id(node), node) for node in seen]
    while heap:
        number, _, earliest = heappop(heap)
        yield number, earliest
        for node, _ in earliest.next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                heappush(heap, (node_number(node), id(node), node))


def leaves_of(nodes: Iterable[Node | None]) -> list[Tensor]:
    return [node.variable for node in nodes if type(node) is torch._C._functions.AccumulateGrad]  # type: ignore[attr-defined, union-attr]


def in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, as that of reentrant checkpointing is."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_dispatch() -> bool:
    """Whether a `__torch_dispatch__` is running, below autograd."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)


def in_transform() -> bool:
    """Under `torch.func` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@contextmanager
def unobserved() -> Iterator[None]:
    """For FSDP2's own tensor operations, which no transform, function mode or tensor subclass must see."""
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def before_func_grad(prepare: Callable[[Tensor], Tensor]) -> Callable[[], Patch]:
    """`torch.func.grad` and its kin wrap their arguments with no word to `__torch_function__`. Returns a patcher."""

    def wrap(tensor: Tensor, level: int) -> Tensor:
        if not torch.compiler.is_compiling():
            with torch._C._DisableFuncTorch():
                tensor = prepare(tensor)
        return torch._C._functorch._wrap_for_grad(tensor, level)

    require(eager_transforms, "_wrap_for_grad")
    return partial(Patch, eager_transforms, "_wrap_for_grad", wrap)


def leaves_not_taken_by_hand(loss: Tensor) -> list[Tensor]:
    """Those of its graph, but for DTensors that only `to_local` and `redistribute` have read."""
    users = (
        node for node in reachable_nodes(loss) if node.name() not in ("_ToTorchTensorBackward", "RedistributeBackward")
    )
    return leaves_of(child for node in users for child, _ in node.next_functions)


def accumulator_of(leaf: Tensor) -> Any:
    """The node that adds to its `.grad`, found with no operator, so that it works below autograd too."""
    with torch.inference_mode(False), torch._C.DisableTorchFunction():
        output = _Edge.apply(leaf)  # on torch 2.11 its node dies with it
        return output.grad_fn.next_functions[0][0]


class _Edge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return torch.empty(())


def held_by_torch(tensors: Iterable[Tensor]) -> list[Tensor]:
    """As by a node of a graph, or by a view."""
    return [tensor for tensor in tensors if tensor._use_count() > 1]  # type: ignore[attr-defined, unused-ignore]


def will_get_gradient(leaf: Tensor) -> bool:
    """From the backward pass that is running."""
    with torch.enable_grad():
        return leaf.requires_grad and torch._C._will_engine_execute_node(accumulator_of(leaf))


def before_custom_functions(prepare: Callable[[Any], Any]) -> Callable[[], Patch]:
    """An `autograd.Function` takes its arguments with no word to `__torch_function__` either. Returns a patcher."""

    def patch() -> Patch:
        stock = inspect.getattr_static(torch.autograd.Function, "apply")

        def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
            is_dtensors_own = kind.__module__.startswith("torch.distributed.tensor")
            return stock.__get__(None, kind)(*(args if is_dtensors_own else map(prepare, args)), **kwargs)

        return Patch(torch.autograd.Function, "apply", classmethod(apply))

    return patch


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_custom_backward() -> bool:
    """Whether the `backward` of an `autograd.Function` is running, and not a checkpoint's forward pass within it.

    What that pass runs under `no_grad` cannot be told from it.
    """
    node = torch._C._current_autograd_node()
    if not isinstance(node, BackwardCFunction) or "Checkpoint" in type(node).__name__:
        return False
    return not torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True) is None  # type: ignore[attr-defined, unused-ignore]


def in_recomputation() -> bool:
    """Whether a checkpoint's forward pass is running again. One kind turns gradients on, and the other its hooks."""
    if not in_backward():
        return False
    return torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined, unused-ignore]


def nll_loss_of(node: Any) -> tuple[Tensor, str] | None:
    """If it is the last node of a cross-entropy: its reduction, with what a mean divides by or which labels count."""
    if node.name() not in ("NllLossBackward0", "NllLoss2DBackward0"):
        return None
    if node._saved_reduction == 1:
        return node._saved_total_weight, "mean"
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # some releases give it unsigned
    return node._saved_target != ignored, "sum" if node._saved_reduction else "none"


def gives_scalar(node: Any) -> bool:
    return all(not wanted.shape for wanted in node._input_metadata)


def divisor_of(node: Any) -> Any:
    """What it divides its first operand by, if it is a division or a mean."""
    if node.name().startswith("DivBackward"):
        return node._saved_other
    if getattr(node, "_saved_reduction", None) == 1 and hasattr(node, "_saved_target"):  # one of torch's losses
        return node._saved_target.numel()
    return node._saved_self_sym_numel if node.name().startswith("MeanBackward") else None


def factor_of(node: Any) -> Any:
    """If it is a product: the operand that has no gradient, or 1."""
    if not node.name().startswith("MulBackward"):
        return None
    edges = [child for child, _ in node.next_functions]
    return node._saved_self if edges[0] is None else node._saved_other if edges[1:] in ([], [None]) else 1


@torch.no_grad()
def gradient_at(end: Node, loss: Tensor, nodes: Iterable[Any]) -> Tensor | None:
    """What the backward pass will give to `end` by way of `nodes`. It runs no hook, and so none of FSDP2's.

    None if a custom function is on the way, which may not be run twice.
    """
    leading: dict[Any, dict[int, Tensor]] = {end: {}}
    for node in sorted(nodes, key=node_number):
        if any(child in leading for child, _ in node.next_functions):
            leading[node] = {}
    *way, _ = reversed(leading)
    if loss.grad_fn not in leading or any(isinstance(node, BackwardCFunction) for node in way):
        return None
    leading[loss.grad_fn][loss.output_nr] = torch.ones_like(loss)
    for node in way:
        given = [leading[node].get(at) for at in range(len(node._input_metadata))]
        for gradient, (child, at) in zip(spread([node(*given)]), node.next_functions, strict=True):
            if gradient is not None and child in leading:
                wanted = child._input_metadata[at]
                leading[child][at] = gradient.sum_to_size(wanted.shape).to(wanted.dtype) + leading[child].get(at, 0)
    return leading[end].get(0)


def saving_plainly() -> torch.autograd.graph.saved_tensors_hooks:
    """Past any outer hooks, such as a checkpoint's."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def has_saving_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None  # type: ignore[attr-defined, unused-ignore]


@contextmanager
def noting_saved(note: Callable[[Tensor], None]) -> Iterator[None]:
    """Tell `note` of each tensor that is saved for the backward pass, and pass it on to the hooks that are in force."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined, unused-ignore]
    pack, unpack = hooks or (Tensor.detach, lambda tensor: tensor)

    def noting(tensor: Tensor) -> Any:
        note(tensor)
        return pack(tensor)

    with torch.autograd.graph.saved_tensors_hooks(noting, unpack):
        yield
