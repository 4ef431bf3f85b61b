"""Undoing whatever a training step does to a model."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.lightning import LightningModule
from lightning_mixedprec.compat.modules import own_attributes
from lightning_mixedprec.compat.operations import readable
from lightning_mixedprec.diagnostics.training import (
    capture_random_state,
    restore_random_state,
)


@contextmanager
def restoring(root: LightningModule) -> Iterator[None]:
    """Put back weights, gradients, buffers, attributes (metrics' state among them) and random generators.

    The copies wait on the CPU: a step may edit weights in place, as an EMA does, and the device may be full.
    """
    undo: list[Callable[[], None]] = [partial(restore_random_state, capture_random_state(root.device), root.device)]
    seen: set[int] = set()
    for module in root.modules():
        attributes = own_attributes(module)
        undo.append(partial(_restore_attributes, module, attributes))
        for value in attributes.values():
            _remember(value, undo, seen)
    for parameter in root.parameters():
        _remember(parameter, undo, seen)
        undo.append(partial(_restore_training, parameter, parameter.requires_grad, parameter.grad))
        parameter.grad = None
    for optimizer in root.trainer.optimizers:
        _remember(optimizer.param_groups, undo, seen)
    try:
        yield
    finally:
        with torch.no_grad():
            for action in undo:
                action()


def _remember(value: Any, undo: list[Callable[[], None]], seen: set[int]) -> None:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor) and (tensor := readable(value)) is not None and not tensor.is_inference():
        undo.append(partial(_restore_values, tensor, tensor.data, tensor.detach().to("cpu", copy=True)))
    elif isinstance(value, torch.Generator):
        undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
    elif type(value) in (list, deque, dict, set):
        undo.append(partial(_restore_items, value, value.copy()))
        for item in value.values() if isinstance(value, dict) else value:
            _remember(item, undo, seen)


def _restore_values(tensor: Tensor, memory: Tensor, saved: Tensor) -> None:
    if not torch.equal(memory.cpu(), saved):
        memory.copy_(saved)
    if tensor.data_ptr() != memory.data_ptr():  # the step assigned to `.data`
        tensor.data = memory


def _restore_items(container: Any, saved: Any) -> None:
    container.clear()
    container.update(saved) if isinstance(container, (dict, set)) else container.extend(saved)


def _restore_attributes(module: torch.nn.Module, saved: dict[str, Any]) -> None:
    for name in own_attributes(module).keys() - saved.keys():
        del vars(module)[name]
    vars(module).update(saved)


def _restore_training(parameter: Tensor, trainable: bool, gradient: Tensor | None) -> None:
    parameter.requires_grad_(trainable)
    parameter.grad = gradient
