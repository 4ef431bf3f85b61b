"""Control over a model's random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Leaves each rank's generators as they were, so that ranks which were in step stay so."""
    on_cuda = device.type == "cuda"
    with torch.random.fork_rng([device] if on_cuda else []):
        torch.default_generator.manual_seed(seed)
        if on_cuda:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


def random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def dropout_rates(root: nn.Module) -> list[tuple[nn.Module, str]]:
    """The attributes that hold a rate above zero."""
    return [
        (module, name)
        for module in root.modules()
        for name, value in vars(module).items()
        if type(value) is float and 0 < value < 1
        if "drop" in name or (name == "p" and "Drop" in type(module).__name__)
    ]


def switch_off_dropout(root: nn.Module) -> None:
    """Ranks that each have a part of an activation cannot draw the mask that one process would."""
    for module, name in dropout_rates(root):
        vars(module)[name] = 0.0
