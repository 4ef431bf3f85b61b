"""Bringing tensors into their storage dtype, and keeping what that rounds away until an optimizer can hold it."""

import torch
from torch import Tensor, nn

from lightning_mixedprec.compat.lightning import rank_zero_info
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.core.dtypes import dtype_name
from lightning_mixedprec.core.names import buffer_aliases, parameter_names, some
from lightning_mixedprec.planning.plan import Plan, Row
from lightning_mixedprec.precision.master_seeds import (
    MasterSeeds,
    needs_seed,
)


def to_storage(value: Tensor, row: Row) -> Tensor:
    """`value` in the row's storage dtype. A finite value that would become inf is an error."""
    stored = value.detach().to(row.storage)
    if row.storage == torch.float16 != value.dtype and (local(stored).isinf() & local(value).isfinite()).any():
        raise ValueError(
            f"{row.name} holds values beyond fp16's 65504, so storing it in fp16 would make them inf. "
            f'Use a bf16 precision, or keep_fp32=["{row.name}"].'
        )
    return stored


def store_in_place(root: nn.Module, plan: Plan, seeds: MasterSeeds) -> None:
    """Convert a model that is not sharded. Parameters keep their identity."""
    for parameter, name in parameter_names(root).items():
        row = plan[name]
        if parameter.dtype != row.storage:
            if needs_seed(row, parameter.dtype):
                seeds.keep(name, parameter, parameter)
            parameter.grad, parameter.data = None, to_storage(parameter, row)
    store_buffers(root, plan)


def store_buffers(root: nn.Module, plan: Plan) -> None:
    for buffer, names in buffer_aliases(root).items():
        if buffer.dtype != plan[names[0]].storage:
            buffer.data = to_storage(buffer, plan[names[0]])


def report_raised(plan: Plan) -> None:
    raised = [row for row in plan.parameters if row.trainable and row.storage.itemsize > row.arrived.itemsize]
    if raised:
        rank_zero_info(
            f"Raised {len(raised)} trainable parameters from {dtype_name(raised[0].arrived)} to "
            f"{dtype_name(raised[0].storage)} storage, so that small updates are not rounded away "
            f"({some((row.name for row in raised), 2)})."
        )
