"""What ranks hold differently under DDP, and so here too: unsynced gradients, and edits of weights that only some make.

Note [A rank's own gradients]
    Under manual optimization a user may block the sync of a backward pass and read its gradients, as
    sharpness-aware minimisation does. So each shard's `.grad` is then this rank's whole gradient, until the next
    backward pass or the update takes it back. If the step goes on to write such a tensor to a weight, that weight is
    held whole, and each rank computes with its own. By the update the ranks must have brought it back to one value.

Note [Edits by some ranks]
    A rank that edits a working copy writes its own part to its shard. A rank that skipped that code would leave its
    part as it was. So each keeps what it has made of the whole until the update, whose all-reduce shows whether all
    edited the same weights. If not, the first rank that edited a weight sends it to those that did not.
"""

import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.dtensor import own_slices
from lightning_mixedprec.compat.fsdp2 import fsdp_version
from lightning_mixedprec.compat.modules import TENSOR_GRAD, times_written, without_torch_function
from lightning_mixedprec.core.dtensors import exact, exact_dtype, laid_out_as, local, whole, write_part
from lightning_mixedprec.core.names import some
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp.param import PlannedParam, merged
from lightning_mixedprec.fsdp.shard_rules import replicated

_ROUNDINGS = 8  # how far apart adding and subtracting may leave the ranks' weights


class OwnGradients:
    """See Note [A rank's own gradients]."""

    def __init__(self, params: list[PlannedParam], device: torch.device) -> None:
        self._params, self._device = params, device
        self.ranks_may_differ = False  # in what they write to weights
        self._shown: dict[PlannedParam, Tensor] = {}  # each as FSDP2 held it
        self._layouts: dict[PlannedParam, tuple[Tensor, object]] = {}

    @property
    def are_shown(self) -> bool:
        return bool(self._shown)

    @torch.no_grad()
    def show(self) -> None:
        self.ranks_may_differ = True
        with without_torch_function():
            for p in self._params:
                shard, own = p.sharded_param, fsdp_version.gradients([p]).get(p)
                terms = [whole(term) for term in (own, shard.grad) if term is not None]
                if terms:
                    self._shown[p] = total = sum(terms[1:], terms[0])
                    TENSOR_GRAD.__set__(shard, total.to(shard.device, shard.dtype))
                if own is not None:
                    fsdp_version.set_gradients({p: None})

    @torch.no_grad()
    def take_back(self) -> None:
        shown, self._shown = self._shown, {}
        with without_torch_function():
            for p, total in shown.items():
                if (seen := p.sharded_param.grad) is not None and p.has_copy:
                    total = merged(total, whole(seen).to(total.device)).to(p.mp_policy.reduce_dtype)
                    copy = p.working_copy
                    fsdp_version.set_gradients({p: laid_out_as(copy, total) if isinstance(copy, DTensor) else total})
                    p.sharded_param.grad = None

    @torch.no_grad()
    def hold_whole(self, p: PlannedParam) -> None:
        """Before a write that may differ from rank to rank."""
        if p not in self._layouts:
            shard = p.sharded_param
            self._layouts[p] = shard._local_tensor, shard._spec
            p.own_value = shard.values_as_whole("an edit with this rank's own gradient").clone()
            p.largest_own = p.own_value.abs().max()
            _lay_out(p, *replicated(p.own_value, shard._spec))

    @torch.no_grad()
    def cut_weights(self) -> None:
        """Back to shards."""
        self.ranks_may_differ = self.are_shown
        layouts, self._layouts, apart = self._layouts, {}, []
        with without_torch_function():
            for p, (part, spec) in layouts.items():
                own, p.own_value = p.sharded_param._local_tensor.to(self._device), None
                dist.broadcast(first := own.clone(), 0)
                apart.append((own - first).abs().max() > _ROUNDINGS * torch.finfo(own.dtype).eps * p.largest_own)
                _lay_out(p, part, spec)
                local(p.sharded_param).copy_(first[own_slices(p.sharded_param)])
        if apart:
            dist.all_reduce(counts := torch.stack(apart).float())
            if names := [p.name for p, count in zip(layouts, counts.tolist(), strict=True) if count]:
                raise RuntimeError(
                    f"The ranks have edited {some(names)} with their own gradients, and left different values. Under "
                    "DDP each would go on with a model of its own, and shards cannot.\nUndo the edit before the "
                    "update, or take the backward pass out of no_sync() or block_backward_sync(). No update was made."
                )


def _lay_out(p: PlannedParam, part: Tensor, spec: object) -> None:
    for tensor in (*p.sharded_param.aliases(), p.sharded_param):
        tensor._local_tensor, tensor._spec = part, spec
    p.group.gathered_version = -1  # the new part's count of edits says nothing


class CopyEdits:
    """See Note [Edits by some ranks]."""

    def __init__(self, params: list[PlannedParam], hosts: RankGroup, device: torch.device) -> None:
        self._params, self._hosts, self._device = params, hosts, device
        self.edited: dict[PlannedParam, Tensor] = {}
        for p in params:
            p.edits = self.edited if hosts.size > 1 else None

    @property
    def signature(self) -> int:
        return zlib.crc32(" ".join(sorted(p.name for p in self.edited)).encode())

    @torch.no_grad()
    def share(self) -> None:
        """All ranks call this, once they know that their signatures differ."""
        edited, by_rank = dict(self.edited), self._hosts.all_gather({p.name for p in self.edited})
        self.edited.clear()
        with without_torch_function():
            for p in self._params:
                if 0 < len(editors := [rank for rank, names in enumerate(by_rank) if p.name in names]) < len(by_rank):
                    self._pass_on(p, edited.get(p), editors[0])

    def _pass_on(self, p: PlannedParam, edited: Tensor | None, source: int) -> None:
        shard = p.sharded_param
        overtaken = edited is None and times_written(shard) != p.written_when_gathered
        if any(self._hosts.all_gather(overtaken or isinstance(edited, DTensor))):
            raise RuntimeError(
                f"Only some ranks edited {p.name} in a forward pass, and the others cannot take that over, because it "
                "is tensor-parallel or was edited again. Make the edit on all ranks, in on_train_batch_start."
            )
        like: dict[str, Any] = {"dtype": exact_dtype(shard), "device": self._device}
        value = torch.empty(shard.shape, **like) if edited is None else edited.to(**like).contiguous()
        dist.broadcast(value, source)
        part = local(exact(shard)).to(self._device)
        if edited is None:
            new = value[own_slices(shard)]
            # The editor started from the rounded copy, so its change counts, and not its result.
            part = part + (new - part.to(p.compute_dtype)) if p.is_narrow else new.contiguous()
        if (mesh := shard.device_mesh).ndim > 1 and shard.placements[0].is_replicate():
            dist.broadcast(part, group=mesh.get_group(0), group_src=0)  # replicas stay equal to the bit
        write_part(shard, part)
        torch.autograd.graph.increment_version(shard)
