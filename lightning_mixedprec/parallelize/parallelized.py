"""A plan applied to a model. It stays with the model, which a later Trainer may take over."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.launchers import report_device
from lightning_mixedprec.compat.modules import carry_over
from lightning_mixedprec.core.dtensors import whole
from lightning_mixedprec.core.names import parameter_names
from lightning_mixedprec.core.overrides import remove_overrides
from lightning_mixedprec.distributed.mesh import Meshes
from lightning_mixedprec.fsdp.dtensor_patches import give_whole_semantics, set_apart
from lightning_mixedprec.fsdp.forward_hooks import install_session_gates
from lightning_mixedprec.fsdp.module_methods import install_exits
from lightning_mixedprec.fsdp.rank_agreement import meet_without_model
from lightning_mixedprec.fsdp.runtime import Session
from lightning_mixedprec.parallelize.activation_checkpointing import apply_activation_checkpointing, checkpoint_targets
from lightning_mixedprec.parallelize.buffers import BufferSync, move_buffers, move_other_state
from lightning_mixedprec.parallelize.compile import apply_compile, share_compiled_code
from lightning_mixedprec.parallelize.expert_parallel import install_expert_averaging
from lightning_mixedprec.parallelize.prefetch import apply_prefetch
from lightning_mixedprec.parallelize.rebind import redirect_attributes
from lightning_mixedprec.parallelize.shard import Placed, blank_names, check_same_model, place_whole, shard
from lightning_mixedprec.parallelize.user_layout import NO_LAYOUT, OwnLayout
from lightning_mixedprec.planning.fp8 import Fp8Settings
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.settings import Settings
from lightning_mixedprec.precision.direct_calls import DirectCalls, disown_gates, install_autocast_gates
from lightning_mixedprec.precision.fp8 import Fp8
from lightning_mixedprec.precision.regions import install_regions
from lightning_mixedprec.precision.storage import harvest_seeds, store_buffers
from lightning_mixedprec.weights.materialize import fill_blanks

_ATTRIBUTE = "_mixedprec_applied"
# A released model's masters, whole and on the CPU, wait here for its next layout. The model itself stays ordinary.
_MASTERS: WeakKeyDictionary[nn.Module, dict[str, Tensor]] = WeakKeyDictionary()


def take_masters(root: nn.Module) -> dict[str, Tensor]:
    return _MASTERS.pop(root, {})


@dataclass(frozen=True)
class Recipe:
    """All that decides how a model is laid out. Runs with equal recipes share one layout."""

    precision: str
    settings: Settings
    activation_checkpointing: bool | Matcher
    compile_blocks: dict[str, Any] | None
    reshard_after_forward: bool | int
    cpu_offload: bool
    meshes: Meshes | None
    device: torch.device
    prefetch: int = 0
    fp8: Fp8Settings | None = None
    own: OwnLayout = NO_LAYOUT


class Applied:
    def __init__(
        self, root: nn.Module, plan: Plan, recipe: Recipe, side_group: dist.ProcessGroup | None, fp8: Fp8
    ) -> None:
        self.root, self.plan, self.recipe, self.fp8 = root, plan, recipe, fp8
        self.session: Session | None = None
        self.direct_calls: DirectCalls | None = None
        self.buffers: BufferSync | None = None
        self.optimizers: list[Optimizer] = []  # of the latest fit
        self._side_group = side_group
        self._undo: list[Callable[[], Any]] = []
        device, meshes = recipe.device, recipe.meshes

        if side_group is not None:
            check_same_model(plan, side_group)
        checkpointed = checkpoint_targets(root, plan, recipe.activation_checkpointing)
        remove_overrides(root)
        disown_gates(root)
        fp8.install(root, plan)
        install_expert_averaging(root, recipe.own, meshes)
        install_regions(root, plan, device.type)
        if recipe.compile_blocks is not None:
            apply_compile(root, plan, recipe.compile_blocks)
        apply_activation_checkpointing(checkpointed, fp8.checkpoint)

        placed = Placed(blank=blank_names(root, side_group))
        store_buffers(root, plan)
        move_buffers(root, device)
        if meshes is None:
            place_whole(root, plan, device, placed)
        else:
            options = {"reshard_after_forward": recipe.reshard_after_forward, "cpu_offload": recipe.cpu_offload}
            ours = replace(meshes, data=set_apart(meshes.data))
            shard(root, plan, ours, device, placed, own=recipe.own, **options)  # type: ignore[arg-type]
            apply_prefetch(root, plan, recipe.prefetch)
        self.replaced, self.seeds = placed.replaced, placed.seeds
        redirect_attributes(root.modules(), self.replaced)
        fill_blanks(root, plan, device, placed.blank, self.seeds, side_group, self.replaced)
        move_other_state(root, device)
        report_device(root, device)

        if meshes is None:
            self.direct_calls = install_autocast_gates(root, plan)
        else:
            self.buffers = BufferSync(root)
            self.buffers.at_start()
            self.session = Session(root, plan, device, side_group)
            recipe.own.finish(root)
            self._undo = [handle.remove for handle in install_session_gates(root, plan, self.session)]
            self._undo += install_exits(root, self.session)
        if recipe.compile_blocks is not None:
            share_compiled_code(root, plan)
        self.names = parameter_names(root)
        vars(root)[_ATTRIBUTE] = self
        self.claim_meshes()

    def claim_meshes(self) -> None:
        """Of all models on a mesh, the one that runs must be the one that meets the other ranks."""
        if self.session is not None:
            meshes = {p.device_mesh for p in self.names if isinstance(p, DTensor)}
            later = meet_without_model(self._side_group, self.recipe.device, self.session.patience)
            give_whole_semantics(meshes, self.session.meet, later)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model starts afresh."""
        return type(None), ()

    @staticmethod
    def of(root: nn.Module) -> "Applied | None":
        return vars(root).get(_ATTRIBUTE)

    def current_plan(self) -> Plan:
        trainable = {name for parameter, name in self.names.items() if parameter.requires_grad}
        if trainable != {row.name for row in self.plan.rows if row.trainable}:
            self.plan = self.plan.with_trainable(trainable)
        return self.plan

    @contextmanager
    def step(self, training: bool) -> Iterator[None]:
        """Surrounds a step method."""
        if self.session is None:
            with self.not_direct():
                yield
            return
        if training and self.buffers is not None:
            self.buffers.before_training_step()
        # With no blocks the user wants to read weights anywhere.
        no_blocks = self.recipe.settings.blocks is not None and not self.plan.blocks
        with self.session.step(training=training, gather_first=no_blocks):
            yield

    @contextmanager
    def not_direct(self) -> Iterator[None]:
        """Surrounds code whose module calls are not direct ones."""
        calls = self.direct_calls
        outer = calls and calls.inside
        if calls:
            calls.inside = True
        try:
            yield
        finally:
            if calls:
                calls.inside = bool(outer)

    def is_intact(self) -> bool:
        """Whether the model still has the parameters that were planned, as they were stored."""
        names = parameter_names(self.root)
        on_device = self.recipe.cpu_offload or all(p.device.type == self.recipe.device.type for p in names)
        same = len(names) == len(self.names) and all(self.names.get(p) == name for p, name in names.items())
        return same and on_device and all(p.dtype == self.plan[name].storage for p, name in names.items())

    def release(self) -> dict[Tensor, Tensor]:
        """Make the model an ordinary one again, whole on every rank's CPU if it was sharded.

        Returns the new parameter for each old one.
        """
        harvest_seeds(self.seeds, self.names, self.optimizers)
        _MASTERS[self.root] = {name: whole(seed).cpu() for name, seed in self.seeds.items()}
        del vars(self.root)[_ATTRIBUTE]
        remove_overrides(self.root)
        disown_gates(self.root)
        for undo in self._undo:
            undo()
        now: dict[Tensor, Tensor] = {}

        def gathered(shard: Tensor) -> nn.Parameter:
            now[shard] = parameter = nn.Parameter(whole(shard).cpu(), requires_grad=shard.requires_grad)
            carry_over(shard, parameter)
            return parameter

        if self.session is not None:
            self.session.model.release(gathered)
            redirect_attributes(self.root.modules(), now)
            self.root.cpu()
        return {**{old: now.get(new, new) for old, new in self.replaced.items()}, **now}
