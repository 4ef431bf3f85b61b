"""The part of the strategy that starts the ranks, connects them and ends them together."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.utilities import rank_zero_only
from lightning_utilities.core.rank_zero import rank_zero_only as utilities_rank_zero_only
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from typing_extensions import override

from lightning_mixedprec.compat import launchers as private
from lightning_mixedprec.compat.process_groups import naming_gloo_interface
from lightning_mixedprec.compat.trainer import set_device_mesh
from lightning_mixedprec.core.parsing import is_unset, parse_bool, parse_choice, parse_count, parse_duration
from lightning_mixedprec.distributed.collective_check import RollCall
from lightning_mixedprec.distributed.mesh import Meshes, MeshRequest, make_meshes, side_group
from lightning_mixedprec.distributed.watchdog import Watchdog
from lightning_mixedprec.errors import SetupError, as_setup_error
from lightning_mixedprec.parallelize.user_layout import mentions_mesh
from lightning_mixedprec.planning.settings import MeshShape
from lightning_mixedprec.strategy.checkpointing import CheckpointingStrategy

_DEFAULT_TIMEOUT = timedelta(minutes=30)


class RanksStrategy(CheckpointingStrategy):
    cpu_offload: bool

    def __init__(
        self,
        *,
        replicate_size: object,
        tensor_parallel_size: object,
        device_mesh: object,
        shard_single_device: object,
        timeout: object,
        process_group_backend: str | None,
        start_method: object,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        with as_setup_error():
            self.replicate_size = 1 if is_unset(replicate_size) else parse_count(replicate_size, "replicate_size")
            self.tensor_parallel_size = (
                1 if is_unset(tensor_parallel_size) else parse_count(tensor_parallel_size, "tensor_parallel_size")
            )
            self._mesh_request = MeshRequest.parse(device_mesh, self.replicate_size, self.tensor_parallel_size)
            self.shard_single_device = parse_bool(shard_single_device, "shard_single_device", default=False)
            self.timeout = None if is_unset(timeout) else parse_duration(timeout, "timeout")
            default_method = "fork" if private.IS_INTERACTIVE else "popen"
            methods = ("popen", "spawn", "fork", "forkserver")
            self.start_method = (
                default_method if is_unset(start_method) else parse_choice(start_method, "start_method", methods)
            )
        self.process_group_backend = (
            None if is_unset(process_group_backend) else str(process_group_backend).strip().lower()
        )
        self.num_nodes = 1
        self.meshes: Meshes | None = None
        self._cpu_group: dist.ProcessGroup | None = None
        self._roll_call: RollCall | None = None
        self._watchdog: Watchdog | None = None

    @property
    @override
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank if self.num_processes > 1 else 0]

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def mesh_shape(self) -> MeshShape:
        wants_mesh = self.lightning_module is not None and mentions_mesh(self.lightning_module)
        with as_setup_error():
            return self._mesh_request.shape_for(self.world_size, self.shard_single_device or wants_mesh)

    @property
    def device_mesh(self) -> DeviceMesh | None:
        return self.meshes.whole if self.meshes else None

    @property
    def shard_mesh(self) -> DeviceMesh | None:
        return self.meshes.data if self.meshes else None

    @property
    def cpu_group(self) -> dist.ProcessGroup | None:
        return self._cpu_group

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        # Ranks of one tensor-parallel group must see the same batch.
        if self.meshes is None:
            return {"num_replicas": 1, "rank": 0}
        return {"num_replicas": self.meshes.data.size(), "rank": self.meshes.data_rank}

    def set_world_ranks(self) -> None:
        if self.cluster_environment is not None:
            self.cluster_environment.set_global_rank(self.node_rank * self.num_processes + self.local_rank)
            self.cluster_environment.set_world_size(self.num_nodes * self.num_processes)
        rank_zero_only.rank = utilities_rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    @override
    def _configure_launcher(self) -> None:
        # This also refuses a mesh that does not fit, before any process starts.
        if self.mesh_shape.sharded and self.is_distributed:
            private.set_launcher(self, self.start_method)
        environment = self.cluster_environment
        # A launcher that starts fewer processes than there are devices would leave the others idle, unnoticed.
        if environment is not None and environment.creates_processes_externally and self.num_processes > 1:
            with as_setup_error():
                environment.validate_settings(self.num_processes, self.num_nodes)

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._forget_run()  # one whose own clean-up raised
        self.set_world_ranks()
        if not self.mesh_shape.sharded:
            self.meshes = self._cpu_group = self._roll_call = None
            return
        device, timeout = self.root_device, self.timeout or _DEFAULT_TIMEOUT
        if device.type not in ("cpu", "cuda"):
            raise SetupError(f"FSDP2Strategy shards on CUDA devices and CPUs, not on {device.type}. Use devices=1.")
        if "PL_GLOBAL_SEED" in os.environ:
            reset_seed()
        # Offloaded shards are CPU tensors, and a reduction over one, such as `weight.norm()`, is a collective.
        on_cuda = "cuda:nccl,cpu:gloo" if self.cpu_offload else "nccl"
        backend = self.process_group_backend or (on_cuda if device.type == "cuda" else "gloo")
        assert self.cluster_environment is not None and self.lightning_module is not None
        device_id = device if backend == "nccl" else None
        with naming_gloo_interface():
            private.init_process_group(self.cluster_environment, backend, timeout=timeout, device_id=device_id)
        if dist.get_world_size() != self.world_size:
            raise SetupError(
                f"The process group has {dist.get_world_size()} ranks, but devices times num_nodes is "
                f"{self.world_size}. Make them agree."
            )
        with as_setup_error():
            self.meshes, self._cpu_group = make_meshes(self._mesh_request, device.type), side_group(timeout)
        groups: list[Any] = [dist.group.WORLD, self._cpu_group, *self.meshes.groups]
        # A mesh makes its groups with the backend's own time-out, which for NCCL is a third of ours.
        for group in groups if self.timeout or "nccl" in backend else ():
            if any(name in dist.get_backend(group) for name in ("gloo", "nccl")):  # others cannot change theirs
                group.set_timeout(timeout)
        self._roll_call = RollCall.of(self._cpu_group, device)
        self._watchdog = self._roll_call.begin_run(groups, device)
        set_device_mesh(self.lightning_module, self.meshes.whole)

    @contextmanager
    def _collective(self, activity: str | None, poll: bool = False) -> Iterator[None]:
        """Surrounds each collective that Lightning or the user asks for. One among some ranks has no `activity`."""
        if (roll_call := self._roll_call) is None or not self._connected:
            yield
            return
        with roll_call.naming_lost_contact():
            if activity is not None:
                roll_call.poll(activity) if poll else roll_call.announce(activity)
            try:
                yield
            finally:
                roll_call.check()  # an aborted collective returns garbage

    def _naming_lost_contact(self) -> AbstractContextManager[None]:
        return self._roll_call.naming_lost_contact() if self._roll_call else nullcontext()

    @property
    def _connected(self) -> bool:
        return self.is_distributed and dist.is_initialized()

    @override
    def barrier(self, name: str | None = None) -> None:
        if self._connected:
            with self._collective("waiting at a barrier"):
                dist.barrier(device_ids=[self.root_device.index] if "nccl" in dist.get_backend() else None)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        box = [obj]
        if self._connected:
            with self._collective(f"broadcasting an object from rank {src}"):
                dist.broadcast_object_list(box, src)
        return box[0]

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not (self._connected and isinstance(tensor, Tensor)):
            return tensor
        with self._collective(_if_all_ranks(group, "reducing a value, as self.log(sync_dist=True) does")):
            value = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            return private.reduce_tensor(value.to(self.root_device), group, reduce_op=reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not self._connected:
            return tensor
        with self._collective(_if_all_ranks(group, "calling all_gather")):
            return super().all_gather(tensor, group, sync_grads)

    @override
    def on_exception(self, exception: BaseException) -> None:
        if (watchdog := self._watchdog) is None:
            return
        try:
            if not isinstance(exception, Exception):
                watchdog.leave()
            elif not watchdog.fail(exception) and self.root_device.type == "cuda":
                private.kill_launched_processes(self)  # they may be blocked where no abort reaches
        finally:
            self._forget_run()

    def _finish_run(self) -> None:
        if self._roll_call and self._watchdog and self._connected:
            self._roll_call.finish_run()  # if it raises, Lightning calls `on_exception`
        self._forget_run()

    def _forget_run(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if self._roll_call and watchdog:
            self._roll_call.forget_run(watchdog)


def _if_all_ranks(group: Any, activity: str) -> str | None:
    return activity if group is None or group is dist.group.WORLD else None
