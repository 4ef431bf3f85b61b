"""Watching a training step operation by operation, knowing which module each belongs to.

Note [Locations]
    In the forward pass an operation belongs to the innermost module that is running. At each entry to and exit from a
    module, the autograd nodes made since the last one are marked with the path of whichever module was running. In
    the backward pass an operation belongs to the mark on its node. No hook changes the graph or a value.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass
from enum import Enum, auto
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

import lightning_mixedprec
from lightning_mixedprec.compat.lightning import LightningModule, Strategy, lightning
from lightning_mixedprec.compat.operations import Interception, Operation, measuring, running_node
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.core.names import modules_by_path
from lightning_mixedprec.diagnostics.training import PLAN_FILES, RUNTIME_FOLDERS

_LIBRARIES = tuple(
    os.path.dirname(str(package.__file__)) + os.sep for package in (torch, lightning, lightning_mixedprec)
)
_DEEPEST = 8


@dataclass(frozen=True)
class Location:
    path: str  # "" for the code of `training_step` itself
    node: str | None = None  # in the backward pass: the autograd node's name
    recomputed: bool = False  # by activation checkpointing, or else for a second derivative


class Watch:
    """Subclasses fill in the `on_...` methods. See Note [Locations]."""

    def __init__(self, root: LightningModule) -> None:
        self.root, self.modules = root, modules_by_path(root)
        self.calls: list[str] = []
        self._mark, self._leaves = object(), set[Node]()
        self._installed = self._on = False
        self._until_backward_ends = ExitStack()

    def on_batch(self, batch: Any) -> None:
        pass

    def on_call(self, path: str, args: Any, kwargs: dict[str, Any]) -> None:
        pass

    def on_enter(self, path: str, inputs: list[Tensor]) -> None:
        pass

    def on_leave(self, path: str, outputs: list[Tensor]) -> None:
        pass

    def on_node(self, node: Node, path: str) -> None:
        pass

    def on_loss(self, loss: Tensor) -> None:
        """As the step gave it, before it is divided or scaled."""

    def on_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        """A parameter's whole gradient on this rank."""

    def on_operation(self, operation: Operation, location: Location) -> Any:
        """Run the operation and return its result."""
        raise NotImplementedError

    @contextmanager
    def attached(self, strategy: Strategy) -> Iterator[None]:
        """Watch the real steps that run within this context."""

        def backward(method: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
            self.note_manual_loss(loss)
            with self._observing(False), MethodPatch(self.root, "backward", self.backward):
                return method(loss, *args, **kwargs)

        def update(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._observing(False):
                return method(*args, **kwargs)

        with (
            MethodPatch(strategy, "training_step", self.forward),
            MethodPatch(strategy, "backward", backward),
            MethodPatch(strategy, "optimizer_step", update),
        ):
            yield

    def forward(self, training_step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        with measuring():
            self.on_batch(batch)
        with self._observing(True):
            output = training_step(batch, *args)
        if self.root.automatic_optimization and isinstance(loss := loss_in(output), Tensor):
            with measuring():
                self.on_loss(loss)
        return output

    def note_manual_loss(self, loss: Tensor) -> None:
        if not self.root.automatic_optimization:
            with measuring():
                self.on_loss(loss)

    def backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        with measuring():
            self._mark_graph([loss])
        with self._observing(True), self._until_backward_ends:
            self._until_backward_ends.callback(self._leaves.clear)
            for leaf in self._leaves:
                self._hook_leaf(leaf)
            return backward(loss, *args, **kwargs)

    @contextmanager
    def _observing(self, on: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if on and not self._installed:
                self._install(stack)
            stack.callback(setattr, self, "_on", self._on)
            self._on = on
            yield

    def _install(self, stack: ExitStack) -> None:
        self._installed = True
        stack.callback(setattr, self, "_installed", False)
        for module, path in {module: path for path, module in reversed(self.modules.items())}.items():
            if path and not isinstance(module, torch.jit.ScriptModule):
                enter, leave = partial(self._enter, path), partial(self._leave, path)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave, prepend=True, always_call=True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(Interception(self._intercept))

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._on:
            with measuring():
                self._mark_graph(inputs := list(named_tensors((args, kwargs)).values()))
                self.calls.append(path)
                self.on_call(path, args, kwargs)
                self.on_enter(path, inputs)

    def _leave(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if self._on and self.calls[-1:] == [path]:
            with measuring():
                self._mark_graph(outputs := list(named_tensors(output).values()))
                self.on_leave(self.calls.pop(), outputs)

    def _intercept(self, operation: Operation) -> Any:
        return self.on_operation(operation, self._location()) if self._on else operation.run()

    def _location(self) -> Location:
        node = running_node()
        if node is None:
            return Location(self.calls[-1] if self.calls else "")
        recomputed = torch.is_grad_enabled()
        path = self.calls[-1] if self.calls and recomputed else node.metadata.get(self._mark, "")  # type: ignore[attr-defined]
        return Location(path, node.name(), recomputed)

    def _mark_graph(self, tensors: list[Tensor]) -> None:
        # Reentrant checkpointing builds its graph during the backward pass, inside the node of the outer module.
        path, waiting = self._location().path if not self.calls else self.calls[-1], [t.grad_fn for t in tensors]
        while waiting:
            node: Any = waiting.pop()
            if node is None or node in self._leaves or self._mark in node.metadata:
                continue
            if hasattr(node, "variable"):
                if isinstance(node.variable, nn.Parameter):
                    self._leaves.add(node)
                    if running_node() is not None:
                        self._hook_leaf(node)
                continue
            node.metadata[self._mark] = path
            self.on_node(node, path)
            waiting += [earlier for earlier, _ in node.next_functions]

    def _hook_leaf(self, leaf: Any) -> None:
        def look(gradients: tuple[Tensor | None, ...]) -> None:
            if gradients[0] is not None:
                with measuring():
                    self.on_gradient(leaf.variable, gradients[0])

        self._until_backward_ends.enter_context(leaf.register_prehook(look))


def loss_in(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


def named_tensors(value: Any, name: str = "", depth: int = 0) -> dict[str, Tensor]:
    """The tensors in tuples, lists, mappings and dataclasses, each under the expression that reaches it."""
    if isinstance(value, Tensor):
        return {name: value}
    if depth > _DEEPEST:
        return {}
    if isinstance(value, Mapping):
        items = {f"{name}[{key!r}]": item for key, item in value.items()}
    elif isinstance(value, (list, tuple)):
        items = {f"{name}[{index}]": item for index, item in enumerate(value)}
    elif is_dataclass(value) and not isinstance(value, type):
        items = {f"{name}.{field}": getattr(value, field, None) for field in value.__dataclass_fields__}
    elif name == "batch" and hasattr(value, "__dict__") and not isinstance(value, Iterator):
        items = {f"{name}.{field}": item for field, item in vars(value).items()}
    else:
        return {}
    return {key: t for part, item in items.items() for key, t in named_tensors(item, part, depth + 1).items()}


def callers() -> Iterator[FrameType]:
    """The frames of the watched step, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code not in (Watch.forward.__code__, Watch.backward.__code__):
        yield frame
        frame = frame.f_back


class Author(Enum):
    MODEL = auto()
    PLAN = auto()  # a cast at a module's border
    RUNTIME = auto()  # gathering and reducing


def author() -> Author:
    """Whose code asked for the operation that is running."""
    return next(filter(None, (_author_of(frame.f_code.co_filename) for frame in callers())), Author.MODEL)


@cache
def _author_of(file: str) -> Author | None:
    if file in PLAN_FILES:
        return Author.PLAN
    if file.startswith(RUNTIME_FOLDERS):
        return Author.RUNTIME
    is_layer = file.startswith(os.path.dirname(nn.__file__)) and file != nn.modules.module.__file__
    return Author.MODEL if is_layer or not file.startswith(_LIBRARIES) else None


def source_line() -> str | None:
    """The line of the model's own code that is running, such as `model.py:42`."""
    for frame in callers():
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return None


def shown_path(path: str) -> str:
    return path or "training_step"
