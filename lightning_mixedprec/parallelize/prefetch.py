"""Gathering blocks before they are needed, in the order in which the model defines them."""

from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_mixedprec.core.names import modules_by_path
from lightning_mixedprec.fsdp.shard_edits import list_of
from lightning_mixedprec.planning.plan import Plan


def apply_prefetch(root: nn.Module, plan: Plan, depth: int) -> None:
    """With no depth FSDP2 looks one block ahead in backward, and relies on the host running ahead in forward."""
    modules = modules_by_path(root)
    paths = {modules[path]: path for path in reversed(plan.blocks)}
    blocks = [block for block in dict.fromkeys(modules[path] for path in plan.blocks) if isinstance(block, FSDPModule)]
    if not depth:
        return
    for index, block in enumerate(blocks):
        # Not into another list of blocks, whose weights the step may edit first. See Note [Edits of shards].
        own_list = list_of(paths[block], modules)
        ahead = [other for other in blocks[index + 1 : index + 1 + depth] if list_of(paths[other], modules) == own_list]
        block.set_modules_to_forward_prefetch(ahead)  # type: ignore[arg-type]
        # For one block FSDP2's own guess is better: it follows the order in which the blocks ran.
        if depth > 1:
            block.set_modules_to_backward_prefetch(blocks[max(index - depth, 0) : index][::-1])  # type: ignore[arg-type]
