"""The gradient pass: one read of the gradients, one all-reduce and one read by the host.

Note [The skip decision]
    Every rank adds the squares of its shards into one all-reduce over all ranks. An inf or NaN anywhere makes the sum
    non-finite everywhere, so the norm is also the skip decision, and all ranks take the same one. The same vector
    carries a used bit for each parameter, a signature of the collectives that the rank ran, whether it got a SIGTERM,
    and the gradients of the few parameters that are not sharded.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.foreach import multiply, sum_of_squares
from lightning_mixedprec.core.dtensors import local
from lightning_mixedprec.fsdp.runtime import Runtime

_SIGNATURE_BITS = 32


def read_early(peers: Runtime, wanted: bool) -> None:
    """Have the coming backward pass do the reading for `read_norm`, group by group."""
    peers.early_norm.begin(partial(_squares, device=peers.device, world=dist.get_world_size()) if wanted else None)


@torch.no_grad()
def read_norm(parameters: Sequence[Tensor], peers: Runtime | None) -> float:
    """The global L2 norm of the gradients as they stand. See Note [The skip decision]."""
    if peers is None and not any(isinstance(parameter, DTensor) for parameter in parameters):
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        return math.sqrt(_squares(gradients, gradients[0].device, 1).item()) if gradients else 0.0
    world = dist.get_world_size()
    if peers is None:
        mesh = next(parameter.device_mesh for parameter in parameters if isinstance(parameter, DTensor))
        total = _squares((p.grad for p in parameters if p.grad is not None), torch.device(mesh.device_type), world)
        dist.all_reduce(total)
        return math.sqrt(total.item())

    whole = [parameter for parameter in parameters if not isinstance(parameter, DTensor)]
    early, covered = peers.early_norm.take(parameters)
    shards = (p.grad for p in parameters if p not in covered and p.grad is not None and isinstance(p, DTensor))
    unused, signature = peers.take_unused(parameters), peers.take_signature()
    flags = [peers.stop.raised, *(signature >> bit & 1 for bit in range(_SIGNATURE_BITS))]
    flags += [parameter.grad is not None and parameter not in unused for parameter in parameters]
    dtype = torch.float64 if any(p.dtype in (torch.float64, torch.complex128) for p in parameters) else torch.float32
    pieces = [
        torch.stack([_squares(shards, peers.device, world), *early]).sum().to(dtype).view(1),
        torch.tensor(flags, dtype=dtype).to(peers.device, non_blocking=True),
        *(_flat_gradient(parameter).to(peers.device, dtype) / world for parameter in whole),
    ]
    vector = torch.cat(pieces)
    dist.all_reduce(vector)
    header, means = vector[: 1 + len(flags)], vector[1 + len(flags) :]
    if whole:
        header[0] += means.square().sum()
    squares, stopping, *counts = header.tolist()

    if stopping:
        peers.stop.on_agreement()
    if any(votes != world * bit for votes, bit in zip(counts, flags[1 : 1 + _SIGNATURE_BITS], strict=False)):
        raise peers.mismatch()
    for parameter, mean in zip(whole, means.split([len(piece) for piece in pieces[2:]]), strict=False):
        if parameter.is_complex():
            mean = torch.view_as_complex(mean.view(-1, 2).clone())
        parameter.grad = mean.view(parameter.shape).to(parameter.device, parameter.dtype)
    for parameter, users in zip(parameters, counts[_SIGNATURE_BITS:], strict=True):
        if not users:
            parameter.grad = None
    return math.sqrt(squares)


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


def _squares(gradients: Iterable[Tensor], device: torch.device, world: int) -> Tensor:
    """This rank's share of the sum of squares. Ranks that hold the same values split it."""
    by_copies: defaultdict[int, list[Tensor]] = defaultdict(list)
    layout: tuple[object, object] = (None, None)
    for gradient in gradients:
        if not isinstance(gradient, DTensor):
            by_copies[world].append(_values(gradient))
            continue
        if gradient.device_mesh is not layout[0] or gradient.placements != layout[1]:
            if any(placement.is_partial() for placement in gradient.placements):
                by_copies[world].append(gradient.full_tensor())
                continue
            mesh, placements = layout = gradient.device_mesh, gradient.placements
            copies = world // math.prod(mesh.size(dim) for dim, p in enumerate(placements) if not p.is_replicate())
        by_copies[copies].append(gradient.to_local())
    shares = [sum_of_squares(tensors, device) / copies for copies, tensors in by_copies.items()]
    return sum(shares[1:], shares[0]) if shares else torch.zeros((), device=device)


def _values(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _flat_gradient(parameter: Tensor) -> Tensor:
    return _values(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).reshape(-1)
