"""What torch keeps private about process groups."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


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
