"""Expert parallelism from a plan: each token goes to the ranks that hold its experts, and its results come back.

A module of experts takes tokens (n, width), their experts' numbers (n, k) and weights (n, k), and gives (n, width).
"""

import inspect
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_mixedprec.compat.autograd import in_backward
from lightning_mixedprec.compat.modules import never_compiled
from lightning_mixedprec.compat.patch import Patch, do_nothing
from lightning_mixedprec.compat.process_groups import backend_for
from lightning_mixedprec.core.autocast import computing_in
from lightning_mixedprec.core.overrides import Forward, override_forward
from lightning_mixedprec.distributed.collective_log import OutOfStepError
from lightning_mixedprec.distributed.cuts import all_to_all
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp.param_group import PlannedGroup
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.fsdp.step_state import Caller, SentTokens
from lightning_mixedprec.parallelize.side_losses import mark_as_own

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SIDE_LOSS = (
    "Under expert_parallel_size={size}, the loss reads a value from inside {path}, which has only this rank's experts "
    "and the tokens sent to them."
)
_FIX = "Compute that term from the module's arguments or output, or leave the argument out."


@dataclass(eq=False)
class Dispatch:
    """What all of a model's modules of experts share."""

    group: dist.ProcessGroup
    device: torch.device
    sent: SentTokens = field(default_factory=SentTokens)
    runtime: Runtime | None = None
    counts: dict[str, np.ndarray] = field(default_factory=dict)  # of this rank's tokens for each expert, in training
    turns: dict[str, PlannedGroup] = field(default_factory=dict)  # where an exchange must ask for a turn of its own

    def __post_init__(self) -> None:
        self.has_peers = backend_for(self.device.type, self.group) != "fake"

    def install(self, experts: Mapping[str, nn.Module]) -> None:
        for path, module in experts.items():
            self.counts[path] = np.zeros(len(next(module.parameters())), np.int64)
            override_forward(module, _dispatched, module, path, self)

    def take_shares(self, hosts: RankGroup) -> dict[str, float]:
        """Over all ranks, since the last call."""
        totals = torch.from_numpy(np.concatenate(list(self.counts.values())))
        dist.all_reduce(totals, group=hosts.group)
        shares, sizes = dict[str, float](), [len(counts) for counts in self.counts.values()]
        for (path, counts), layer in zip(self.counts.items(), totals.split(sizes), strict=True):
            counts.fill(0)
            if total := int(layer.sum()):
                shares |= {f"expert_share/{path}/{index}": n / total for index, n in enumerate(layer.tolist())}
        return shares

    def attach(self, runtime: Runtime, forwards: Mapping[str, Forward], dtype: torch.dtype | None) -> ExitStack:
        """In evaluation a rank may be elsewhere, or have finished. It then runs its experts when their turn comes."""
        self.runtime, runtime.sent_tokens, patches = runtime, self.sent, ExitStack()
        is_resident = runtime.schedule.ranks_may_differ
        for path, forward in forwards.items():
            (group,) = runtime.blocks[path].groups
            patches.enter_context(Patch(group, "gather_for_others", partial(self._serve, group, forward, dtype)))
            if is_resident:
                self.turns[path] = group
        if is_resident:
            patches.enter_context(Patch(runtime.schedule, "gather_for_others", runtime.agreement.gather_for_others))
        return patches

    def _serve(self, group: PlannedGroup, forward: Forward, dtype: torch.dtype | None) -> None:
        with Patch(group, "announce", do_nothing), Patch(self, "turns", {}), torch.no_grad():
            group.gather()
            with computing_in(dtype, self.device.type):
                forward(None, None, None)
            if group.schedule.stays_gathered(group):
                group.register_shards()
            else:
                group.free()


