"""Stopping when FSDP2 is not as we left it: at set-up by its names, and in a step by the dtypes that it uses."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.versions import NEWEST_TESTED, require, require_overrides
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.fsdp.param import PlannedParam
from lightning_mixedprec.fsdp.param_group import PlannedGroup


def check_internals(root: Any, groups: Sequence[PlannedGroup]) -> None:
    """The methods that we override and the fields that we set. `root` is the root's FSDP2 state."""
    require_overrides(PlannedGroup)
    require_overrides(PlannedParam)
    require(DTensor._op_dispatcher, "_allow_implicit_replication")
    require(root, "_training_state")
    require(root._state_ctx, "post_backward_final_callback_queued", "iter_forward_root")
    for group in groups[:1]:
        require(group, "_training_state", "_sharded_state", "_all_gather_result")
        require(group.fsdp_params[0], "sharded_state")


def check_gathered(groups: Iterable[PlannedGroup]) -> None:
    for group in groups:
        for p in group.fsdp_params:
            if p._unsharded_param.dtype != p.compute_dtype and not p.gathers_itself:
                _refuse(f"gathered {p.name}", p._unsharded_param.dtype, p.compute_dtype)


class CheckedReduction:
    """A group's reduce-scatter, for `set_custom_reduce_scatter`, which takes only buffers of the planned dtype."""

    def __init__(self, group: PlannedGroup, dtype: torch.dtype) -> None:
        self._stock, self._path, self._dtype = group._reduce_scatter_comm, group.path, dtype

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if dtype != self._dtype:
            _refuse(f"was about to reduce {self._path or 'the root group'}", dtype, self._dtype)
        return self._stock.allocate(size, dtype=dtype, device=device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stock(*args, **kwargs)


def _refuse(deed: str, found: torch.dtype, planned: torch.dtype) -> NoReturn:
    raise RuntimeError(
        f"FSDP2 of torch {torch.__version__} {deed} in {dtype_name(found)}, but the plan says {dtype_name(planned)}. "
        "No update was made.\n"
        f'Upgrade lightning-mixedprec, or pip install "torch=={NEWEST_TESTED["torch"]}.*".'
    )
