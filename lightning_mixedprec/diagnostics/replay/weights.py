"""The fp32 values of weights that the model sees in 16 bits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.compat.operations import is_weight_copy, measuring, readable
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.dtensors import whole
from lightning_mixedprec.core.names import first_paths, join, parameter_aliases, parameter_names
from lightning_mixedprec.diagnostics.replay.widening import is_half
from lightning_mixedprec.diagnostics.training import from_each_rank, plan_of
from lightning_mixedprec.diagnostics.watch.operations import Author, author

# Masters are gathered to the host, smallest first, up to this many elements. The rest stay as they were rounded:
# they are the large matrices, in whose sums rounding averages out.
_MOST_ELEMENTS = 2**28
_SMALLEST_OFFLOADED = 2**20


def too_large_for_fp16(trainer: Trainer) -> set[str]:
    """The names of the weights that are finite as they are stored, and not in fp16. A collective."""
    largest = {}
    for parameter, name in parameter_names(trainer.lightning_module).items():
        if (shard := readable(parameter)) is not None and shard.is_floating_point() and shard.itemsize > 1:
            largest[name] = shard.detach().abs().max().item()
    too_large, not_finite = set(), set()
    for of_rank in from_each_rank(trainer, largest):
        too_large |= {name for name, value in of_rank.items() if value > torch.finfo(torch.float16).max}
        not_finite |= {name for name, value in of_rank.items() if not value < torch.inf}
    return too_large - not_finite


class WideWeights:
    """Making one is a collective."""

    def __init__(self, trainer: Trainer) -> None:
        self._root, plan = trainer.lightning_module, plan_of(trainer)
        self._masters: dict[str, Tensor] = {}
        self._copies: WeakKeyDictionary[torch.UntypedStorage, tuple[str, Tensor]] = WeakKeyDictionary()
        if plan is None or not plan.mesh.sharded:
            return
        urgent, room = too_large_for_fp16(trainer), _MOST_ELEMENTS
        aliases = parameter_aliases(self._root)
        for shard in sorted(aliases, key=lambda shard: (aliases[shard][0] not in urgent, shard.numel())):
            row = plan[aliases[shard][0]]
            rounded = row.storage == torch.float32 and is_half(row.compute) and row.split == 1
            if rounded and (shard.numel() <= room or row.name in urgent):
                room -= shard.numel()
                self._masters.update(dict.fromkeys(row.aliases, whole(shard).cpu()))

    def of(self, name: str, weight: Tensor) -> Tensor:
        master = self._masters.get(name)
        if master is None or master.shape != weight.shape or isinstance(weight, DTensor):
            return weight.detach().float()
        return master.to(weight.device, copy=True)

    @contextmanager
    def lent(self, wanted: Callable[[str], bool], on_gradient: Callable[[str, Tensor], None]) -> Iterator[None]:
        """`module.weight` gives an fp32 copy, for the names that are `wanted`. Its gradient goes to `on_gradient`."""
        paths, read = first_paths(self._root), nn.Module.__getattr__
        aliases = parameter_aliases(self._root).values()
        names = {alias: names[0] for names in aliases if any(map(wanted, names)) for alias in names}

        def lend(module: nn.Module, attribute: str) -> Any:
            value = read(module, attribute)
            if not (isinstance(value, nn.Parameter) and is_half(value) and module in paths):
                return value
            name = names.get(join(paths[module], attribute))
            if name is None or readable(value) is None or author() is Author.RUNTIME:
                return value
            return _Lend.apply(value, partial(self._copy, name), partial(on_gradient, name))

        with Patch(nn.Module, "__getattr__", lend), torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
            yield

    def _copy(self, name: str, weight: Tensor) -> Tensor:
        copy = self.of(name, weight)
        if type(copy) is Tensor:
            self._copies[copy.untyped_storage()] = name, weight
        return copy

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """fp32 must fit where 16 bits did: a lent weight is made again, and large activations wait on the host."""
        is_weight = is_weight_copy(tensor)
        with measuring():
            if type(tensor) is Tensor and readable(tensor) is not None and not is_weight:
                if lent := self._copies.get(tensor.untyped_storage()):
                    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                    return lambda: self.of(*lent).as_strided(*layout)
                # Only a tensor that fills its storage keeps its strides in a copy.
                if not tensor.is_cpu and _SMALLEST_OFFLOADED <= tensor.nbytes == tensor.untyped_storage().nbytes():
                    return partial(tensor.cpu().to, tensor.device)
        kept = tensor.detach()
        return lambda: kept


def _unpack(restore: Callable[[], Tensor]) -> Tensor:
    with measuring():
        return restore()


class _Lend(torch.autograd.Function):
    """The gradient is taken here, where it is still fp32. The weight gets zeros, so that it counts as used."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Callable[[Tensor], Tensor], take: Callable[[Tensor], None]) -> Tensor:
        ctx.take, ctx.dtype = take, weight.dtype
        with _unless_distributed(weight):
            return copy(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        with measuring():
            ctx.take(gradient)
        with _unless_distributed(gradient):
            return torch.zeros_like(gradient, dtype=ctx.dtype), None, None


def _unless_distributed(tensor: Tensor) -> Any:
    """A DTensor needs the dispatch that `measuring` turns off."""
    return torch.no_grad() if isinstance(tensor, DTensor) else measuring()
