"""FSDP2's parameter group, made to follow the plan and to reduce the same parameters on every rank.

Note [Foreign backward]
    A backward pass that the plugin did not start, such as `autograd.grad` for a gradient penalty, may build a graph
    that reads the weights later with no hook to gather them first. So a group that it reaches is pinned: it stays
    gathered until the plugin's own backward pass has ended.
"""

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from lightning_mixedprec._private.working_copy import PlannedParam

if TYPE_CHECKING:
    from lightning_mixedprec._private.fsdp import ShardedModel


class PlannedGroup(FSDPParamGroup):
    fsdp_params: list[PlannedParam]  # type: ignore[assignment]
    model: "ShardedModel"
    path: str
    index: int
    hidden = False  # gathered, but the modules show the shards
    pinned = False  # see Note [Foreign backward]

    def _init_mp_dtypes(self) -> None:
        # FSDP2 casts a group in one pass to one dtype. The other parameters cast themselves.
        casts = Counter(p.row.compute for p in self.fsdp_params if p.row.compute != p.sharded_param.dtype)
        common = casts.most_common(1)[0][0] if casts else None
        self._reduce_dtype = max((p.row.reduce for p in self.fsdp_params), key=lambda dtype: dtype.itemsize)
        for p in self.fsdp_params:
            p.orig_dtype, p.reduce_dtype = p.sharded_param.dtype, self._reduce_dtype
            p.param_dtype = common if p.row.compute == common != p.orig_dtype else None
        self._orig_dtype = None

    def unshard(self, async_op: bool = False) -> None:
        if self._all_gather_result is None and not self.is_unsharded:
            self.model.announce(self, reducing=False)
            with torch.inference_mode(False), torch.no_grad():
                super().unshard(async_op)

    def wait_for_unshard(self) -> None:
        if self._all_gather_result is not None:
            # The working copies outlive this call, and training cannot use tensors made in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                super().wait_for_unshard()
        elif self.is_unsharded:
            self.show()

    def serve(self) -> None:
        """Send this rank's shards into a gather that only other ranks need."""
        saved = self._sharded_state, self._all_gather_result, [p.sharded_state for p in self.fsdp_params]
        self._sharded_state, self._all_gather_result = ShardedState.SHARDED, None
        for p in self.fsdp_params:
            p.sharded_state = ShardedState.SHARDED
        with self.use_training_state(TrainingState.IDLE), torch.inference_mode(False), torch.no_grad():
            super().unshard(False)
        self._sharded_state, self._all_gather_result, states = saved
        for p, state in zip(self.fsdp_params, states, strict=True):
            p.sharded_state = state

    def reshard(self) -> None:
        if self.pinned:
            return
        if self._use_post_forward_mesh and not self.model.training:
            self._to_sharded()  # so that every rank's next gather is over the same ranks
        else:
            super().reshard()

    def _to_sharded(self) -> None:
        try:
            self._keep_edits()
        finally:
            self.hidden = False
            super()._to_sharded()

    def _to_sharded_post_forward(self) -> None:
        self._keep_edits()
        super()._to_sharded_post_forward()

    def _keep_edits(self) -> None:
        if self.is_unsharded and not self.model.failed:
            for p in self.fsdp_params:
                p.keep_edits()

    def hide(self) -> None:
        if not self.is_sharded and not self.hidden:
            self._keep_edits()
            self.hidden = True
            for p in self.fsdp_params:
                p._setattr_on_modules(p.sharded_param)

    def show(self) -> None:
        for p in self.fsdp_params:
            p.sync_trainable()
            if self.hidden:
                p._setattr_on_modules(p._unsharded_param)
        self.hidden = False

    def _to_unsharded(self) -> None:
        self.hidden = False
        super()._to_unsharded()

    def pre_backward(self, default_prefetch: bool, *unused: Any) -> None:
        if not self.model.in_own_backward:
            self.pinned = True
            self.model.note_foreign_backward()
        super().pre_backward(default_prefetch and self.model.in_own_backward, *unused)

    def post_backward(self, *unused: Any) -> None:
        if not self.model.finishing and (self.pinned or not self.model.in_own_backward):
            return
        if not self.fsdp_params[0].has_copy:
            self._training_state = TrainingState.POST_BACKWARD
            return
        if self.reduce_grads and self._complete_gradients():
            self.model.announce(self, reducing=True)
        super().post_backward()
        self.model.early_norm.after_reduction(self)

    def _complete_gradients(self) -> bool:
        """Give every trainable parameter a gradient of one dtype, so that all ranks reduce the same list."""
        trainable = []
        for p in self.fsdp_params:
            p.accumulate_unsharded_grad_if_needed()
            if p.sharded_param.requires_grad:
                trainable.append((p, p.gradient))
            elif p.gradient is not None:
                p.replace_gradient(None)
        dtypes = {gradient.dtype for _, gradient in trainable if gradient is not None}
        # Whether a block ran is in the signature. The root runs on every rank, whatever each one used of it.
        if not trainable or (not dtypes and self.path):
            return False
        dtype = dtypes.pop() if len(dtypes) == 1 else self._reduce_dtype
        for p, gradient in trainable:
            self.model.note_use(p.sharded_param, used=gradient is not None)
            if gradient is None:
                p.replace_gradient(torch.zeros_like(p._unsharded_param, dtype=dtype))
            elif gradient.dtype != dtype or gradient.is_sparse:
                p.replace_gradient((gradient.to_dense() if gradient.is_sparse else gradient).to(dtype))
        self._orig_dtype = max((p.orig_dtype for p, _ in trainable), key=lambda dtype: dtype.itemsize)
        return True

    def rest(self) -> None:
        """Back to shards, with nothing in flight."""
        self.pinned, self._training_state = False, TrainingState.IDLE
        self.finalize_backward()
        self._to_sharded()
