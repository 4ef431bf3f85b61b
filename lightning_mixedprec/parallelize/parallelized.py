"""A model that has been laid out. The record stays with the model, which a later Trainer may take over."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mixedprec.compat.bitsandbytes import restore_whole
from lightning_mixedprec.compat.modules import is_compiled_module, parameter_table
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.dtensors import like, local, whole_on_cpu
from lightning_mixedprec.core.names import first_paths, parameter_names
from lightning_mixedprec.core.overrides import remove_overrides
from lightning_mixedprec.core.packing import PACKING
from lightning_mixedprec.core.self_check import FirstBatches
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp.parameter_class import as_noted_class
from lightning_mixedprec.fsdp.rank_agreement import require_all_ranks_without_model
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.fsdp.shard_tensor import UNSHARDERS, require_all_ranks
from lightning_mixedprec.parallelize.buffers import BufferSync
from lightning_mixedprec.parallelize.cuda_graphs import GraphSteps
from lightning_mixedprec.parallelize.options import ParallelOptions
from lightning_mixedprec.parallelize.rebind import current, redirect_optimizer, redirect_references, supersede
from lightning_mixedprec.parallelize.recomputer import Recomputer
from lightning_mixedprec.parallelize.splitting import Splitting
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.precision.cast_check import CastCheck
from lightning_mixedprec.precision.direct_calls import DirectCalls, forget_direct_calls
from lightning_mixedprec.precision.fp8 import Fp8
from lightning_mixedprec.precision.master_seeds import AppliedPlan, exact_values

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
    runtime: Runtime | None = None  # where it is sharded
    buffers: BufferSync | None = None  # likewise
    direct_calls: DirectCalls | None = None  # where it is not
    splitting: Splitting | None = None  # under expert or context parallelism
    graphs: GraphSteps | None = None  # where blocks run as CUDA graphs
    steered: Recomputer | None = None  # under a memory budget
    patches: ExitStack = field(default_factory=ExitStack)
    optimizers: list[Optimizer] = field(default_factory=list)  # of the latest fit
    in_run: bool = False  # from the strategy's set-up to its teardown

    @staticmethod
    def of(root: nn.Module) -> "Parallelized | None":
        return vars(root).get(_ATTRIBUTE)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model starts afresh."""
        return type(None), ()

    def attach(self) -> None:
        """Of all sharded models, the one that runs must be the one that waits for the other ranks."""
        vars(self.root)[_ATTRIBUTE] = self
        if self.buffers is not None:
            self.buffers.begin_run()
        if self.runtime is not None:
            later = require_all_ranks_without_model(self.rank_group.group, self.options.device, self.runtime.timeout)
            require_all_ranks.use(self.runtime.require_all_ranks, later)
            UNSHARDERS[self] = Parallelized._release_to_resize

    @contextmanager
    def step(self, training: bool) -> Iterator[None]:
        """Surrounds a step method."""
        if not training:
            with self._step(training):
                yield
            return
        with self.first_batches.training_step(), self._step(training), self._cast_check():
            yield

    @cached_property
    def first_batches(self) -> FirstBatches:
        return FirstBatches({id(module): path for module, path in first_paths(self.root).items()})

    def _cast_check(self) -> AbstractContextManager[Any]:
        if self.runtime is None or not self.first_batches.is_due("casts", 1):
            return nullcontext()
        narrowed = {
            row.compute
            for row in self.applied.plan.parameters
            if row.compute.itemsize < (row.arrived if row.lowered else row.storage).itemsize
        }
        is_compiled = any(map(is_compiled_module, self.root.modules()))  # it would be compiled twice
        return CastCheck(narrowed) if narrowed and not is_compiled else nullcontext()

    @contextmanager
    def _step(self, training: bool) -> Iterator[None]:
        if self.runtime is None:
            graphs = self.graphs.training_step(self.applied.names) if training and self.graphs else nullcontext()
            with self.not_direct(), graphs:
                yield
            return
        if training and self.buffers is not None:
            self.buffers.share_if_due(training=True)
        # With no blocks the user wants to read weights anywhere.
        no_blocks = self.options.settings.blocks is not None and not self.applied.plan.blocks
        with self.runtime.step(training=training, gather_first=no_blocks):
            yield
        if training and self.buffers is not None:
            automatic = getattr(self.root, "automatic_optimization", True)
            self.buffers.after_training_step(synced=automatic and not self.runtime.is_accumulating)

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

    def release(self) -> None:
        """Make the model an ordinary one again, whole on every rank's CPU if it was sharded."""
        if Parallelized.of(self.root) is not self:
            return
        self.keep_masters()
        names = parameter_names(self.root)
        unchanged = {name for parameter, name in self.applied.names.items() if names.get(parameter) == name}
        _MASTERS[self.root] = {name: seed for name, seed in self.applied.seeds.whole().items() if name in unchanged}
        del vars(self.root)[_ATTRIBUTE]
        remove_overrides(self.root)
        forget_direct_calls(self.root)
        self.patches.close()
        if self.runtime is not None:
            UNSHARDERS.pop(self, None)
            self._gather_parameters(self.runtime)
            restore_whole(self.root)
            self.root.cpu()

    def _gather_parameters(self, runtime: Runtime) -> None:
        # FSDP2 would put its own parameters back over any that the user has assigned, tied or deleted since.
        tables = {module: dict(parameter_table(module)) for module in self.root.modules()}
        gathered: dict[Tensor, nn.Parameter] = {}
        rows = {shard: self.applied.plan[name] for shard, name in self.applied.names.items()}

        def gather(shard: Tensor) -> nn.Parameter:
            value, packing = whole_on_cpu(shard), vars(shard).pop(PACKING, None)
            if (row := rows.get(shard)) and row.lowered and value.dtype != row.arrived:  # it has thawed
                master = _MASTERS[self.root].pop(row.name, None)
                value = (value if master is None else exact_values(value, master, value.dtype)).to(row.arrived)
            gathered[shard] = as_noted_class(packing.unpack(value, copy=True) if packing else value, shard)
            return gathered[shard]

        runtime.release(gather)
        for shard, parameter in gathered.items():
            supersede(shard, parameter)
            if issubclass(type(parameter), nn.Parameter):
                vars(parameter).pop("_is_param", None)  # a shard's mark
        for module, table in tables.items():
            for name in parameter_table(module).keys() - table.keys():
                del parameter_table(module)[name]
            for name, held in table.items():
                setattr(module, name, None if held is None else current(held))
        redirect_references(self.root)
        held_optimizers = [
            value for module in tables for value in vars(module).values() if isinstance(value, Optimizer)
        ]
        for optimizer in held_optimizers:
            redirect_optimizer(optimizer)

    def _release_to_resize(self, shard: Tensor) -> bool:
        if self.runtime is None or shard not in self.applied.names:
            return False
        name = self.applied.names[shard]
        if self.in_run:
            raise RuntimeError(
                f"{name} was resized during a run, but its shards have a fixed size. Resize it in __init__, setup or "
                "configure_model, or between two runs of the Trainer."
            )
        self.runtime.require_all_ranks(f"resized {name}")
        self.release()
        return True
