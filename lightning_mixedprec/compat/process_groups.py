"""What torch keeps private about process groups."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d


def device_to_bind(backend: str, device: torch.device) -> torch.device | None:
    """`init_process_group`'s `device_id`.

    From torch 2.15 NCCL that is given none takes the GPU with the local rank's number, which `devices=[2, 3]` does not
    use. Before that it waits for the first tensor, and a group with a gloo half is better left so: once it is bound,
    meshes split it, and hand NCCL's options to gloo.
    """
    guesses = torch.__version__ >= "2.15"
    return device if backend == "nccl" or (guesses and "nccl" in backend and device.type == "cuda") else None


def backend_for(device_type: str, group: dist.ProcessGroup | None = None) -> str | None:
    """What carries the group's tensors of that type. `get_backend` says "undefined" where the maker named none."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return next((backend for device, _, backend in pairs if device == device_type), None)


def host_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def all_groups() -> list[dist.ProcessGroup]:
    """Also those that FSDP2 and the user have made."""
    return list(distributed_c10d._world.pg_names)


def collective_counter(device: torch.device) -> Callable[[], int]:
    """How many collectives this rank has started on the default group, whoever asked for them."""
    return distributed_c10d._get_default_group()._get_backend(device)._get_sequence_number_for_group  # type: ignore[attr-defined]


def forget_groups() -> None:
    """After an abort. At exit, Lightning would otherwise shut them down in good order, which waits for the others."""
    with suppress(RuntimeError):
        distributed_c10d._abort_process_group()


def outside_dispatch_modes() -> AbstractContextManager[None]:
    return torch._C._DisableTorchDispatch()


@contextmanager
def naming_gloo_interface() -> Iterator[None]:
    """Surrounds the making of a group. Gloo may fail where NCCL works."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise RuntimeError(
            "The ranks could not connect over gloo, which FSDP2Strategy uses between hosts, also beside NCCL. It tried "
            f"{os.environ.get('GLOO_SOCKET_IFNAME') or 'the address of this host'}.\n"
            "On every node, set GLOO_SOCKET_IFNAME to a network interface that the other nodes can reach, as in "
            f"GLOO_SOCKET_IFNAME=eth0; `ip addr` lists them.\nThe error was: {error}"
        ) from error


def new_host_group(timeout: timedelta | None) -> dist.ProcessGroup:
    # Torch's fake backend plays one rank of many, and has no peers for gloo to connect to.
    with naming_gloo_interface():
        return dist.new_group(backend="fake" if backend_for("cpu") == "fake" else "gloo", timeout=timeout)


def new_host_subgroup(members: list[list[int]], timeout: timedelta) -> dist.ProcessGroup:
    """This rank's, of a group for each list."""
    with naming_gloo_interface():
        return dist.new_subgroups_by_enumeration(members, timeout, "gloo")[0]


def broadcast_tensors(tensors: Sequence[Tensor]) -> None:
    """Overwrite `tensors` with rank 0's, in few collectives and without touching their version counters."""
    # As bytes, because the backends lack some dtypes.
    parts = [tensor.data for tensor in tensors if tensor.numel()]
    flat = [part.contiguous().reshape(-1) for part in parts]
    if flat:
        dist._broadcast_coalesced(
            distributed_c10d._get_default_group(), [values.view(torch.uint8) for values in flat], 2**25, 0
        )
    for part, values in zip(parts, flat, strict=True):
        if not part.is_contiguous():
            part.copy_(values.view(part.shape))


# For a dispatch mode that answers collectives.


def group_of(arguments: Sequence[Any]) -> dist.ProcessGroup:
    boxes = (value for value in arguments if isinstance(value, torch.ScriptObject))
    return dist.ProcessGroup.unbox(next(box for box in boxes if box._type().name() == "ProcessGroup"))  # type: ignore[attr-defined]


def sums(operation: Any) -> bool:
    return operation.op() == dist.ReduceOp.SUM.value


def finished_work(group: dist.ProcessGroup) -> Any:
    return group.allreduce([torch.zeros(1)]).boxed()


@contextmanager
def playing_first_of(ranks: int) -> Iterator[None]:
    """Torch's fake backend stands for the others."""
    import_module("torch.testing._internal.distributed.fake_pg")
    dist.init_process_group("fake", rank=0, world_size=ranks, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()
