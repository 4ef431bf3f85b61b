"""The device's memory as CPU tensors, and the switch that leaves a launch without values."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from simulated_gpu import LARGEST, driver

_thread = threading.local()


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Several times as fast as torch's pytrees, which counts at each operator."""
    if isinstance(value, (list, tuple)):
        return [map_leaves(function, item) for item in value]
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def on_host(value: Any) -> Any:
    """An argument for the CPU. A tensor keeps its memory."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, Tensor):
        return value
    if not value.is_cuda:
        return value.detach()
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    view = torch.empty(0, dtype=value.dtype).set_(memory, value.storage_offset(), value.shape, value.stride())
    return view.conj() if value.is_conj() else view


def store(targets: Any, values: Any) -> None:
    """Write each of `values` to its like among `targets`, which a kernel has made or was to change."""
    for target, value in zip(leaves(targets), leaves(values), strict=False):
        both = isinstance(target, Tensor) and isinstance(value, Tensor)
        if both and target.numel() == value.numel() and target.data_ptr() != value.data_ptr():
            distinct = tuple(slice(None if stride else 1) for stride in target.stride())
            on_host(target)[distinct].copy_(on_host(value).reshape(target.shape)[distinct])


def is_large(value: Any) -> bool:
    """Token ids and positions steer the host, so integers keep their values for longer."""
    if not (LARGEST and isinstance(value, Tensor)):
        return False
    return value.numel() > (LARGEST if value.is_floating_point() else max(LARGEST, 2**19))


def zero_small(results: Any) -> None:
    """What comes of large tensors, such as their norm, must not be garbage that the host acts on."""
    for result in leaves(results):
        if isinstance(result, Tensor) and result.is_cuda and not is_large(result):
            on_host(result).zero_()


def wants_values() -> bool:
    return not getattr(_thread, "without_values", False)


@contextmanager
def without_values(copies_too: bool = False) -> Iterator[None]:
    """Surrounds every launch, and the caller sees to the values. Any other launch would leave garbage, so it raises."""
    before, _thread.without_values = not wants_values(), True
    if not before and not LARGEST and driver().launches_of_thread() != getattr(_thread, "launches", 0):
        _thread.without_values, _thread.launches = before, driver().launches_of_thread()
        raise RuntimeError("A kernel has just been launched whose values the simulated GPU does not know.")
    if copies_too:
        driver().give_values(False)
    try:
        yield
    finally:
        _thread.without_values, _thread.launches = before, driver().launches_of_thread()
        if copies_too:
            driver().give_values(True)


@contextmanager
def unobserved() -> Iterator[None]:
    """The CPU's work stands for a kernel's, which no mode, transform or autocast sees."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast():
        yield
