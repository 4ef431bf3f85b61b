"""FSDP2's parameter group, made to follow the plan and to reduce the same parameters on every rank.

Note [One rank]
    In resident mode on one rank, a working copy in the storage dtype is the shard's own memory, and its gradient
    becomes the shard's as it is.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from typing_extensions import override

from lightning_mixedprec.compat.fsdp2 import fsdp_version
from lightning_mixedprec.compat.modules import outside_inference, without_torch_function
from lightning_mixedprec.core.dtypes import holds_exactly
from lightning_mixedprec.fsdp.param import PlannedParam, note_gathered, unsettled, version_of
from lightning_mixedprec.fsdp.reduction import Reduction, refuse_dtype
from lightning_mixedprec.fsdp.shard_edits import ShardEdits
from lightning_mixedprec.fsdp.shard_tensor import REACHED_BY_AUTOGRAD
from lightning_mixedprec.fsdp.step_state import Caller, EarlyNorm, Phase, StepState


class UnusedParameters:
    """The gradients that exist only because this rank had to join a reduction."""

    def __init__(self) -> None:
        self._gradients: dict[Tensor, weakref.ref[Tensor] | None] = {}

    def note(self, used: Iterable[Tensor], unused: Iterable[Tensor]) -> None:
        """Before their reduction."""
        for parameter in used if self._gradients else ():
            self._gradients.pop(parameter, None)
        for parameter in unused:
            if parameter.grad is None:
                self._gradients[parameter] = None

    def after_backward(self) -> None:
        for parameter, gradient in self._gradients.items():
            if gradient is None and parameter.grad is not None:
                self._gradients[parameter] = weakref.ref(parameter.grad)

    def take(self, parameters: Sequence[Tensor]) -> set[Tensor]:
        reached = REACHED_BY_AUTOGRAD.intersection(map(id, parameters)) if REACHED_BY_AUTOGRAD else set()
        REACHED_BY_AUTOGRAD.difference_update(reached)
        if not self._gradients:
            return set()
        filled = {p: self._gradients.pop(p) for p in parameters if p in self._gradients}
        # A gradient that user code has put in place of ours counts as used.
        return {p for p, ours in filled.items() if ours is not None and ours() is p.grad and id(p) not in reached}

    @contextmanager
    def preserved(self) -> Iterator[None]:
        before = dict(self._gradients)
        try:
            yield
        finally:
            self._gradients = before


class GroupSchedule(Protocol):
    """What a group asks of a `Schedule`."""

    ranks_may_differ: bool

    def stays_gathered(self, group: "PlannedGroup") -> bool: ...
    def note_gradient(self, group: "PlannedGroup", copy: Tensor) -> None: ...
    def after_backward_of(self, group: "PlannedGroup") -> None: ...


class PlannedGroup(FSDPParamGroup):
    fsdp_params: list[PlannedParam]  # type: ignore[assignment]
    # What it is handed.
    state: StepState
    schedule: GroupSchedule
    edits: ShardEdits
    early_norm: EarlyNorm
    reduction: Reduction
    unused: UnusedParameters
    announce: Callable[["PlannedGroup", bool], None]  # before each gather, and each reduction (True)
    note_backward: Callable[[], None]  # see Note [A user's backward pass]

    path: str
    index: int
    is_private = False  # no collective of the user's shares its process group
    gathered_version = 0  # of the shards that the working copies are from
    shares_memory = False  # see Note [One rank]
    _held_back = False  # gradients since the last reduction, perhaps on other ranks only
    _shards_registered = False  # on the modules, though the group is gathered
    _copied_out: Any = None  # the event after which a gather in the background is complete

    @property
    def version(self) -> int:
        return version_of(self.fsdp_params)

    @property
    def is_stale(self) -> bool:
        return self.version != self.gathered_version

    @cached_property
    def is_whole(self) -> bool:
        """Whether each rank's shard is all of it."""
        return self.mesh_info.shard_mesh_size == 1  # type: ignore[attr-defined]

    def move_to(self, private_group: dist.ProcessGroup) -> None:
        """Gather and reduce there, if that is over the same ranks. See Note [Polls]."""
        info: Any = self.mesh_info
        if info.mesh.ndim == 1 and info.shard_process_group is dist.group.WORLD:
            info.shard_process_group = private_group
        self.is_private = info.shard_process_group is private_group

    def describe(self, reducing: bool) -> str:
        return f"{'reducing' if reducing else 'gathering'} {self.path or 'the root group'}"

    @override
    def _init_mp_dtypes(self) -> None:
        fsdp_version.init_dtypes(self, super()._init_mp_dtypes, [p.compute_dtype for p in self.fsdp_params])

    @override
    def unshard(self, async_op: bool = False) -> None:
        if self._all_gather_result is None and not self.is_unsharded:
            self.announce(self, False)
            if self.is_sharded_post_forward and self.is_stale:
                self.free()
            with without_torch_function(), _outside_inference():
                self.gathered_version = self.version
                self.edits.before_gather(self, self.gathered_version)
                super().unshard(async_op)

    @override
    def wait_for_unshard(self) -> None:
        if self._all_gather_result is not None:
            with without_torch_function(), _outside_inference():
                super().wait_for_unshard()
            self.wait_for_uploads()
        elif self.is_unsharded:
            self.register_copies()

    def gather(self) -> None:
        """Outside its block's forward pass."""
        with self.use_training_state(TrainingState.FORWARD):
            self.pre_forward(self.modules[0], (), {})

    def allocate(self) -> None:
        """On the compute stream, so that activations can have the memory once it is freed."""
        ranks = self.mesh_info.shard_mesh_size  # type: ignore[attr-defined]
        with without_torch_function(), _outside_inference():
            for p in self.fsdp_params:
                if self.shares_memory:
                    p.share_memory()
                if not p.all_gather_outputs:  # before the first gather
                    sent = p.all_gather_inputs
                    p.init_all_gather_outputs([t.numel() for t in sent], [t.dtype for t in sent], ranks, self.device)
                p.alloc_all_gather_outputs()

    def copy_out_in_background(self) -> None:
        """Finish a gather that has been started, on a stream that the forward pass does not wait for until it must."""
        stream = self.comm_ctx.all_gather_copy_in_stream
        with self.device_handle.stream(stream), self.use_training_state(TrainingState.IDLE):
            self.wait_for_unshard()
        self.register_shards()
        self._copied_out = stream.record_event()

    def wait_for_copy_out(self) -> None:
        if self._copied_out is not None:
            self.device_handle.current_stream().wait_event(self._copied_out)
            self._copied_out = None

    def before_shard_edit(self) -> None:
        """The copies will be stale, so their next use must pass through the shards and gather again."""
        if self.is_unsharded:
            self.wait_for_copy_out()
            self.register_shards()

    @property
    def holds_gradients(self) -> bool:
        return bool([p for p, gradient in fsdp_version.gradients(self.fsdp_params).items() if gradient is not None])

    def wait_for_uploads(self) -> None:
        if self.fsdp_params[0].offload_to_cpu:
            for p in self.fsdp_params:
                p.wait_for_upload()

    def discard_if_stale(self) -> None:
        """The copies, or the gather that is on its way."""
        if (self.is_unsharded or self._all_gather_result is not None) and self.is_stale:
            self.discard_prefetch()
            self.free()

    def discard_prefetch(self) -> None:
        result, self._all_gather_result = self._all_gather_result, None
        if result is not None and result.all_gather_event is not None:
            # Its buffer is freed here, and the shards that it reads may be updated next.
            self.device_handle.current_stream().wait_event(result.all_gather_event)

    def gather_for_others(self) -> None:
        """Send this rank's shards into a gather that only other ranks need."""
        saved = self._sharded_state, self._all_gather_result, [p.sharded_state for p in self.fsdp_params]
        self._sharded_state, self._all_gather_result = ShardedState.SHARDED, None
        for p in self.fsdp_params:
            p.sharded_state = ShardedState.SHARDED
        with self.use_training_state(TrainingState.IDLE), _outside_inference():
            super().unshard(False)
        self._sharded_state, self._all_gather_result, states = saved
        for p, state in zip(self.fsdp_params, states, strict=True):
            p.sharded_state = state
        self.wait_for_uploads()

    @override
    def reshard(self) -> None:
        if self.schedule.stays_gathered(self):
            if self._training_state is TrainingState.FORWARD or not self.state.in_backward:
                self.register_shards()
        elif self._use_post_forward_mesh and self.state.caller is not Caller.TRAINING_STEP:
            self._to_sharded()  # so that every rank's next gather is over the same ranks
        else:
            super().reshard()

    @override
    def _to_sharded(self) -> None:
        """`state_dict` calls this too, perhaps on one rank alone."""
        if self.schedule.stays_gathered(self):
            self.before_shard_edit()
        else:
            self.free()

    def free(self) -> None:
        self.wait_for_copy_out()
        try:
            self._keep_edits()
        finally:
            self._shards_registered = False
            super()._to_sharded()

    @override
    def _to_sharded_post_forward(self) -> None:
        self._keep_edits()
        super()._to_sharded_post_forward()

    def _keep_edits(self) -> None:
        if self.is_unsharded and self.state.phase is not Phase.FAILED:
            with without_torch_function():
                for p in unsettled(self.fsdp_params):
                    p.keep_edits()

    def register_shards(self) -> None:
        if not self.is_sharded and not self._shards_registered:
            self._keep_edits()
            self._shards_registered = True
            for p in self.fsdp_params:
                p._setattr_on_modules(p.sharded_param)

    def register_copies(self) -> None:
        self.wait_for_copy_out()
        for p in unsettled(self.fsdp_params):
            p.sync_settings()
        for p in self.fsdp_params if self._shards_registered else ():
            p._setattr_on_modules(p._unsharded_param)
        self._shards_registered = False

    @override
    def _to_unsharded(self) -> None:
        """FSDP2 has just filled the working copies."""
        note_gathered(self.fsdp_params)
        self._shards_registered = False
        super()._to_unsharded()

    @override
    def pre_backward(self, default_prefetch: bool, *unused: Any) -> None:
        by_plugin = self.state.phase is Phase.BACKWARD
        if not by_plugin:  # see Note [A user's backward pass]
            self.state.held.add(self)
            self.note_backward()
        super().pre_backward(default_prefetch and by_plugin and not self.schedule.ranks_may_differ, *unused)

    @override
    def post_backward(self, *unused: Any) -> None:
        self.schedule.after_backward_of(self)

    def mark_backward_done(self) -> None:
        self._training_state = TrainingState.POST_BACKWARD

    def watch_gradients(self) -> None:
        for p in self.fsdp_params:
            if not p.is_watched and p._unsharded_param.requires_grad:
                p.is_watched = True
                # Weakly, because the collector cannot see through a tensor's hooks.
                p._unsharded_param.register_post_accumulate_grad_hook(partial(_note_gradient, weakref.ref(self)))

    def check_gathered(self) -> None:
        for p in self.fsdp_params:
            if p._unsharded_param.dtype != p.compute_dtype and not p.gathers_itself:
                refuse_dtype(f"gathered {p.name}", p._unsharded_param.dtype, p.compute_dtype)

    def reduce(self, even_if_unused: bool = False) -> None:
        if not self.fsdp_params[0].has_copy:
            self.mark_backward_done()
            return
        if not self.reduce_grads:
            self._held_back = True
            super().post_backward()
            return
        gradients = self._settle_gradients(even_if_unused or not self.path)
        narrow, self._held_back = self.reduction.exchanges and not self._held_back, False
        if not gradients:
            self.mark_backward_done()
            self.reshard()
            return
        self.announce(self, True)
        if self.shares_memory and all(p.shares_memory for p in gradients):
            self._hand_over(gradients)
        else:
            fsdp_version.reduce(self, gradients, self._reduce_as, narrow)
            self.early_norm.after_reduction(self)

    def _reduce_as(self, dtype: torch.dtype | None) -> None:
        """`dtype` is that of all the gradients, if they may be sent in it."""
        self.reduction.sent = dtype if dtype and holds_exactly(self.reduction.dtype, dtype) else None
        super().post_backward()

    @torch.no_grad()
    def _hand_over(self, gradients: dict[PlannedParam, Tensor | None]) -> None:
        """See Note [One rank]."""
        with without_torch_function():
            fsdp_version.set_gradients(dict.fromkeys(gradients))
            while gradients:
                p, gradient = gradients.popitem()
                if gradient is not None:
                    p.add_to_shard(gradient)
        self.mark_backward_done()
        self.reshard()

    def _settle_gradients(self, even_if_unused: bool) -> dict[PlannedParam, Tensor | None]:
        """Leave dense gradients on trainable parameters only. Returns them, or nothing if there is no reduction."""
        with without_torch_function():
            for p in unsettled(self.fsdp_params):
                p.sync_settings()
            gradients: dict[PlannedParam, Tensor | None] = fsdp_version.gradients(self.fsdp_params)
            for p, gradient in list(gradients.items()):
                if not p.trainable:
                    if gradients.pop(p) is not None:
                        fsdp_version.set_gradients({p: None})
                elif gradient is not None and gradient.is_sparse:
                    gradients[p] = gradient.to_dense()
                    fsdp_version.set_gradients({p: gradients[p]})
        unused = [p.sharded_param for p, gradient in gradients.items() if gradient is None]
        # Whether a block ran is in the signature. The root runs on every rank, whatever each one used of it.
        if len(unused) == len(gradients) and not even_if_unused:
            return {}
        used = (p.sharded_param for p, gradient in gradients.items() if gradient is not None)
        self.unused.note(used, unused)
        return gradients


def _note_gradient(reference: "weakref.ref[PlannedGroup]", copy: Tensor) -> None:
    if (group := reference()) is not None:
        group.schedule.note_gradient(group, copy)
        group.note_backward()


def _outside_inference() -> AbstractContextManager[None]:
    """The working copies outlive a gather, and training cannot use tensors made in inference mode."""
    return outside_inference() if torch.is_inference_mode_enabled() else nullcontext()
