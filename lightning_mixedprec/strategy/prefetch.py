"""Gathering blocks before they are needed, in the order in which the model defines them."""

from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_mixedprec.planning.names import modules_by_path
from lightning_mixedprec.planning.plan import Plan


def apply_prefetch(root: nn.Module, plan: Plan, depth: int) -> None:
    """With no depth FSDP2 looks one block ahead in backward, and relies on the host running ahead in forward."""
    modules = modules_by_path(root)
    blocks = [block for block in dict.fromkeys(modules[path] for path in plan.blocks) if isinstance(block, FSDPModule)]
    for index, block in enumerate(blocks if depth else ()):
        block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 1 + depth])  # type: ignore[arg-type]
        # For one block FSDP2's own guess is better: it follows the order in which the blocks ran.
        if depth > 1:
            block.set_modules_to_backward_prefetch(blocks[max(index - depth, 0) : index][::-1])  # type: ignore[arg-type]
