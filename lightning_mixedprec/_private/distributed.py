"""Private helpers of Lightning and torch for starting processes and talking between them."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.fabric.utilities.distributed import _init_dist_connection, _sync_ddp_if_available
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from lightning.pytorch.strategies.launchers.subprocess_script import _SubprocessScriptLauncher
from torch import Tensor
from torch.distributed import distributed_c10d

IS_INTERACTIVE = _IS_INTERACTIVE
init_process_group = _init_dist_connection
reduce_tensor = _sync_ddp_if_available


@contextmanager
def naming_gloo_interface() -> Iterator[None]:
    """Surrounds the making of a group. Gloo finds its own address, and may fail where NCCL works."""
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise RuntimeError(
            "The ranks could not connect over gloo, which FSDP2Strategy uses between hosts, also beside NCCL. Gloo "
            "ignores NCCL_SOCKET_IFNAME and takes the address of the host's name, which may be a loopback address.\n"
            "On every node, set GLOO_SOCKET_IFNAME to a network interface that the other nodes can reach, as in "
            f"GLOO_SOCKET_IFNAME=eth0; `ip addr` lists them.\nThe error was: {error}"
        ) from error


def new_host_group(timeout: timedelta | None) -> dist.ProcessGroup:
    # Torch's fake backend plays one rank of many, and has no peers for gloo to connect to.
    with naming_gloo_interface():
        return dist.new_group(backend="fake" if dist.get_backend() == "fake" else "gloo", timeout=timeout)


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


class _ReturningLauncher(_MultiProcessingLauncher):
    """Hands the trained weights back to the main process, whole and in their storage dtypes."""

    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        if trainer.state.fn == "fit":
            trainer.strategy.unshard_model()  # type: ignore[attr-defined]
        return super()._collect_rank_zero_results(trainer, results)

    def _recover_results_in_main_process(self, worker_output: Any, trainer: Trainer) -> None:
        if worker_output.weights_path is not None:
            trained = self._strategy.checkpoint_io.load_checkpoint(worker_output.weights_path)
            for name, tensor in trainer.lightning_module.state_dict(keep_vars=True).items():
                if isinstance(tensor, Tensor) and name in trained:
                    tensor.data = tensor.data.to(torch.promote_types(tensor.dtype, trained[name].dtype))
        super()._recover_results_in_main_process(worker_output, trainer)


def set_launcher(strategy: Any, start_method: str) -> None:
    environment = strategy.cluster_environment
    if start_method != "popen":
        strategy._launcher = _ReturningLauncher(strategy, start_method=start_method)  # type: ignore[arg-type]
    elif not environment.creates_processes_externally:
        strategy._launcher = _SubprocessScriptLauncher(environment, strategy.num_processes, strategy.num_nodes)


def report_device(root: torch.nn.Module, device: torch.device) -> None:
    """Set Lightning's `self.device`, which otherwise follows only a call of `module.to`."""
    _update_properties(root, device=device)


def kill_launched_processes(strategy: Any) -> None:
    if isinstance(strategy.launcher, _SubprocessScriptLauncher):
        strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
