"""A group's batches, kept from one step to the next.

Note [Kept batches]
    Checking each tensor and making its row takes the host half as long as the update takes a GPU. So the rows are kept
    with a description of all that they were made from: the settings, and each tensor's address, dtype and layout. Every
    step describes the tensors anew, and any difference has the batches made again. Nothing relies on being told of a
    load, a move or an assignment to `.data`. Gradients are new at each step, so their addresses are written in.
    No state or gradient is held, so none is kept from being freed.
"""

from collections.abc import Mapping
from itertools import compress
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.dtensor import local_part
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.optim.batching import batches_of
from lightning_mixedprec.optim.formats import MASTER
from lightning_mixedprec.optim.kernels import Kernel, kernel_for, reference
from lightning_mixedprec.optim.kernels.batch import Batch

_SETTINGS = ("exp_avg_dtype", "exp_avg_sq_dtype", "master_weights", "store_param_remainders", "fused")


class KeptBatches:
    """See Note [Kept batches]."""

    def __init__(self) -> None:
        self._description: list[Any] | None = None
        self._work: list[tuple[Kernel, Batch]] = []

    def for_step(self, optimizer: Optimizer, group: Mapping[str, Any], position: int) -> list[tuple[Kernel, Batch]]:
        """Each batch of the group, and its kernel. `position` is that of its first parameter in the optimizer."""
        if self._description is not None:
            try:
                description, addresses = _describe(optimizer, group, position)
            except (KeyError, TypeError, RuntimeError):  # something is gone, or no longer a dense tensor
                description, addresses = None, {}
            if description == self._description:
                for _, batch in self._work:
                    batch.point_to_gradients([addresses[id(parameter)] for parameter in batch.parameters])
                return self._work
        self._description, self._work = None, []
        work = [(kernel_for(batch, group["fused"]), batch) for batch in batches_of(optimizer, group, position)]
        if all(kernel is not reference.update and _is_in_place(batch) for kernel, batch in work):
            for _, batch in work:
                batch.slots.clear()
            self._description, self._work = _describe(optimizer, group, position)[0], work
        return work


def _is_in_place(batch: Batch) -> bool:
    """Whether the rows point to the weights and gradients themselves, and not to copies made for this step."""
    pairs = zip(batch.slots, batch.parameters, strict=True)
    return not batch.copies and all(slot.grad is local(parameter.grad) for slot, parameter in pairs)  # type: ignore[arg-type]


def _describe(optimizer: Optimizer, group: Mapping[str, Any], position: int) -> tuple[list[Any], dict[int, int]]:
    """Also returns the address of each gradient, by its parameter's id. It goes by columns, which is fastest."""
    having = [parameter.grad is not None for parameter in group["params"]]
    parameters = list(compress(group["params"], having))
    states = list(map(optimizer.state.__getitem__, parameters))
    masters = [state.get(MASTER) for state in states]
    held = [*parameters, *(master for master in masters if master is not None)]
    for name in ("exp_avg", "exp_avg_sq", "step"):
        held += map(itemgetter(name), states)
    gradients = [parameter.grad for parameter in parameters]
    placements = [getattr(gradient, "placements", None) for gradient in gradients]
    held, gradients = list(map(local_part, held)), list(map(local_part, gradients))
    tensors, ids = held + gradients, list(map(id, parameters))

    description = [position, [group[name] for name in _SETTINGS], having, ids, placements]
    description.append([master is None for master in masters])
    description.append(list(map(Tensor.data_ptr, held)))
    description += [list(map(read, gradients)) for read in (type, attrgetter("device"))]
    description += [list(map(attrgetter(name), tensors)) for name in ("dtype", "nbytes")]
    if not all(map(Tensor.is_contiguous, tensors)):
        description.append([(tensor.shape, tensor.stride()) for tensor in tensors])
    return description, dict(zip(ids, map(Tensor.data_ptr, gradients), strict=True))
