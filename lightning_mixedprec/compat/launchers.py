"""Private helpers of Lightning and torch for starting processes and talking between them."""

import signal
from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.lightning import (
    _IS_INTERACTIVE,
    Trainer,
    _init_dist_connection,
    _MultiProcessingLauncher,
    _SubprocessScriptLauncher,
    _sync_ddp_if_available,
    _update_properties,
)

IS_INTERACTIVE = _IS_INTERACTIVE
init_process_group = _init_dist_connection
reduce_tensor = _sync_ddp_if_available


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
