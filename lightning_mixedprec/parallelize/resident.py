"""Choosing between resharding and resident mode, and letting a model skip layers wherever it then can."""

from dataclasses import replace

from torch import nn

from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.core.device_memory import memory_of
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp.sharded_model import hide_from_transformers
from lightning_mixedprec.parallelize.options import ParallelOptions
from lightning_mixedprec.planning.budget import fits_resident, whole_working_copy
from lightning_mixedprec.planning.plan import Plan


def resolve_resharding(plan: Plan, options: ParallelOptions, rank_group: RankGroup) -> ParallelOptions:
    """`options` with "auto" decided, alike on every rank."""
    if options.reshard_after_forward != "auto":
        return options
    memory = min(rank_group.all_gather(memory_of(options.device, rank_group.size)))
    resident = fits_resident(plan, memory)
    rank_zero_info(
        f'reshard_after_forward="auto" is {not resident}: the whole working copy takes '
        f"{whole_working_copy(plan) / memory:.1%} of a device's memory."
    )
    return replace(options, reshard_after_forward=not resident)


def is_resident(plan: Plan, options: ParallelOptions) -> bool:
    """A module that calls `fully_shard` itself may have given some blocks another setting."""
    own, default = options.user_layout.reshard_after_forward, options.reshard_after_forward
    return all(setting is False for setting in [own.get(path, default) for path in plan.blocks] or [default])


def keep_layer_drop(root: nn.Module) -> None:
    """transformers' encoders run every layer wherever they find themselves sharded."""
    for module in root.modules():
        if not hasattr(module, "generate"):
            hide_from_transformers(module)
