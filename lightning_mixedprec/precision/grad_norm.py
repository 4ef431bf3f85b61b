"""The gradient pass: one read of the gradients, one all-reduce and one read by the host.

Note [The skip decision]
    Every rank adds the squares of its shards into one all-reduce over all ranks. An inf or NaN anywhere makes the sum
    non-finite everywhere, so the norm is also the skip decision, and all ranks take the same one. The same vector
    carries a used bit for each parameter, signatures of the collectives and edits that the rank made, whether it got
    a SIGTERM, its share of the step's tokens, and the gradients of the few parameters that are not sharded.

Note [The update before the read]
    The device works out what to divide the gradients by, and whether to skip. So a fused update can be launched behind
    the all-reduce, and the host then waits for the header alone while the update runs. Whatever is unusual sets the
    skip flag, and the host deals with it after the read, on weights and gradients that are still as they were. A rank
    that reads first takes the same divisor from the header, so replicas stay equal to the bit.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress, groupby
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.foreach import multiply, sum_of_squares
from lightning_mixedprec.compat.modules import without_torch_function
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.core.transfers import Download, upload
from lightning_mixedprec.fsdp.runtime import Runtime

_COLLECTIVE_BITS, _EDIT_BITS = 32, 16
_SIGNATURE_BITS = _COLLECTIVE_BITS + _EDIT_BITS
# Takes fp32's largest values to where a sum of their squares fits.
_SHRINK = 2.0**-80


def read_early(runtime: Runtime, wanted: bool) -> None:
    """Have the coming backward pass do the reading for `read_norm`, group by group."""
    runtime.early_norm.begin(
        partial(_squares, device=runtime.device, world=dist.get_world_size(), join=True) if wanted else None
    )


class Reading(NamedTuple):
    norm: float  # of the true gradients
    divisor: float  # of the gradients as they stand, to unscale and clip them
    mean_share: float  # see Note [Token weights]
    edits_differed: bool  # and have been shared, so the device has skipped. See Note [Edits by some ranks].


class GradientPass:
    """Launches the pass, and waits for nothing until `read`. See Note [The skip decision].

    The gradients carry the loss scale `carried`, and are to be clipped to a norm of `limit`. `share` is this rank's
    part of the step's tokens, and `replicas` the number of ranks that a strategy other than ours averages over.
    """

    @torch.no_grad()
    def __init__(
        self,
        parameters: Sequence[Tensor],
        runtime: Runtime | None,
        carried: float = 1.0,
        limit: float | None = None,
        share: float | Tensor | None = None,
        replicas: int = 1,
        before_update: bool = False,
    ) -> None:
        self._before_update = before_update
        self._parameters, self._runtime, self._carried = parameters, runtime, carried
        with without_torch_function():
            self._gradients = [parameter.grad for parameter in parameters]
        self._signature: list[int] = []
        self._used: list[bool] = []
        self._means: list[tuple[Tensor, Tensor]] = []
        self._download: Download | None = None
        header = self._reduce_with_peers(runtime, share) if runtime else self._reduce_alone(share, replicas)
        self.device = header.device

        scale: Any = carried if share is None else header[1] * carried
        self._divisor: Tensor | None = None
        if limit:
            # As `clip_factor`, with the scale left in.
            self._divisor = header[0].sqrt().add_(1e-6 * scale).div_(limit).clamp_(min=scale)
        elif share is not None:
            self._divisor = scale
        elif carried != 1:
            self._divisor = header.new_full((), carried)
        self._has_share = share is not None
        self._header = header if self._divisor is None else torch.cat([header, self._divisor.view(1)])

    def _reduce_alone(self, share: float | Tensor | None, replicas: int) -> Tensor:
        """The header for a model that is whole, or that another strategy has sharded."""
        gradients = [gradient for gradient in self._gradients if gradient is not None]
        device, world = _place_of(self._parameters)
        header = _squares(gradients, device, world).view(1)
        if share is not None:
            header = torch.cat([header, header.new_zeros(1).add_(share)])
        if world > 1:
            dist.all_reduce(header)
        elif share is not None and replicas > 1:
            dist.all_reduce(header[1:])
        if share is not None:
            header[1:].div_(max(world, replicas))
        return header

    def _reduce_with_peers(self, runtime: Runtime, share: float | Tensor | None) -> Tensor:
        """The header: squares, mean share, the flags, the signature's bits, and the users of each parameter."""
        parameters, world = self._parameters, dist.get_world_size()
        whole = [parameter for parameter in parameters if not isinstance(parameter, DTensor)]
        pairs = zip(parameters, self._gradients, strict=True)
        early, shards = runtime.early_norm.take([g for p, g in pairs if g is not None and isinstance(p, DTensor)])
        unused, signature = runtime.take_unused(parameters), runtime.take_signature(parameters)
        self._used = [gradient is not None for gradient in self._gradients]
        if unused:
            self._used = [used and p not in unused for p, used in zip(parameters, self._used, strict=True)]
        if self._before_update:
            signature |= runtime.copy_edits.signature << _COLLECTIVE_BITS
        self._signature = [signature >> bit & 1 for bit in range(_SIGNATURE_BITS)]
        with without_torch_function():
            dtypes = {parameter.dtype for parameter in parameters}
        dtype = torch.float32 if dtypes.isdisjoint((torch.float64, torch.complex128)) else torch.float64

        flags = [flag.raised for flag in runtime.flags]
        own = upload(
            [share if isinstance(share, float) else 0.0, *flags, *self._signature, *self._used], dtype, runtime.device
        )
        if isinstance(share, Tensor):
            own[0] = share
        squares = torch.stack([_squares(shards, runtime.device, world), *early]).sum().to(dtype)
        flat = [_flat_gradient(parameter).to(runtime.device, dtype) / world for parameter in whole]
        vector = torch.cat([squares.view(1), own, *flat])
        dist.all_reduce(vector, group=runtime.private_group)
        header, means = vector[: 1 + len(own)], vector[1 + len(own) :]
        if whole:
            header[0] += means.square().sum()
            self._means = list(zip(whole, means.split([len(piece) for piece in flat]), strict=True))
        if share is not None:
            header[1].div_(world)
        return header

    @property
    def knows_gradients(self) -> bool:
        """Whether this rank can tell, before the read, which parameters have a gradient."""
        if self._runtime is None or all(self._used):
            return True
        return all(
            used or (gradient is None and (isinstance(parameter, DTensor) or not parameter.requires_grad))
            for parameter, gradient, used in zip(self._parameters, self._gradients, self._used, strict=True)
        )

    @torch.no_grad()
    def decide_on_device(self) -> tuple[Tensor | None, Tensor]:
        """Torch's `grad_scale` and `found_inf`, given `knows_gradients`. See Note [The update before the read]."""
        header, divisor = self._header, self._divisor
        self._download = Download(header)
        self._set_means([(parameter, mean) for parameter, mean in self._means if parameter.grad is not None])
        skip = header[0].lt(math.inf).logical_not_()
        if self._has_share:
            skip |= header[1] == 0
        if self._runtime is not None:
            # Where the ranks differ in a bit, its votes are neither none nor all.
            votes = header[2 + len(self._runtime.flags) :][:_SIGNATURE_BITS]
            skip |= votes.fmod(dist.get_world_size()).any()
        return None if divisor is None else divisor.float(), skip.float()

    @torch.no_grad()
    def read(self) -> Reading:
        values = (self._download or self._header).tolist()
        mean_share = values[1] if self._has_share else 1.0
        scale = self._carried * mean_share
        divisor = 1.0 if self._divisor is None else values.pop()
        differed = self._runtime is not None and self._follow_peers(self._runtime, *values[2:])
        return Reading(math.sqrt(values[0]) / scale if scale else 0.0, divisor, mean_share, differed)

    def _follow_peers(self, runtime: Runtime, *counts: float) -> bool:
        """Returns whether the ranks had edited different weights."""
        for flag in compress(runtime.flags, counts):
            flag.on_agreement()
        counts = counts[len(runtime.flags) :]
        votes, users, world = counts[:_SIGNATURE_BITS], counts[_SIGNATURE_BITS:], dist.get_world_size()
        unanimous = tuple([world * bit for bit in self._signature])
        if votes[:_COLLECTIVE_BITS] != unanimous[:_COLLECTIVE_BITS]:
            raise runtime.mismatch()
        if votes != unanimous:
            runtime.copy_edits.share()
        elif self._before_update:
            runtime.copy_edits.edited.clear()
        self._set_means(self._means)
        if not all(users):
            for parameter, count in zip(self._parameters, users, strict=True):
                if not count:
                    parameter.grad = None
        return votes != unanimous

    def _set_means(self, means: list[tuple[Tensor, Tensor]]) -> None:
        self._means = []
        for parameter, mean in means:
            if parameter.is_complex():
                mean = torch.view_as_complex(mean.view(-1, 2).clone())
            parameter.grad = mean.view(parameter.shape).to(parameter.device, parameter.dtype)


