"""The bits that 16-bit storage rounds away, kept until an optimizer can hold them as its masters."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.core.dropped_bits import DROPPED, dropped_bits
from lightning_mixedprec.core.dtensors import exact, laid_out_as, like, local, whole
from lightning_mixedprec.core.dtypes import HALF_DTYPES, holds_exactly
from lightning_mixedprec.core.names import parameter_names
from lightning_mixedprec.core.overrides import Overrides
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.masters import keeps_master, master_of, seed_master
from lightning_mixedprec.planning.plan import Plan, Row
from lightning_mixedprec.planning.settings import FROZEN_FOR_GOOD


def needs_seed(row: Row, source: torch.dtype) -> bool:
    """Whether a `source` value has bits that storage drops, and that a master or a lowered shard could keep."""
    is_narrow = row.kind == "parameter" and row.storage in HALF_DTYPES
    may_train = row.trainable or row.rule != FROZEN_FOR_GOOD
    return is_narrow and (may_train or row.lowered) and not holds_exactly(row.storage, source)


def exact_values(parameter: Tensor, seed: Tensor, rounded_to: torch.dtype) -> Tensor:
    """This rank's part of `seed`, but for elements edited since the weight was rounded from it."""
    weight, value, info = local(parameter).float(), local(laid_out_as(parameter, seed)), torch.finfo(rounded_to)
    unedited = (value - weight).abs() <= info.eps / 2 * weight.abs().clamp(min=info.smallest_normal)
    return torch.where(unedited, value, weight)


class MasterSeeds:
    """This rank's fp32 part of each weight that has one, by name."""

    def __init__(self) -> None:
        self._seeds: dict[str, Tensor] = {}
        self.lowered: set[int] = set()  # the ids of those that keep their own. See Note [Dropped bits].

    def value_of(self, name: str, parameter: Tensor) -> Tensor:
        return self._seeds.get(name, exact(parameter))

    def keep(self, name: str, parameter: Tensor, value: Tensor) -> None:
        """`value` is whole, or laid out as `parameter` is."""
        # A frozen weight may never need its seed, which therefore waits on the CPU.
        device = parameter.device if parameter.requires_grad else "cpu"
        part = local(laid_out_as(parameter, value.detach()))
        if (bits := dropped_bits(parameter)) is not None:
            bits.keep(part)
        else:
            self._seeds[name] = like(parameter, part.to(device, torch.float32, copy=True))

    def discard(self, name: str) -> None:
        self._seeds.pop(name, None)

    def clear(self) -> None:
        self._seeds.clear()

    def whole(self) -> dict[str, Tensor]:
        """On the CPU. A collective."""
        return {name: whole(seed).cpu() for name, seed in self._seeds.items()}

    @torch.no_grad()
    def give_to(self, optimizers: Iterable[Optimizer], names: Mapping[Tensor, str]) -> None:
        """Hand each seed to the optimizer that has taken on its parameter."""
        if not (self._seeds or self.lowered):
            return
        for optimizer in optimizers:
            for parameter in parameters_of(optimizer):
                if id(parameter) in self.lowered and parameter.requires_grad:
                    self._seeds[names[parameter]] = exact(parameter).float()
                    self.lowered.remove(id(parameter))
                    vars(parameter).pop(DROPPED, None)
                seed = self._seeds.pop(names.get(parameter, ""), None) if parameter.requires_grad else None
                if seed is not None and keeps_master(optimizer, parameter):
                    seed_master(optimizer, parameter, like(parameter, exact_values(parameter, seed, parameter.dtype)))

    def take_from(self, optimizers: Iterable[Optimizer], names: Mapping[Tensor, str]) -> None:
        """Save the masters of optimizers that a new `fit` or a new layout is about to drop."""
        for optimizer in optimizers:
            for parameter in parameters_of(optimizer):
                if parameter in names and optimizer.state.get(parameter) and keeps_master(optimizer, parameter):
                    # Lightning's teardown moves both to the CPU, and the user may have moved the weight alone since.
                    state = map_tensors(partial(Tensor.to, device=parameter.device), optimizer.state[parameter])
                    self._seeds.setdefault(names[parameter], master_of(parameter, state))


# A plan that has been applied to a model. The strategy and the plugin share one, and neither keeps a copy.


class AppliedPlan:
    def __init__(self, root: nn.Module, plan: Plan, seeds: MasterSeeds) -> None:
        self.plan, self.seeds, self.names = plan, seeds, parameter_names(root)
        self.overrides: Overrides | None = None  # once all are in place

    def current(self) -> Plan:
        """The plan after any freezes and thaws since. They change no dtype."""
        trainable = {name for parameter, name in self.names.items() if parameter.requires_grad}
        if trainable != {row.name for row in self.plan.rows if row.trainable}:
            self.plan = self.plan.with_trainable(trainable)
        return self.plan
