"""FSDP2's parameter group, made to follow the plan and to reduce the same parameters on every rank."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from typing_extensions import override

from lightning_mixedprec.compat.fsdp2 import FSDP2
from lightning_mixedprec.compat.modules import without_torch_function
from lightning_mixedprec.fsdp.param import PlannedParam, version_of
from lightning_mixedprec.fsdp.phase import Caller, Phase

if TYPE_CHECKING:
    from lightning_mixedprec.fsdp.runtime import Runtime


class PlannedGroup(FSDPParamGroup):
    fsdp_params: list[PlannedParam]  # type: ignore[assignment]
    runtime: "Runtime"
    path: str
    index: int
    is_private = False  # no collective of the user's shares its process group
    gathered_version = 0  # of the shards that the working copies are from
    _shards_registered = False  # on the modules, though the group is gathered
    _copied_out: Any = None  # the event after which a gather in the background is complete

    @property
    def version(self) -> int:
        return version_of(self.fsdp_params)

    @property
    def is_stale(self) -> bool:
        return self.version != self.gathered_version

    @property
    def _stays_gathered(self) -> bool:
        return self.runtime.resident is not None or self in self.runtime.held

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
        FSDP2.init_dtypes(self, super()._init_mp_dtypes, [p.compute_dtype for p in self.fsdp_params])

    @override
    def unshard(self, async_op: bool = False) -> None:
        if self._all_gather_result is None and not self.is_unsharded:
            self.runtime.announce(self, reducing=False)
            if self.is_sharded_post_forward and self.is_stale:
                self.free()
            with without_torch_function(), _outside_inference():
                self.gathered_version = self.version
                self.runtime.model.edits.before_gather(self, self.gathered_version)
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
        return any(p.has_copy and FSDP2.gradient(p) is not None for p in self.fsdp_params)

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
        if self._stays_gathered:
            if self._training_state is TrainingState.FORWARD or not self.runtime.in_backward:
                self.register_shards()
        elif self._use_post_forward_mesh and self.runtime.caller is not Caller.TRAINING_STEP:
            self._to_sharded()  # so that every rank's next gather is over the same ranks
        else:
            super().reshard()

    @override
    def _to_sharded(self) -> None:
        """`state_dict` calls this too, perhaps on one rank alone."""
        if self._stays_gathered:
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
        if self.is_unsharded and self.runtime.phase is not Phase.FAILED:
            with without_torch_function():
                for p in self.fsdp_params:
                    p.keep_edits()

    def register_shards(self) -> None:
        if not self.is_sharded and not self._shards_registered:
            self._keep_edits()
            self._shards_registered = True
            for p in self.fsdp_params:
                p._setattr_on_modules(p.sharded_param)

    def register_copies(self) -> None:
        self.wait_for_copy_out()
        for p in self.fsdp_params:
            p.sync_settings()
            if self._shards_registered:
                p._setattr_on_modules(p._unsharded_param)
        self._shards_registered = False

    @override
    def _to_unsharded(self) -> None:
        self._shards_registered = False
        super()._to_unsharded()

    @override
    def pre_backward(self, default_prefetch: bool, *unused: Any) -> None:
        by_plugin = self.runtime.phase is Phase.BACKWARD
        if not by_plugin:  # see Note [A user's backward pass]
            self.runtime.hold(self)
            self.runtime.note_backward()
        super().pre_backward(default_prefetch and by_plugin and not self.runtime.resident, *unused)

    @override
    def post_backward(self, *unused: Any) -> None:
        phase, resident = self.runtime.phase, self.runtime.resident
        if resident is not None:
            if phase is Phase.BACKWARD:
                self._training_state = TrainingState.POST_BACKWARD
                resident.note_block_finished()
            return
        if phase is not Phase.FINALIZING and (phase is not Phase.BACKWARD or self in self.runtime.held):
            return
        self.reduce()

    def reduce(self, even_if_unused: bool = False) -> None:
        if not self.fsdp_params[0].has_copy:
            self._training_state = TrainingState.POST_BACKWARD
            return
        if not self.reduce_grads:
            super().post_backward()
        elif gradients := self._settle_gradients(even_if_unused or not self.path):
            self.runtime.announce(self, reducing=True)
            FSDP2.reduce(self, gradients, super().post_backward)
            self.runtime.early_norm.after_reduction(self)
        else:
            self._training_state = TrainingState.POST_BACKWARD
            self.reshard()

    def _settle_gradients(self, even_if_unused: bool) -> dict[PlannedParam, Tensor | None]:
        """Leave dense gradients on trainable parameters only. Returns them, or nothing if there is no reduction."""
        gradients: dict[PlannedParam, Tensor | None] = {}
        with without_torch_function():
            for p in self.fsdp_params:
                gradient = FSDP2.gradient(p)
                if not p.sync_trainable():
                    if gradient is not None:
                        FSDP2.set_gradient(p, None)
                    continue
                if gradient is not None and gradient.is_sparse:
                    FSDP2.set_gradient(p, gradient := gradient.to_dense())
                gradients[p] = gradient
        unused = [p.sharded_param for p, gradient in gradients.items() if gradient is None]
        # Whether a block ran is in the signature. The root runs on every rank, whatever each one used of it.
        if len(unused) == len(gradients) and not even_if_unused:
            return {}
        used = (p.sharded_param for p, gradient in gradients.items() if gradient is not None)
        self.runtime.unused.note(used, unused)
        return gradients


@contextmanager
def _leaving_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def _outside_inference() -> AbstractContextManager[None]:
    """The working copies outlive a gather, and training cannot use tensors made in inference mode."""
    return _leaving_inference() if torch.is_inference_mode_enabled() else nullcontext()