class KnownNorm:
    """The norm that the gradients had before the user's hooks. It stands while each rank's share of it does."""

    def __init__(self, parameters: Sequence[Tensor], norm: float, runtime: Runtime | None, may_change: bool) -> None:
        self.norm, self._runtime, self._may_change = norm, runtime, may_change
        if runtime and may_change:
            self._share = self._share_of(parameters, runtime)

    @torch.no_grad()
    def _share_of(self, parameters: Sequence[Tensor], runtime: Runtime) -> Tensor:
        """By value, since an edit need leave no other trace."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return _squares(gradients, runtime.device, dist.get_world_size())

    def holds_for(self, parameters: Sequence[Tensor]) -> bool:
        """The hosts agree on it. The gradients of weights that are not sharded must be averaged again in any case."""
        if not self._may_change:
            return True
        if self._runtime is None:
            return False
        is_same = torch.equal(self._share, self._share_of(parameters, self._runtime))
        has_whole = any(not isinstance(p, DTensor) and p.grad is not None for p in parameters)
        poll = self._runtime.agreement.collective_check.poll
        return not any(poll("past the hooks before the update", has_whole or not is_same))


def read_norm(parameters: Sequence[Tensor], runtime: Runtime | None) -> float:
    """The global L2 norm of the gradients as they stand. It is inf where their squares overflow."""
    return GradientPass(parameters, runtime).read().norm


@torch.no_grad()
def read_large_norm(parameters: Sequence[Tensor], runtime: Runtime | None) -> float:
    """For all ranks, after a norm of inf: a slow pass that tells large gradients from infinite ones."""
    device, world = (runtime.device, dist.get_world_size()) if runtime else _place_of(parameters)
    total = torch.zeros((), dtype=torch.float32, device=device)
    for parameter in parameters:
        if parameter.grad is not None:
            wide = parameter.grad.to(torch.promote_types(parameter.grad.dtype, torch.float32))
            total += _squares([wide * _SHRINK], device, world)
    if world > 1:
        dist.all_reduce(total)
    return math.sqrt(total.item()) / _SHRINK


def _place_of(parameters: Sequence[Tensor]) -> tuple[torch.device, int]:
    """Without our strategy: where to sum the squares, and over how many ranks."""
    for parameter in parameters:
        if isinstance(parameter, DTensor):
            return torch.device(parameter.device_mesh.device_type), dist.get_world_size()
    first = next((p for p in parameters if p.grad is not None), parameters[0] if parameters else None)
    return torch.device("cpu") if first is None else first.device, 1


@torch.no_grad()
def multiply_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    if factor != 1:
        multiply([local(parameter.grad) for parameter in parameters if parameter.grad is not None], factor)


@torch.no_grad()
def clamp_gradients(parameters: Iterable[Tensor], limit: float) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            local(parameter.grad).clamp_(-limit, limit)


def clip_factor(norm: float, limit: float | None) -> float:
    """What `torch.nn.utils.clip_grad_norm_` multiplies by."""
    return min(1.0, limit / (norm + 1e-6)) if limit else 1.0


@torch.no_grad()
def non_finite_flags(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """For each parameter, whether this rank's part of its gradient is not finite. The flags stay on the device."""
    return {p: ~_values(local(p.grad)).isfinite().all() for p in parameters if p.grad is not None}


