"""How much of a sharded weight an optimizer gets to see on this rank."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from lightning_mixedprec.compat.dtensor import own_slices
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.core.dtensors import local, whole


class Layout:
    """The parameter's own. Every method but `part` may be a collective in a subclass."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter

    def take(self, value: Tensor) -> Tensor:
        """What the optimizer sees of `value`, which is laid out as the parameter is."""
        return value

    def part(self, taken: Tensor) -> Tensor:
        """This rank's shard again."""
        return local(taken)

    def first_state(self, group: Mapping[str, Any], stand_in: Tensor) -> dict[str, Any]:
        """Empty if the optimizer makes the right state by itself."""
        return {}

    def saved(self, value: Any) -> Any:
        """One field of the state, in a form that any number of ranks can load."""
        return value

    def loaded(self, value: Any) -> Any:
        return value


class Whole(Layout):
    def take(self, value: Tensor) -> Tensor:
        return gathered(value).to(self.parameter.device)

    def part(self, taken: Tensor) -> Tensor:
        assert isinstance(self.parameter, DTensor)
        return taken[own_slices(self.parameter)]

    def loaded(self, value: Any) -> Any:
        return whole_copies(value)


def gathered(value: Tensor) -> Tensor:
    """All of `value`, on its device and in memory of its own."""
    result = whole(value)
    is_split = local(value).shape != value.shape
    return result.to(value.device, copy=not is_split).contiguous()


def whole_copies(saved: Any) -> Any:
    """Copies, because what was read may be a mapped file. Quantized tensors were unpickled, and are whole."""
    return map_tensors(
        lambda value: gathered(value) if type(value) is Tensor or isinstance(value, DTensor) else value, saved
    )


def over_shards(parameter: DTensor, value: Tensor, operation: str = "sum") -> Tensor:
    """Reduce `value` over the ranks that hold different parts of `parameter`."""
    placements = [Replicate() if placement.is_replicate() else Partial(operation) for placement in parameter.placements]
    with torch.no_grad():
        return DTensor.from_local(value, parameter.device_mesh, placements).full_tensor().to(value.device)
