"""A model sharded by `fully_shard`, driven from outside: the root is gathered and reduced with no call to `forward`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from lightning_mixedprec.compat.autograd import held_by_torch, leaves_not_taken_by_hand, unobserved
from lightning_mixedprec.compat.fsdp2 import fsdp_version, groups_of
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.compat.versions import require, require_overrides
from lightning_mixedprec.core.dtypes import widest
from lightning_mixedprec.core.names import first_paths, lineage, modules_by_path, parameter_names, some
from lightning_mixedprec.fsdp.error_advice import SHARD_IN_LOSS
from lightning_mixedprec.fsdp.gathered_value import GatheredValue
from lightning_mixedprec.fsdp.param import PlannedParam
from lightning_mixedprec.fsdp.param_group import PlannedGroup
from lightning_mixedprec.fsdp.reduction import Reduction
from lightning_mixedprec.fsdp.shard_edits import ShardEdits, list_of
from lightning_mixedprec.fsdp.step_state import StepState
from lightning_mixedprec.planning.plan import Plan

_MANAGED = "_is_fsdp_managed_module"


class ShardedModel:
    """All the FSDP2 groups of one model. It knows how to move them, and not when."""

    def __init__(self, root: nn.Module, plan: Plan, state: StepState) -> None:
        self._root_module, self._root = root, root._get_fsdp_state()  # type: ignore[operator]
        self._root_checked = False
        self._generating = [module for module in root.modules() if hasattr(type(module), "generate")]

        modules = modules_by_path(root)
        first = first_paths(root)
        sharded = {path: m for path, m in modules.items() if path and isinstance(m, FSDPModule) and first[m] == path}
        # Each block's module, and the path of the list that holds it, or None inside another block.
        self.blocks: dict[str, tuple[Any, str | None]] = {}
        for path, module in sharded.items():
            nested = not sharded.keys().isdisjoint(lineage(path)[:-1])
            self.blocks[path] = module, None if nested else list_of(path, modules)
        names = parameter_names(root)
        self.groups: list[PlannedGroup] = []
        states = {"": self._root, **{path: module._get_fsdp_state() for path, (module, _) in self.blocks.items()}}
        # First, because Lightning's teardown after the error would trip over groups that are half set up.
        _check_internals(self._root, [group for each in states.values() for group in groups_of(each)])
        for path, each in states.items():
            for group in groups_of(each):
                group.__class__ = PlannedGroup
                group.state, group.path, group.index = state, path, len(self.groups)
                self.groups.append(group)
                for p in group.fsdp_params:
                    p.__class__ = PlannedParam
                    p.group, p.name = group, names[p.sharded_param]
                    p.compute_dtype = plan[p.name].compute
        self._state, self.params = state, [p for group in self.groups for p in group.fsdp_params]
        self._root_groups = [group for group in self.groups if not group.path]
        self._root._lazy_init()
        require(self._root._comm_ctx, "all_gather_state")
        rows = plan.groups
        for group in self.groups:
            reduce = widest(row.reduce for row in rows[plan[group.fsdp_params[0].name].group or ""])
            group.reduction = Reduction(group._reduce_scatter_comm, group.path, reduce, plan.exchanges)
            group.modules[0].set_custom_reduce_scatter(group.reduction)  # type: ignore[operator]
        self.edits = ShardEdits(self._root, self.groups)
        for group in self.groups:
            group.edits = self.edits
        fsdp_version.start(root)
        # A call of the root is a call like any other. FSDP2's hooks would gather before it, and copy its containers.
        self._root._pre_forward_hook_handle.remove()
        self._root._post_forward_hook_handle.remove()
        self._hold_final_callback()

    def _hold_final_callback(self) -> None:
        # FSDP2 would queue it on whichever backward pass reaches a block first, be that a nested one or the user's.
        self._root._state_ctx.post_backward_final_callback_queued = True
        # Nor may a block take itself for the root, which waits for the compute stream and so ends prefetching.
        self._root._state_ctx.iter_forward_root = self._root

    @property
    def root_owners(self) -> set[nn.Module]:
        infos = [p._module_info for group in self._root_groups for p in group.fsdp_params]
        return {module for info in infos for module in (info.module, *info.shared_modules)}

    def gather_root(self) -> None:
        with unobserved():
            self.edits.wait()
            for group in self._root_groups:
                group.discard_if_stale()
                group.gather()
                group.watch_gradients()
        if not self._root_checked:
            for group in self._root_groups:
                group.check_gathered()
            self._root_checked = True

    def register_root_copies(self) -> bool:
        """This also passes on changes to `requires_grad`. False if the root needs gathering."""
        for group in self._root_groups:
            if not group.is_unsharded or group.is_stale:
                return False
            group.register_copies()
        return True

    def register_shards(self) -> None:
        """The modules get their shards back, but what is gathered stays for the backward pass to come."""
        self._free_last_gather()
        for group in self.groups:
            group.wait_for_uploads()
            group.register_shards()

    def reset(self) -> None:
        """End whatever pass was under way. Gradients that wait for a later reduction stay."""
        self._free_last_gather()
        self.reset_training_state()
        for group in self.groups:
            group._training_state = TrainingState.IDLE
        self._wait_for_reductions()

    def _wait_for_reductions(self) -> None:
        for group in self.groups:
            group.discard_prefetch()
        try:
            fsdp_version.wait_for_reductions(self._root_module)
        finally:
            self._hold_final_callback()

    def free_copies(self) -> None:
        for group in self.groups:
            group.wait_for_uploads()
            group.free()

    def reset_training_state(self) -> None:
        for state in self._root._state_ctx.all_states:
            state._training_state = TrainingState.IDLE

    @property
    def is_sharded(self) -> bool:
        return all(map(attrgetter("is_sharded"), self.groups))

    @property
    def holds_gradients(self) -> bool:
        return any(group.holds_gradients for group in self.groups)

    @property
    def holds_back_gradients(self) -> bool:
        return bool(self.groups) and not self.groups[0].reduce_grads

    def drop_unreduced_gradients(self) -> None:
        fsdp_version.set_gradients({p: None for p in self.params if p.has_copy})

    def _free_last_gather(self) -> None:
        context = self._root._comm_ctx
        if context.all_gather_state is not None:
            context.all_gather_copy_in_stream.wait_event(context.all_gather_state.event)
            context.all_gather_state = None

    def without_working_copies(self, output: Any) -> Any:
        """`output` with copies of any views of gathered weights, whose memory is about to be freed."""
        gathered = [
            t.untyped_storage()
            for group in (*self._root_groups, *self._state.held)
            for p in group.fsdp_params
            for t in p.all_gather_outputs
        ]

        def detached(tensor: Tensor) -> Tensor:
            is_copy = type(tensor) in (Tensor, nn.Parameter, GatheredValue) or "_slot" in vars(tensor)
            plain = is_copy and tensor.layout == torch.strided
            return tensor.clone() if plain and tensor.untyped_storage() in gathered else tensor

        return map_tensors(detached, output)

    def _slot_of(self, parameter: Tensor) -> PlannedParam | None:
        return next((p for p in self.params if p.sharded_param is parameter), None)

    def name_of(self, parameter: Tensor) -> str:
        slot = self._slot_of(parameter)
        return "one that is not sharded" if slot is None else slot.name

    def working_copy(self, parameter: Tensor) -> Tensor:
        slot = self._slot_of(parameter)
        return slot.working_copy if slot is not None and slot.has_copy else parameter

    def begin_backward(self, reduce: bool) -> None:
        """The root must be gathered."""
        if reduce == self.holds_back_gradients:
            self._root_module.set_requires_gradient_sync(reduce)  # type: ignore[operator]
        for group in self.groups:
            if group.is_unsharded:
                group.register_copies()
        for group in self._root_groups:
            group.pre_backward(False)
        order = self._root._comm_ctx.post_forward_order
        if order and order[-1].is_sharded:  # as FSDP2's root would, overlap the last block's gather with the head
            PlannedGroup._prefetch_unshard(order[-1], "backward")

    def finalize_backward(self) -> None:
        for state in self._root._state_ctx.all_states:
            for group in groups_of(state):
                # A block recomputed twice by reentrant checkpointing has gained gradients since it was reduced.
                if group._training_state is not TrainingState.POST_BACKWARD or group.holds_gradients:
                    group.post_backward()
        self._free_last_gather()
        self._wait_for_reductions()
        self.reset_training_state()

    def refuse_shards_in_graph(self, loss: Tensor) -> None:
        """Their gradients would pass FSDP2 by. Only a shard that something in C++ holds can be in a graph."""
        with unobserved():
            suspects = {id(shard) for shard in held_by_torch([p.sharded_param for p in self.params])}
        if suspects and (names := [self.name_of(t) for t in leaves_not_taken_by_hand(loss) if id(t) in suspects]):
            raise RuntimeError(f"{SHARD_IN_LOSS}\nThe weight is {some(sorted(names))}.")

    def set_synced_generation(self, synced: bool) -> None:
        """transformers keeps ranks in step during `generate` by all-reduces of its own wherever it finds this flag."""
        for module in self._generating:
            if _MANAGED in vars(module):
                vars(module)[_MANAGED] = synced

    def release(self, whole: Callable[[Tensor], nn.Parameter]) -> None:
        """Undo `fully_shard`, putting `whole(shard)` in the place of each shard."""
        for group in self.groups:
            for p in group.fsdp_params:
                FSDPParam._setattr_on_modules(p, whole(p.sharded_param))
                p._post_load_hook_handle.remove()
            for handle in (
                *group._module_to_pre_save_state_dict_hook_handle.values(),
                *group._module_to_pre_load_state_dict_hook_handle.values(),
            ):
                handle.remove()
        for module in self._root_module.modules():
            forget_sharding(module)


def _check_internals(root: Any, groups: list[PlannedGroup]) -> None:
    """The methods that we override and the fields that we set. `root` is the root's FSDP2 state."""
    require_overrides(PlannedGroup)
    require_overrides(PlannedParam)
    require(root, "_training_state")
    require(root._state_ctx, "post_backward_final_callback_queued", "iter_forward_root")
    for group in groups[:1]:
        require(group, "_training_state", "_sharded_state", "_all_gather_result")
        require(group.fsdp_params[0], "sharded_state")


def unsharded_class(module: nn.Module) -> Any:
    """The class that `module` had before `fully_shard`."""
    if not isinstance(module, FSDPModule):
        return type(module)
    return next(base for base in type(module).__bases__ if not issubclass(base, FSDPModule))


def forget_sharding(module: nn.Module) -> None:
    if isinstance(module, FSDPModule):
        module.__class__ = unsharded_class(module)
        _module_state_mapping.pop(module, None)
    for key in (STATE_KEY, REGISTRY_KEY, _MANAGED, "_fsdp_use_orig_params"):
        vars(module).pop(key, None)


def hide_from_transformers(module: nn.Module) -> None:
    vars(module).pop(_MANAGED, None)