@never_compiled
def _dispatched(
    forward: Forward, module: nn.Module, path: str, dispatch: Dispatch, /, *args: Any, **kwargs: Any
) -> Any:
    if kwargs:
        args = inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
    if len(args) != 3 or not (args[0] is None or _is_routing(*args)):
        raise ValueError(
            f"expert_parallel_size needs {path} to take tokens (n, width), their experts' numbers (n, k) and those "
            "experts' weights (n, k). Call it so, or route the tokens yourself over self.device_mesh."
        )
    runtime, group, total = dispatch.runtime, dispatch.group, len(dispatch.counts[path])
    if path in dispatch.turns and runtime is not None and runtime.is_evaluating:
        runtime.agreement.wait_for_turn(dispatch.turns[path])
    tokens, choices, weights = args
    choices = torch.zeros(0, 1, dtype=torch.int64, device=dispatch.device) if tokens is None else choices.long()
    if not dispatch.has_peers:  # the others are taken to choose as this rank does, which would load it with all or none
        choices = torch.arange(choices.numel(), device=choices.device).remainder_(total).view_as(choices)
    arriving, leaving, arrived, like = _count(tokens, choices, weights, path, total, dispatch)
    if like is None:
        return None  # no rank of this group has tokens
    if tokens is None:
        tokens, weights = like
    if runtime is not None and runtime.state.caller is Caller.TRAINING_STEP and not in_backward():
        dispatch.counts[path] += leaving.reshape(-1)
    sent, received = leaving.sum(1).tolist(), arrived.sum(1).tolist()

    order = choices.flatten().argsort(stable=True)
    rows, scales = (
        all_to_all(_Weighed.apply(values, dispatch.sent, False), sent, received, group)
        for values in (tokens.index_select(0, order // choices.shape[1]), weights.reshape(-1, 1).index_select(0, order))
    )
    for tensor in (rows, scales, *(getattr(module, name) for name, _ in module.named_parameters())):
        mark_as_own(tensor, _SIDE_LOSS.format(size=group.size(), path=path), _FIX)
    own = torch.arange(total // group.size(), device=rows.device).repeat(group.size())
    numbers = own.repeat_interleave(arriving.flatten(), output_size=len(rows))[:, None]
    with Patch(module, "num_experts", total // group.size()):
        if len(rows):
            results = forward(rows, numbers, scales)
        else:  # it still takes part in every collective of the backward pass
            results = forward(rows.sum(0, keepdim=True), numbers.new_zeros(1, 1), scales.sum(0, keepdim=True))[:0]
    results = _Weighed.apply(all_to_all(results, received, sent, group), dispatch.sent, True)
    in_place = torch.empty_like(results).index_copy_(0, order, results)
    return in_place.view(*choices.shape, results.shape[-1]).sum(1, dtype=results.dtype)


def _is_routing(*args: Any) -> bool:
    tokens, choices, weights = args
    are_tables = all(isinstance(value, Tensor) and value.ndim == 2 for value in args)
    return (
        are_tables
        and choices.shape == weights.shape
        and len(tokens) == len(choices)
        and (not choices.is_floating_point())
    )


def _count(
    tokens: Tensor | None, choices: Tensor, weights: Tensor, path: str, total: int, dispatch: Dispatch
) -> tuple[Tensor, np.ndarray, np.ndarray, tuple[Tensor, Tensor] | None]:
    """The one wait for the device. The counts by rank and expert: those that arrive, on the device, and then on the
    host those that leave and those that arrive. Last, no tokens and no weights, in the form that others send."""
    ranks, flat = dispatch.group.size(), choices.flatten()
    form = (0, 0, 0) if tokens is None else (tokens.shape[1], *map(_DTYPES.index, (tokens.dtype, weights.dtype)))
    header = [flat.new_full((ranks, 1), value) for value in (zlib.crc32(path.encode()), *form)]
    counts = flat.new_zeros(total).index_add_(0, flat, torch.ones_like(flat))
    told = torch.cat([*header, counts.view(ranks, -1)], 1)
    heard = all_to_all(told, [1] * ranks, [1] * ranks, dispatch.group)
    leaving, arrived = torch.stack([told, heard]).cpu().numpy()
    if (arrived[:, 0] != leaving[:, 0]).any():
        raise OutOfStepError(
            f"This rank sent tokens to {path}, and another to other experts. Under expert_parallel_size every rank "
            "must run the same layers in training, also in resident mode. No update was made from this step."
        )
    width, *dtypes = arrived[:, 1:4].max(0).tolist()
    empty = [flat.new_zeros(0, size, dtype=_DTYPES[at]) for size, at in zip((width, 1), dtypes, strict=True)]
    return heard[:, 4:], leaving[:, 4:], arrived[:, 4:], (empty[0], empty[1]) if width else None


class _Weighed(torch.autograd.Function):
    """See Note [Weights of sent tokens]."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, sent: SentTokens, is_result: bool) -> Tensor:
        ctx.sent, ctx.is_result = sent, is_result
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if (factor := ctx.sent.factor) is not None:
            gradient = (gradient * factor if ctx.is_result else gradient / factor).masked_fill_(factor == 0, 0)
        return gradient, None, None
