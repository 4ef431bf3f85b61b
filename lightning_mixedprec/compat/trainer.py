"""Private parts of Lightning's Trainer, loops and launchers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_mixedprec.compat.lightning import (
    LightningModule,
    Precision,
    ThroughputMonitor,
    Trainer,
    WeightAveraging,
    _MultiProcessingLauncher,
    get_available_flops,
    is_overridden,
    lightning,
)
from lightning_mixedprec.compat.patch import MethodPatch, Patch, do_nothing
from lightning_mixedprec.compat.versions import require, require_overrides, warn_if_untested


def check_lightning(trainer: Trainer) -> None:
    """Everything of Lightning's that the strategy overrides or sets."""
    warn_if_untested(lightning.__name__)
    epoch_loop = trainer.fit_loop.epoch_loop
    for kind in type(trainer.strategy).__mro__:
        if kind.__module__.startswith("lightning_mixedprec."):
            require_overrides(kind)
    require(trainer.strategy, "_launcher", "_lightning_module", "_optimizers")
    require(trainer.lightning_module, "_device_mesh")
    require(trainer._signal_connector, "_sigterm_notifier_fn", "received_sigterm")
    require(trainer.fit_loop, "_restarting")
    require(epoch_loop, "on_run_start", "_broadcast_sigterm_tensor")
    require(trainer.predict_loop, "inference_mode", "on_run_start", "on_run_end")
    require(epoch_loop.val_loop, "inference_mode", "on_run_start", "on_run_end", "_store_dataloader_outputs")
    require(WeightAveraging, "_swap_models")
    require(_MultiProcessingLauncher, "_collect_rank_zero_results", "_recover_results_in_main_process")


def run_hooks_before_step(plugin: Precision, module: LightningModule, optimizer: Optimizer) -> None:
    """`on_before_optimizer_step` of the callbacks and the module, then `configure_gradient_clipping`."""
    plugin._after_closure(module, optimizer)


def count_as_stepped(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that it was called before an optimizer that skipped its first steps."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


@contextmanager
def staying_in_place(strategy: Any) -> Iterator[None]:
    """Hide the module and the optimizers from a teardown that would move them to the CPU."""
    with Patch(strategy, "_lightning_module", None), Patch(strategy, "_optimizers", []):
        yield


def still_logged(trainer: Trainer, key: str) -> bool:
    """Whether Lightning still has a value for `key`, which is "hook.name"."""
    results: Any = trainer._results
    return key in results and not results[key].has_reset


def log_on_host(module: LightningModule, name: str, value: float) -> None:
    """From `on_train_batch_end`, for this step, so that a logger's read does not wait for the device.

    Lightning would search its record of the name for tensors to move. That takes most of the call, at a time when the
    GPU has run out of work.
    """
    results: Any = module.trainer._results
    key = f"on_train_batch_end.{name}"
    is_there = key in results and results[key].is_tensor and results[key].value.is_cpu
    with Patch(results[key], "to", do_nothing) if is_there else nullcontext():
        module.log(name, torch.tensor(float(value), device="cpu"), on_step=True, on_epoch=False, batch_size=1)


def running_loaders(trainer: Any) -> list[Any]:
    """Those of the loop that is running."""
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    return [] if combined is None else combined.flattened


def logs_step(trainer: Any, later: int) -> bool:
    """At the end of a batch that has stepped: whether the loggers get the step that is so much `later`."""
    return (trainer.fit_loop.epoch_loop._batches_that_stepped + 1 + later) % (trainer.log_every_n_steps or 50) == 0


def set_available_flops(trainer: Trainer, dtype: torch.dtype) -> None:
    """Lightning's `ThroughputMonitor` takes a precision plugin that it does not know for fp32."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ThroughputMonitor) and dtype in (torch.bfloat16, torch.float16, torch.int8):
            flops = get_available_flops(trainer.strategy.root_device, dtype)
            callback.available_flops = flops
            for throughput in callback._throughputs.values():
                throughput.available_flops = flops


def unlog(trainer: Trainer, prefix: str) -> None:
    """Lightning would send a logger the last value of a name again at every later step."""
    results: Any = trainer._results
    for key in [key for key, result in results.items() if result.meta.name.startswith(prefix)]:
        del results[key]


def trainer_of(module: Any) -> Trainer | None:
    return getattr(module, "_trainer", None)


def set_device_mesh(module: LightningModule, mesh: Any) -> None:
    module._device_mesh = mesh


def layer_sync_of(strategy: Any) -> Any:
    return strategy._layer_sync


def place_in_window(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches


def starts_accumulation_window(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0


def hook_evaluation_loops(
    trainer: Trainer, at_start: Callable[[], None], after_loader: Callable[[], None], at_end: Callable[[], None]
) -> ExitStack:
    """Call back where Lightning has no hook: after all start hooks, and between a rank's last batch and the metrics.

    The loops also leave inference mode, which FSDP2 does not support, for `no_grad`. Returns what undoes it.
    """
    evaluating = [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]
    loops: list[Any] = [*evaluating, trainer.predict_loop]
    patches = ExitStack()
    for loop in loops:
        patches.enter_context(Patch(loop, "inference_mode", False))
        patches.enter_context(MethodPatch(loop, "on_run_start", _followed_by, at_start))
        patches.enter_context(MethodPatch(loop, "on_run_end", _preceded_by, at_end))
    for loop in evaluating:
        patches.enter_context(MethodPatch(loop, "_store_dataloader_outputs", _preceded_by, after_loader))
    return patches


def _followed_by(method: Callable[[], None], hook: Callable[[], None]) -> None:
    method()
    hook()


def _preceded_by(method: Callable[[], Any], hook: Callable[[], None]) -> Any:
    hook()
    return method()


def ends_accumulation_window(module: LightningModule) -> bool:
    return not module.trainer.fit_loop._should_accumulate()


def goes_straight_to_update(module: LightningModule) -> bool:
    """Whether the coming backward pass ends its accumulation window, with none of the module's code around it."""
    overridden = any(is_overridden(hook, module, LightningModule) for hook in ("backward", "optimizer_step"))
    return not overridden and ends_accumulation_window(module)


@contextmanager
def at_global_step(trainer: Trainer, step: int) -> Iterator[None]:
    loop = trainer.fit_loop.epoch_loop
    automatic = trainer.lightning_module.automatic_optimization
    progress = (
        loop.automatic_optimization.optim_progress.optimizer.step
        if automatic
        else loop.manual_optimization.optim_step_progress
    )
    now, progress.total.completed = progress.total.completed, step
    try:
        yield
    finally:
        progress.total.completed = now


def surround_run(trainer: Any, context: Callable[[], AbstractContextManager[None]]) -> Patch:
    """All of a run's loops and their hooks."""
    return MethodPatch(trainer, "_run_stage", _inside, context)


def _inside(method: Callable[[], Any], context: Callable[[], AbstractContextManager[None]]) -> Any:
    with context():
        return method()


def preparing_data_alone(trainer: Trainer, module: LightningModule) -> Patch:
    """Lightning would wait for the other ranks in a gloo group of its own."""
    return Patch(trainer._data_connector, "prepare_data", module.prepare_data)
