"""Deciding for each optimizer whether it steps shards or whole tensors, and giving it masters."""

from collections.abc import Callable, Sequence

from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.compat.modules import without_torch_function
from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.errors import as_setup_error
from lightning_mixedprec.optim.chained import members_of
from lightning_mixedprec.optim.engine_guard import check_kernels_reach, guard_engine
from lightning_mixedprec.optim.families import GIVEN_MASTERS, parameters_of
from lightning_mixedprec.optim.safety import find_rounding_risks
from lightning_mixedprec.optim.stand_ins import StandIns


def prepare_optimizer(optimizer: Optimizer, shard: bool | None, master_weights: bool | None) -> None:
    """With `master_weights=None`, masters go to whichever would otherwise round updates away."""
    for member in members_of(optimizer):
        guard_engine(member)
        had_stand_ins = StandIns.of(member) is not None
        masters = _needs_masters(member) if master_weights is None else master_weights
        with as_setup_error():
            check_kernels_reach(member)
            stand_ins = StandIns.give_to(member, shard, masters)
        if stand_ins is not None and stand_ins.whole and shard is None and not had_stand_ins:
            _report_cost(member, masters)


def _needs_masters(optimizer: Optimizer) -> bool:
    if vars(optimizer).get(GIVEN_MASTERS):
        return True
    if not hasattr(optimizer, "state"):
        return any(p.requires_grad and p.dtype in HALF_DTYPES for p in parameters_of(optimizer))
    return any(risk.what == "weight" for risk in find_rounding_risks(optimizer))


class Thaws:
    """Calls `prepare` for an optimizer that has come to train a 16-bit weight which it did not train before."""

    def __init__(
        self, module: nn.Module, optimizers: Sequence[Optimizer], prepare: Callable[[Optimizer], None]
    ) -> None:
        trained = {id(p) for optimizer in optimizers for p in parameters_of(optimizer) if p.requires_grad}
        self._waiting = [p for p in module.parameters() if p.dtype in HALF_DTYPES and id(p) not in trained]
        self._prepare = prepare

    def __call__(self, optimizer: Optimizer) -> None:
        with without_torch_function():
            thawed = {id(parameter) for parameter in self._waiting if parameter.requires_grad}
        if thawed := thawed and thawed.intersection(map(id, parameters_of(optimizer))):
            self._waiting = [parameter for parameter in self._waiting if id(parameter) not in thawed]
            self._prepare(optimizer)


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
