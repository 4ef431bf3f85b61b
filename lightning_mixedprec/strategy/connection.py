"""A run's process groups, from connecting the ranks to ending them together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_mixedprec.compat.launchers import init_process_group
from lightning_mixedprec.compat.lightning import ClusterEnvironment, reset_seed
from lightning_mixedprec.compat.process_groups import (
    backend_for,
    default_store,
    device_to_bind,
    host_of,
    naming_gloo_interface,
)
from lightning_mixedprec.distributed.collective_check import CollectiveCheck
from lightning_mixedprec.distributed.host_network import choose_gloo_interface
from lightning_mixedprec.distributed.mesh import MeshRequest, host_group, make_meshes, peers_host_group
from lightning_mixedprec.distributed.watchdog import Watchdog
from lightning_mixedprec.errors import SetupError, as_setup_error

_DEFAULT_TIMEOUT = timedelta(minutes=30)


def default_backend(device: torch.device, cpu_offload: bool) -> str:
    if device.type != "cuda":
        return "gloo"
    # Offloaded shards are CPU tensors, and a reduction over one, such as `weight.norm()`, is a collective.
    return "cuda:nccl,cpu:gloo" if cpu_offload else "nccl"


def _join_ranks(environment: ClusterEnvironment, backend: str, device: torch.device, timeout: timedelta) -> None:
    """Make the default group, unless the user or an earlier run has."""
    rank, size = environment.global_rank(), environment.world_size()
    options: dict[str, Any] = {}
    if not dist.is_initialized() and size > 1:
        # The store comes first, because gloo must know its interface before it makes a group.
        os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
        store, *_ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        options["store"] = dist.PrefixStore("default_pg", store)
        choose_gloo_interface(store, rank, size, host_of(store))
    elif dist.is_initialized() and dist.get_world_size() > 1 and backend_for("cpu") != "fake":
        choose_gloo_interface(default_store(), dist.get_rank(), dist.get_world_size(), host_of(default_store()))
    with naming_gloo_interface():
        init_process_group(environment, backend, timeout=timeout, device_id=device_to_bind(backend, device), **options)


class Connection:
    """Made for each run that shards. It outlives the run, for saves and direct calls, but its watchdog does not."""

    def __init__(
        self,
        environment: ClusterEnvironment,
        device: torch.device,
        backend: str,
        timeout: timedelta | None,
        request: MeshRequest,
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise SetupError(f"FSDP2Strategy shards on CUDA devices and CPUs, not on {device.type}. Use devices=1.")
        if "PL_GLOBAL_SEED" in os.environ:
            reset_seed()
        self._device, self._timeout = device, timeout or _DEFAULT_TIMEOUT
        _join_ranks(environment, backend, device, self._timeout)
        # A mesh makes its groups with the backend's own time-out, which for NCCL is a third of ours.
        self._sets_timeouts = timeout is not None or backend_for(device.type) == "nccl"
        if dist.get_world_size() != environment.world_size():
            raise SetupError(
                f"The process group has {dist.get_world_size()} ranks, but devices times num_nodes is "
                f"{environment.world_size()}. Make them agree."
            )
        with as_setup_error():
            self.meshes, self.host_group = make_meshes(request, device.type), host_group(self._timeout)
        whole = self.meshes.whole
        self.tensor_group = peers_host_group(whole, whole.size() // self.meshes.data.size(), self._timeout)
        self.batch_group = peers_host_group(whole, whole.size() // self.meshes.batches, self._timeout)
        self.collective_check = CollectiveCheck.of(self.host_group, device)
        self._groups: list[Any] = []
        self.adopt_new_groups()
        self.watchdog: Watchdog | None = self.collective_check.begin_run(self._groups, device)

    def adopt_new_groups(self) -> None:
        """Give the meshes' groups our time-out, and show them to the watchdog. Sharding may have added some."""
        hosts = self.host_group, self.tensor_group, self.batch_group, self.collective_check.private_group
        groups = dist.group.WORLD, *hosts, *self.meshes.groups
        self._groups[:] = [group for group in groups if group is not None]
        for group in self._groups:
            backends = {backend_for(device_type, group) for device_type in ("cpu", "cuda")}
            if self._sets_timeouts and backends & {"gloo", "nccl"}:  # others cannot change theirs
                group.set_timeout(self._timeout)

    @contextmanager
    def collective(self, activity: str | None, poll: bool) -> Iterator[None]:
        """One among only some ranks has no `activity`. See Note [Polls]."""
        with self.collective_check.naming_lost_contact():
            if activity is not None and poll:
                self.collective_check.poll(activity)
            elif activity is not None:
                self.collective_check.announce(activity)
            try:
                yield
            finally:
                self.collective_check.check()  # an aborted collective returns garbage

    def fail(self, exception: BaseException) -> bool:
        """End the run on every rank. Returns whether they have all heard."""
        try:
            if self.watchdog is not None and isinstance(exception, Exception):
                return self.watchdog.fail(exception)
            if self.watchdog is not None:
                self.watchdog.leave()
            return True
        finally:
            self.stop_watching()

    def finish(self) -> None:
        if self.watchdog is not None and dist.is_initialized():
            self.collective_check.finish_run()  # if it raises, Lightning calls `on_exception`
        self.stop_watching()

    def stop_watching(self) -> None:
        watchdog, self.watchdog = self.watchdog, None
        if watchdog is not None:
            self.collective_check.forget_run(watchdog)
