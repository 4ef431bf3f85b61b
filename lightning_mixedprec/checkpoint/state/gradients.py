"""The gradients of an accumulation window that a save interrupts."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec.checkpoint.format.shards import fitted
from lightning_mixedprec.compat.lightning import rank_zero_warn
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.core.names import parameter_names
from lightning_mixedprec.distributed.rank_group import RankGroup


def describe(module: nn.Module, scale: float, sums: Mapping[Tensor, Tensor], rank_group: RankGroup) -> dict[str, Any]:
    """Gradients of parameters that are not sharded have not been averaged yet, so each rank's are kept."""
    named = {name: sums[p].detach() for p, name in parameter_names(module).items() if p in sums}
    own = {name: total.cpu() for name, total in named.items() if not isinstance(total, DTensor)}
    # A parameter that no rank used has zeros from joining the reduction. Restored, they would count as a use.
    used = set().union(*rank_group.all_gather({name for name, total in named.items() if local(total).any()}))
    sharded = {name: total for name, total in named.items() if name not in own and name in used}
    return {"scale": scale, "sharded": sharded, "by_rank": rank_group.gather(own)}


def sums_for(module: nn.Module, saved: dict[str, Any], rank_group: RankGroup) -> dict[Tensor, Tensor]:
    """This rank's gradient sums, by live parameter."""
    if len(saved["by_rank"]) != rank_group.size:
        rank_zero_warn(
            "The checkpoint was saved inside an accumulation window on another number of ranks. The first step uses"
            " only the rest of that window."
        )
        return {}
    named = {**saved["sharded"], **saved["by_rank"][rank_group.rank]}
    return {
        parameter: fitted(parameter, named[name]).to(parameter.device, copy=True)
        for parameter, name in parameter_names(module).items()
        if name in named and parameter.requires_grad
    }
