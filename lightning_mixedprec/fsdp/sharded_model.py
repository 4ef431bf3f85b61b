"""A model sharded by `fully_shard`, driven from outside: the root is gathered and reduced with no call to `forward`."""

import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.fsdp2 import FSDP2, groups_of
from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.compat.versions import require
from lightning_mixedprec.core.dtypes import widest
from lightning_mixedprec.core.names import first_paths, lineage, modules_by_path, parameter_names
from lightning_mixedprec.fsdp.checks import CheckedReduction, check_gathered, check_internals
from lightning_mixedprec.fsdp.early_norm import EarlyNorm
from lightning_mixedprec.fsdp.param import PlannedParam
from lightning_mixedprec.fsdp.param_group import PlannedGroup
from lightning_mixedprec.fsdp.shard_edits import ShardEdits, list_of
from lightning_mixedprec.planning.plan import Plan


class Block:
    """One module that has its own FSDP2 state, with FSDP2's forward hooks taken off."""

    def __init__(self, module: nn.Module, model: "ShardedModel", in_list: str | None) -> None:
        self.module, self._state = module, module._get_fsdp_state()  # type: ignore[operator]
        self._model, self._in_list, self._groups = model, in_list, groups_of(self._state)
        self._checked = False
        self._state._pre_forward_hook_handle.remove()
        self._state._post_forward_hook_handle.remove()

    @property
    def idle(self) -> bool:
        return self._state._training_state is TrainingState.IDLE

    # A function mode, such as `full_precision`, must not see FSDP2's own tensor operations.
    def before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        with torch._C.DisableTorchFunction():
            if not self._model.in_backward:
                self._model.edits.before_forward(self._groups, self._in_list)
            args, kwargs = self._state._pre_forward(self.module, args, kwargs)
        if not self._checked:
            check_gathered(self._groups)
            self._checked = True
        return args, kwargs

    def after_forward(self, output: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return self._state._post_forward(self.module, None, output)


class ShardedModel:
    """All the groups of one model. `on_collective` hears of each gather and reduction before it starts."""

    def __init__(self, root: nn.Module, plan: Plan, in_step_code: Callable[[], bool]) -> None:
        self.on_collective: Callable[[int], None] | None = None
        self.training = self.failed = self.in_own_backward = self.finishing = self.in_foreign_backward = False
        self.in_session, self.reduces_foreign_gradients = False, True
        self.last_collective = "none"
        self.early_norm = EarlyNorm()
        self._signature = 0
        self._unused: dict[Tensor, weakref.ref[Tensor] | None] = {}
        self._root_module, self._root = root, root._get_fsdp_state()  # type: ignore[operator]
        self._root_hooked: set[PlannedParam] = set()

        self._reducing = True
        self._root_checked = False

        modules = modules_by_path(root)
        sharded = {path: m for m, path in first_paths(root).items() if path and isinstance(m, FSDPModule)}
        self.blocks: dict[str, Block] = {}
        for path, module in sharded.items():
            nested = not sharded.keys().isdisjoint(lineage(path)[:-1])
            self.blocks[path] = Block(module, self, None if nested else list_of(path, modules))
        names = parameter_names(root)
        self.groups: list[PlannedGroup] = []
        for path, state in [("", self._root), *((path, block._state) for path, block in self.blocks.items())]:
            for group in groups_of(state):
                group.__class__ = PlannedGroup
                group.model, group.path, group.index = self, path, len(self.groups)
                self.groups.append(group)
                for p in group.fsdp_params:
                    p.__class__ = PlannedParam
                    p.row, p.in_step_code = plan[names[p.sharded_param]], in_step_code
        self._root_groups = [group for group in self.groups if not group.path]
        check_internals(self._root, self.groups)
        self._root._lazy_init()
        require(self._root._comm_ctx, "all_gather_state")
        rows = plan.groups
        for group in self.groups:
            reduce = widest(row.reduce for row in rows[group.fsdp_params[0].row.group or ""])
            group.modules[0].set_custom_reduce_scatter(CheckedReduction(group, reduce))  # type: ignore[operator]
        self.edits = ShardEdits(self._root, self.groups)
        FSDP2.start(root)
        self._hold_final_callback()

    def _hold_final_callback(self) -> None:
        # FSDP2 would queue it on whichever backward pass reaches a block first, be that a nested or a foreign one.
        self._root._state_ctx.post_backward_final_callback_queued = True
        # Nor may a block take itself for the root, which waits for the compute stream and so ends prefetching.
        self._root._state_ctx.iter_forward_root = self._root

    @property
    def in_backward(self) -> bool:
        return self.in_own_backward or self.in_foreign_backward

    @property
    def root_owners(self) -> set[nn.Module]:
        infos = [p._module_info for group in self._root_groups for p in group.fsdp_params]
        return {module for info in infos for module in (info.module, *info.shared_modules)}

    def announce(self, group: PlannedGroup, reducing: bool) -> None:
        code = 2 * group.index + reducing
        self.last_collective = self.describe(code)
        if self.training:
            self._signature = zlib.crc32(code.to_bytes(4, "little"), self._signature)
        if self.on_collective is not None:
            self.on_collective(code)

    def describe(self, code: int) -> str:
        return f"{'reducing' if code % 2 else 'gathering'} {self.groups[code // 2].path or 'the root group'}"

    def serve(self, code: int) -> None:
        self.groups[code // 2].serve()

    def take_signature(self) -> int:
        signature, self._signature = self._signature, 0
        return signature

    def note_use(self, parameter: Tensor, used: bool) -> None:
        if used:
            self._unused.pop(parameter, None)
        elif parameter.grad is None:
            self._unused[parameter] = None

    def take_unused(self, parameters: Sequence[Tensor]) -> set[Tensor]:
        # A gradient that user code has put in place of ours counts as used.
        filled = {p: self._unused.pop(p) for p in parameters if p in self._unused} if self._unused else {}
        return {p for p, gradient in filled.items() if gradient is not None and gradient() is p.grad}

    def gather_root(self) -> None:
        with torch._C.DisableTorchFunction():
            self.edits.wait()
            for group in self._root_groups:
                with group.use_training_state(TrainingState.FORWARD):
                    group.pre_forward(self._root_module, (), {})
                self._watch_for_foreign_backward(group)
        if not self._root_checked:
            check_gathered(self._root_groups)
            self._root_checked = True

    def sync_root(self) -> bool:
        """Pass on changes to `requires_grad`. False if the root needs gathering."""
        for group in self._root_groups:
            if not group.is_unsharded:
                return False
            group.show()
        return True

    def hide(self) -> None:
        """Show the shards, but keep what is gathered for the backward pass to come."""
        self._free_last_gather()
        for group in self.groups:
            group.wait_for_uploads()
            group.hide()

    def rest(self) -> None:
        """Reshard every group. Gradients that wait for a later reduction stay."""
        self._free_last_gather()
        self._idle()
        self.in_foreign_backward = False
        for group in self.groups:
            group.pinned, group._training_state = False, TrainingState.IDLE
        self._wait_for_reductions()
        self._reshard()

    def _wait_for_reductions(self) -> None:
        for group in self.groups:
            group.discard_prefetch()
        try:
            FSDP2.wait_for_reductions(self._root_module)
        finally:
            self._hold_final_callback()

    def _reshard(self) -> None:
        for group in self.groups:
            group.wait_for_uploads()
            group._to_sharded()

    def _idle(self) -> None:
        for state in self._root._state_ctx.all_states:
            state._training_state = TrainingState.IDLE

    @property
    def at_rest(self) -> bool:
        return all(group.is_sharded for group in self.groups)

    @property
    def holds_back_gradients(self) -> bool:
        return not self._reducing

    def drop_unreduced_gradients(self) -> None:
        for p in (p for group in self.groups for p in group.fsdp_params if p.has_copy):
            FSDP2.set_gradient(p, None)

    def _free_last_gather(self) -> None:
        context = self._root._comm_ctx
        if context.all_gather_state is not None:
            context.all_gather_copy_in_stream.wait_event(context.all_gather_state.event)
            context.all_gather_state = None

    def without_working_copies(self, output: Any) -> Any:
        """`output` with copies of any views of the root's weights, whose memory is about to be freed."""
        gathered = [
            t.untyped_storage() for group in self._root_groups for p in group.fsdp_params for t in p.all_gather_outputs
        ]

        def detached(tensor: Tensor) -> Tensor:
            plain = not isinstance(tensor, DTensor) and tensor.layout == torch.strided
            return tensor.clone() if plain and tensor.untyped_storage() in gathered else tensor

        return map_tensors(detached, output)

    def working_copy(self, parameter: Tensor) -> Tensor:
        slots = (p for group in self.groups for p in group.fsdp_params if p.sharded_param is parameter and p.has_copy)
        return next((p._unsharded_param for p in slots), parameter)

    @contextmanager
    def backward(self, reduce: bool) -> Iterator[None]:
        """Surrounds the plugin's backward pass. The root must be gathered."""
        if reduce != self._reducing:
            self._root_module.set_requires_gradient_sync(reduce)  # type: ignore[operator]
            self._reducing = reduce
        for group in self.groups:
            if group.is_unsharded:
                group.show()
        order = self._root._comm_ctx.post_forward_order
        self.in_own_backward = True
        try:
            for group in self._root_groups:
                group.pre_backward(False)
            if order and order[-1].is_sharded:  # as FSDP2's root would, overlap the last block's gather with the head
                PlannedGroup._prefetch_unshard(order[-1], "backward")
            yield
            for group in self.groups:
                group.pinned = False
            self._finish()
        finally:
            self.in_own_backward = False
        self._reshard()

    def _finish(self) -> None:
        self.finishing = True
        try:
            for state in self._root._state_ctx.all_states:
                for group in groups_of(state):
                    # A block recomputed twice by reentrant checkpointing has gained gradients since it was reduced.
                    if group._training_state is not TrainingState.POST_BACKWARD or group.holds_gradients:
                        group.post_backward()
        finally:
            self.finishing = False
        self._free_last_gather()
        self._wait_for_reductions()
        self._idle()
        for parameter, gradient in self._unused.items():
            if gradient is None and parameter.grad is not None:
                self._unused[parameter] = weakref.ref(parameter.grad)

    def _watch_for_foreign_backward(self, group: PlannedGroup) -> None:
        for p in group.fsdp_params:
            if p not in self._root_hooked and p._unsharded_param.requires_grad:
                self._root_hooked.add(p)
                # Weakly, because the collector cannot see through a tensor's hooks.
                p._unsharded_param.register_post_accumulate_grad_hook(partial(_note_backward, weakref.ref(self)))

    def note_foreign_backward(self) -> None:
        if not self.in_own_backward and not self.in_foreign_backward:
            self.in_foreign_backward = True
            Variable._execution_engine.queue_callback(self._end_foreign_backward)

    def _end_foreign_backward(self) -> None:
        """A plain `loss.backward()` leaves gradients on the working copies, where `zero_grad` would miss them."""
        try:
            holders = any(group.holds_gradients for group in self.groups)
            if holders and not self.reduces_foreign_gradients:
                self.drop_unreduced_gradients()
            elif holders:
                for group in self.groups:
                    group.pinned = group.pinned or group.is_unsharded
                self._finish()
            if not self.in_session:
                self._idle()
                self.hide()
        finally:
            self.in_foreign_backward = False

    def release(self, whole: Callable[[Tensor], nn.Parameter]) -> None:
        """Undo `fully_shard`, putting `whole(shard)` in the place of each shard."""
        self.rest()
        for group in self.groups:
            for p in group.fsdp_params:
                p._setattr_on_modules(whole(p.sharded_param))
                p._post_load_hook_handle.remove()
            for handle in (
                *group._module_to_pre_save_state_dict_hook_handle.values(),
                *group._module_to_pre_load_state_dict_hook_handle.values(),
            ):
                handle.remove()
        for module in self._root_module.modules():
            forget_sharding(module)


def _note_backward(reference: "weakref.ref[ShardedModel]", parameter: Tensor) -> None:
    if (model := reference()) is not None:
        model.note_foreign_backward()


def forget_sharding(module: nn.Module) -> None:
    if isinstance(module, FSDPModule):
        original: Any = next(base for base in type(module).__bases__ if not issubclass(base, FSDPModule))
        module.__class__ = original
        _module_state_mapping.pop(module, None)
    for key in (STATE_KEY, REGISTRY_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        vars(module).pop(key, None)


def set_synced_generation(root: nn.Module, synced: bool) -> None:
    """transformers keeps ranks in step during `generate` by all-reduces of its own wherever it finds this flag."""
    for module in root.modules():
        if hasattr(type(module), "generate") and "_is_fsdp_managed_module" in vars(module):
            vars(module)["_is_fsdp_managed_module"] = synced