def _squares(gradients: Iterable[Tensor], device: torch.device, world: int, join: bool = False) -> Tensor:
    """This rank's share of the sum of squares. Ranks that hold the same values split it.

    `join` reads neighbours in memory as one tensor. That changes the rounding, so it is for gradients that lie the
    same way in every run, resumed or not.
    """
    by_copies: defaultdict[int, list[Tensor]] = defaultdict(list)
    laid_out = [((spec := getattr(g, "_spec", None)) and (spec.mesh, spec.placements), g) for g in gradients]
    for layout, run in groupby(laid_out, itemgetter(0)):
        alike: list[Any] = [gradient for _, gradient in run]
        if layout is None:
            by_copies[world] += map(_values, alike)
            continue
        mesh, placements = layout
        if any(placement.is_partial() for placement in placements):
            by_copies[world] += [gradient.full_tensor() for gradient in alike]
        else:
            parts = math.prod([mesh.size(dim) for dim, p in enumerate(placements) if not p.is_replicate()])
            by_copies[world // parts] += [gradient._local_tensor for gradient in alike]
    shares = []
    for copies, tensors in by_copies.items():
        total = sum_of_squares(_joined(tensors) if join else tensors, device)
        shares.append(total if copies == 1 else total / copies)
    return sum(shares[1:], shares[0]) if shares else torch.zeros((), device=device)


def _joined(tensors: list[Tensor]) -> list[Tensor]:
    """One view of them all, if they lie end to end in one buffer, as FSDP2 leaves a group's gradients."""
    if set(map(type, tensors)) != {Tensor}:
        return tensors
    first = tensors[0]
    dtype, start = first.dtype, first.data_ptr()
    end = start
    for tensor in tensors:
        if tensor.data_ptr() != end or tensor.dtype != dtype or not tensor.is_contiguous():
            return tensors
        end += tensor.nbytes
    if first.untyped_storage().data_ptr() != tensors[-1].untyped_storage().data_ptr():
        return tensors
    return [first.as_strided(((end - start) // first.itemsize,), (1,))]


def _values(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _flat_gradient(parameter: Tensor) -> Tensor:
    return _values(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).reshape(-1)
