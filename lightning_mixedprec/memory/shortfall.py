"""A batch that cannot fit: the least that it needs, and what would close the gap."""

import math
from dataclasses import dataclass

from lightning_mixedprec.memory.history import Size
from lightning_mixedprec.memory.limits import Limit
from lightning_mixedprec.memory.profile import Profile
from lightning_mixedprec.memory.state_size import LESS_STATE
from lightning_mixedprec.memory.step import Step
from lightning_mixedprec.parallelize.activation_checkpointing import blocks_of
from lightning_mixedprec.parallelize.parallelized import Parallelized
from lightning_mixedprec.planning.budget import gathered_bytes, whole_working_copy

_LOSS_PIECE = 2**30  # the fused loss's logits stop growing here
_GRADIENT_BYTES = 10  # for an element: as computed, as reduced, and as stored


@dataclass(frozen=True)
class Floor:
    """From a step in the smallest layout, in bytes above the level at its start. It errs low."""

    size: Size
    block: int  # the first, and the bytes of its inputs
    inputs: int
    peak: float
    growing: float  # in proportion to the batch, at least

    @classmethod
    def of(cls, size: Size, profile: Profile, step: Step, fixed: int) -> "Floor | None":
        """`fixed` bounds what is held between the last block and its backward pass whatever the batch."""
        calls = [call for call in step.calls if call.backward is not None]
        if not calls or not step.calls[0].inputs:
            return None
        head = profile.peaks[0, calls[-1].end : calls[-1].backward].max(initial=0) - fixed
        # Autocast's copies of the weights are among what is saved.
        last = 0 if step.could_tile else max(calls[-1].saved - step.casts(calls[-1].block), 0)
        waiting = sum(call.inputs for call in calls if call.recomputed and not call.offloaded)
        return cls(size, step.calls[0].block, step.calls[0].inputs, profile.peaks[0].max(), max(head, waiting + last))

    def for_batch(self, size: Size, block: int, inputs: int) -> float:
        if size.kind != self.size.kind or block != self.block or inputs < self.inputs:
            return 0
        if self.size.growth_from(size) > 1:
            return 0
        growth = min(inputs / self.inputs, size.share_of(self.size)) if size.shapes else inputs / self.inputs
        return max(self.peak, growth * self.growing)


def fixed_in_head(model: Parallelized) -> int:
    plan, runtime = model.applied.plan, model.runtime
    inside = tuple(f"{path}." for path in plan.blocks)
    outside = [row for row in plan.parameters if not row.name.startswith(inside)]
    gradients = _GRADIENT_BYTES * sum(math.prod(row.shape) for row in outside if row.trainable)
    if runtime is None:
        copies = sum(
            math.prod(row.shape) * row.compute.itemsize for row in plan.parameters if row.compute != row.storage
        )
    else:
        sizes = sorted(gathered_bytes(plan, rows) for rows in plan.groups.values())
        ahead = 3 + model.options.prefetch
        copies = (
            whole_working_copy(plan) if model.options.reshard_after_forward is not True else 2 * sum(sizes[-ahead:])
        )
    return gradients + copies + _LOSS_PIECE * bool(plan.fused_loss)


def fixes_for(model: Parallelized, limit: Limit, share: float) -> list[str]:
    """`share` is that of the step's own needs for which there is room."""
    options, fixes = model.options, []
    if "activation_checkpointing" not in (options.left_to_budget or ()) and blocks_of(model.root, model.applied.plan):
        fixes.append("activation_checkpointing=None, so that the budget sets it")
    if share >= 0.01:
        size = "a smaller batch" if share >= 1 else f"a batch of less than {math.floor(100 * share)}% of this size"
        fixes.append(f"{size}, with accumulate_grad_batches")
    if limit.has_host and not options.cpu_offload:
        fixes.append("cpu_offload=True" + " with shard_single_device=True" * (not options.mesh_shape.sharded))
    return fixes + LESS_STATE[: 1 if share >= 0.01 else None]
