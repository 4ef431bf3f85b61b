"""Bringing tensors into their storage dtype, and keeping what that rounds away until an optimizer can hold it."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_mixedprec.compat.modules import map_tensors
from lightning_mixedprec.core.dtensors import laid_out_as, like, local
from lightning_mixedprec.core.dtypes import HALF_DTYPES, dtype_name, holds_exactly
from lightning_mixedprec.core.names import buffer_aliases, parameter_names, some
from lightning_mixedprec.optim.families import parameters_of
from lightning_mixedprec.optim.masters import keeps_master, master_of, seed_master
from lightning_mixedprec.planning.plan import Plan, Row


def to_storage(value: Tensor, row: Row) -> Tensor:
    """`value` in the row's storage dtype. A finite value that would become inf is an error."""
    stored = value.detach().to(row.storage)
    if row.storage == torch.float16 != value.dtype and (local(stored).isinf() & local(value).isfinite()).any():
        raise ValueError(
            f"{row.name} holds values beyond fp16's 65504, so storing it in fp16 would make them inf. "
            f'Use a bf16 precision, or keep_fp32=["{row.name}"].'
        )
    if row.kind == "buffer" and row.storage == torch.bfloat16 != value.dtype:
        # A mask of fp32's lowest value must stay finite, or a fully masked row turns NaN.
        largest = torch.finfo(row.storage).max
        return torch.where(value.isfinite(), stored.clamp(-largest, largest), stored)
    return stored


def needs_seed(row: Row, source: torch.dtype) -> bool:
    """Whether a master, now or after a thaw, could hold bits of a `source` value that storage cannot."""
    may_train = row.trainable or row.rule != "frozen for good"
    return (
        may_train and row.kind == "parameter" and row.storage in HALF_DTYPES and not holds_exactly(row.storage, source)
    )


def seed_for(parameter: Tensor, value: Tensor) -> Tensor:
    """This rank's fp32 part of `value`. A frozen weight may never need it, so its seed waits on the CPU."""
    part = local(laid_out_as(parameter, value.detach()))
    seed = like(parameter, part.to(torch.float32, copy=True))
    return seed if parameter.requires_grad else seed.cpu()


def store_in_place(root: nn.Module, plan: Plan, seeds: dict[str, Tensor]) -> None:
    """Convert a model that is not sharded. Parameters keep their identity."""
    for parameter, name in parameter_names(root).items():
        row = plan[name]
        if parameter.dtype != row.storage:
            if needs_seed(row, parameter.dtype):
                seeds[name] = seed_for(parameter, parameter)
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


def report_thawed(earlier: Plan, names: Mapping[Tensor, str]) -> None:
    """For a model that an earlier run laid out."""
    thawed = [name for parameter, name in names.items() if parameter.requires_grad and earlier[name].lowered]
    if thawed:
        rank_zero_warn(
            f"{some(thawed)}: an earlier run froze these weights and lowered them to "
            f"{dtype_name(earlier[thawed[0]].storage)}, so they train from their rounded values. To start from the "
            "original ones, give that run FSDP2Strategy(lower_frozen=False)."
        )


@torch.no_grad()
def plant_seeds(seeds: dict[str, Tensor], names: Mapping[Tensor, str], optimizers: Iterable[Optimizer]) -> None:
    """Hand each seed to the optimizer that has taken on its parameter."""
    for optimizer in optimizers if seeds else ():
        for parameter in parameters_of(optimizer):
            seed = seeds.pop(names.get(parameter, ""), None) if parameter.requires_grad else None
            if seed is not None and keeps_master(optimizer, parameter):
                seed_master(optimizer, parameter, like(parameter, exact_values(parameter, seed, parameter.dtype)))


def exact_values(parameter: Tensor, seed: Tensor, rounded_to: torch.dtype) -> Tensor:
    """This rank's part of `seed`, but for elements edited since the weight was rounded from it."""
    weight, exact, info = local(parameter).float(), local(laid_out_as(parameter, seed)), torch.finfo(rounded_to)
    unedited = (exact - weight).abs() <= info.eps / 2 * weight.abs().clamp(min=info.smallest_normal)
    return torch.where(unedited, exact, weight)


def harvest_seeds(seeds: dict[str, Tensor], names: Mapping[Tensor, str], optimizers: Iterable[Optimizer]) -> None:
    """Save the masters of optimizers that a new `fit` or a new layout is about to drop."""
    for optimizer in optimizers:
        for parameter in parameters_of(optimizer):
            if parameter in names and optimizer.state.get(parameter) and keeps_master(optimizer, parameter):
                # Lightning's teardown moves both to the CPU, and the user may have moved the weight alone since.
                state = map_tensors(partial(Tensor.to, device=parameter.device), optimizer.state[parameter])
                seeds.setdefault(names[parameter], master_of(parameter, state))
