"""Deciding for each optimizer whether it steps shards or whole tensors, and giving it masters."""

from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.errors import as_setup_error
from lightning_mixedprec.optim.chained import members_of
from lightning_mixedprec.optim.engine_guard import check_kernels_reach, guard_engine
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.stand_ins import StandIns


def prepare_optimizer(optimizer: Optimizer, shard: bool | None, masters: bool) -> None:
    for member in members_of(optimizer):
        guard_engine(member)
        with as_setup_error():
            check_kernels_reach(member)
            stand_ins = StandIns.give_to(member, shard, masters)
        if stand_ins is not None and stand_ins.whole and shard is None:
            _report_cost(member, masters)


def _report_cost(optimizer: Optimizer, masters: bool) -> None:
    shards = [p for p in parameters_of(optimizer) if isinstance(p, DTensor) and p.requires_grad]
    ranks = max((shard.device_mesh.size() for shard in shards), default=1)
    if ranks == 1:
        return
    copy = sum(shard.numel() * max(shard.itemsize, 4 if masters else 0) for shard in shards)
    rank_zero_info(
        f"{type(optimizer).__name__} is not known to be right on shards, so it runs on whole tensors. Each of the "
        f"{ranks} ranks keeps all of its state ({_size(copy)} for each buffer like the weights), and gathers "
        f"{_size(2 * copy)} of weights and gradients for the step. If it treats each element alone, "
        "FSDP2Strategy(shard_optimizer=True) keeps it on shards."
    )


def _size(count: int) -> str:
    unit, name = next(
        ((unit, name) for unit, name in ((2**30, "GiB"), (2**20, "MiB")) if count >= unit), (2**10, "KiB")
    )
    return f"{count / unit:.1f} {name}"
