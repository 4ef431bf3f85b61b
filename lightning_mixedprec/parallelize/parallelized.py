"""A model that has been laid out. The record stays with the model, which a later Trainer may take over."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.modules import carry_over
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.dtensors import like, local, whole
from lightning_mixedprec.core.names import parameter_names
from lightning_mixedprec.core.overrides import remove_overrides
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp.dtensor_patches import give_whole_semantics
from lightning_mixedprec.fsdp.rank_agreement import require_all_ranks_without_model
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.parallelize.buffers import BufferSync
from lightning_mixedprec.parallelize.options import ParallelOptions
from lightning_mixedprec.parallelize.rebind import redirect_attributes
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.precision.applied_plan import AppliedPlan
from lightning_mixedprec.precision.direct_calls import DirectCalls, disown_gates
from lightning_mixedprec.precision.fp8 import Fp8
from lightning_mixedprec.precision.master_seeds import exact_values

_ATTRIBUTE = "_mixedprec_applied"
# A released model's masters, whole and on the CPU, wait here for its next layout. The model itself stays ordinary.
_MASTERS: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


@dataclass(eq=False, repr=False)
class Parallelized:
    root: nn.Module
    options: ParallelOptions
    rank_group: RankGroup
    applied: AppliedPlan
    fp8: Fp8
    replaced: dict[Tensor, Tensor]  # the user's parameter objects, each with the one that took its place
    runtime: Runtime | None = None  # where it is sharded
    buffers: BufferSync | None = None  # likewise
    direct_calls: DirectCalls | None = None  # where it is not
    patches: ExitStack = field(default_factory=ExitStack)
    optimizers: list[Optimizer] = field(default_factory=list)  # of the latest fit

    @staticmethod
    def of(root: nn.Module) -> "Parallelized | None":
        return vars(root).get(_ATTRIBUTE)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model starts afresh."""
        return type(None), ()

    def attach(self) -> None:
        """Of all models on a mesh, the one that runs must be the one that waits for the other ranks."""
        vars(self.root)[_ATTRIBUTE] = self
        if self.runtime is not None:
            meshes = {p.device_mesh for p in self.applied.names if isinstance(p, DTensor)}
            later = require_all_ranks_without_model(self.rank_group.group, self.options.device, self.runtime.timeout)
            give_whole_semantics(meshes, self.runtime.require_all_ranks, later)

    @contextmanager
    def step(self, training: bool) -> Iterator[None]:
        """Surrounds a step method."""
        if self.runtime is None:
            with self.not_direct():
                yield
            return
        if training and self.buffers is not None:
            self.buffers.before_training_step()
        # With no blocks the user wants to read weights anywhere.
        no_blocks = self.options.settings.blocks is not None and not self.applied.plan.blocks
        with self.runtime.step(training=training, gather_first=no_blocks):
            yield

    @contextmanager
    def not_direct(self) -> Iterator[None]:
        """Surrounds code whose module calls are not direct ones."""
        with Patch(self.direct_calls, "inside", True) if self.direct_calls else nullcontext():
            yield

    def is_intact(self, options: ParallelOptions) -> bool:
        """Whether the model is laid out by `options`, and still has its planned parameters as they were stored."""
        earlier, names = self.applied.plan, parameter_names(self.root)
        if options != self.options or len(names) != len(self.applied.names):
            return False
        for parameter, name in names.items():
            if self.applied.names.get(parameter) != name or parameter.dtype != earlier[name].storage:
                return False
            if parameter.device.type != options.device.type and not options.cpu_offload:
                return False
        return True

    def stores_as(self, plan: Plan) -> bool:
        """A change of `requires_grad` between runs is no reason to lay out anew, unless it changes storage."""
        earlier = self.applied.plan
        return all(row.name in earlier and row.storage == earlier[row.name].storage for row in plan.rows)

    def keep_masters(self) -> None:
        """Before the latest fit's optimizers are dropped."""
        self.applied.seeds.take_from(self.optimizers, self.applied.names)

    @torch.no_grad()
    def restore_masters(self) -> None:
        """Those of an earlier layout give the weights in a new storage dtype, and are seeds again if that is narrow."""
        masters, seeds = _MASTERS.pop(self.root, {}), self.applied.seeds
        for parameter, name in self.applied.names.items():
            if name not in masters or masters[name].shape != parameter.shape:
                continue
            # The weight as it arrived shows what has been edited since.
            arrived = self.applied.plan[name].arrived
            exact = exact_values(seeds.value_of(name, parameter), masters[name], arrived).to(parameter.device)
            if parameter.dtype != arrived:
                local(parameter).copy_(exact)
            if parameter.dtype.itemsize < 4:
                seeds.keep(name, parameter, like(parameter, exact))

    def release(self) -> dict[Tensor, Tensor]:
        """Make the model an ordinary one again, whole on every rank's CPU if it was sharded.

        Returns the new parameter for each old one.
        """
        self.keep_masters()
        _MASTERS[self.root] = self.applied.seeds.whole()
        del vars(self.root)[_ATTRIBUTE]
        remove_overrides(self.root)
        disown_gates(self.root)
        self.patches.close()
        now: dict[Tensor, Tensor] = {}

        def gathered(shard: Tensor) -> nn.Parameter:
            now[shard] = parameter = nn.Parameter(whole(shard).cpu(), requires_grad=shard.requires_grad)
            carry_over(shard, parameter)
            return parameter

        if self.runtime is not None:
            self.runtime.release(gathered)
            redirect_attributes(self.root.modules(), now)
            self.root.cpu()
        return {**{old: now.get(new, new) for old, new in self.replaced.items()}, **now}
