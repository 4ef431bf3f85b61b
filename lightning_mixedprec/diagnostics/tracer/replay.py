"""Running a batch again under a watch, with no effect on the run. Every rank must do it: gathers are collectives."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_mixedprec.checkpoint.resume import randomness
from lightning_mixedprec.compat.lightning import (
    DDPStrategy,
    LightningModule,
    SingleDeviceStrategy,
    Trainer,
    is_param_in_hook_signature,
)
from lightning_mixedprec.compat.modules import own_attributes
from lightning_mixedprec.compat.patch import MethodPatch, do_nothing
from lightning_mixedprec.compat.trainer import at_global_step
from lightning_mixedprec.core.autocast import without_autocast
from lightning_mixedprec.diagnostics.tracer.rewind import off_the_record
from lightning_mixedprec.diagnostics.tracer.snapshot import restoring
from lightning_mixedprec.diagnostics.watch.operations import Watch, loss_in
from lightning_mixedprec.diagnostics.watch.steps import has_our_plugin
from lightning_mixedprec.parallelize.parallelized import Parallelized
from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy


@dataclass(frozen=True)
class Moment:
    """All that is needed to run a batch as it ran."""

    batch: Any
    other_arguments: tuple[Any, ...]
    batch_idx: int
    step: int
    random_state: dict[str, Any]
    attributes: dict[str, Any]  # the LightningModule's own counters and carried tensors

    @classmethod
    def now(cls, module: LightningModule, batch: Any, others: tuple[Any, ...], index: int, clone: bool) -> "Moment":
        kinds = (int, float, Tensor)
        attributes = {name: value for name, value in own_attributes(module).items() if isinstance(value, kinds)}
        state = randomness.capture(module.device)
        return cls(_copy(batch, clone), others, index, module.global_step, state, attributes)


def _copy(batch: Any, clone: bool) -> Any:
    """With containers of its own, since steps pop from them."""
    return apply_to_collection(batch, Tensor, lambda tensor: tensor.clone() if clone else tensor, allow_frozen=True)


def obstacle_to_replay(trainer: Trainer) -> str | None:
    module, strategy = trainer.lightning_module, trainer.strategy
    if not isinstance(strategy, (FSDP2Strategy, DDPStrategy, SingleDeviceStrategy)):
        return f"{type(strategy).__name__} runs its steps"
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        return "training_step fetches its own batches"
    if not module.automatic_optimization and not has_our_plugin(trainer):
        return "manual optimization without MixedPrecisionPlugin applies the bad update first"
    return None


def replay(trainer: Trainer, moment: Moment, watch: Watch) -> None:
    """Forward and backward with an unscaled loss, so that what overflows is not the scale's doing."""
    module = trainer.lightning_module
    applied = Parallelized.of(module) if isinstance(trainer.strategy, FSDP2Strategy) else None
    runtime = applied.runtime if applied else None

    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        watch.note_manual_loss(loss)
        with (
            applied.not_direct() if applied else nullcontext(),
            runtime.backward(loss, kwargs) if runtime else nullcontext(),
            without_autocast(module.device.type),
        ):
            watch.backward(module.backward, loss, *args, **kwargs)

    with (
        restoring(module),
        off_the_record(runtime.model) if runtime else nullcontext(),
        at_global_step(trainer, moment.step),
        _silenced(trainer, backward),
        torch.enable_grad(),
    ):
        vars(module).update(moment.attributes)
        randomness.restore(moment.random_state, module.device)
        # The module itself rather than DDP's wrapper, so that DDP expects no gradients.
        with applied.step(True) if applied else nullcontext(), trainer.precision_plugin.forward_context():
            output = watch.forward(module.training_step, _copy(moment.batch, True), *moment.other_arguments)
        if module.automatic_optimization and (loss := loss_in(output)) is not None:
            backward(loss / trainer.accumulate_grad_batches)


@contextmanager
def _silenced(trainer: Trainer, backward: Callable[..., None]) -> Iterator[None]:
    """Nothing is logged, and nothing that `training_step` steps by hand moves."""
    module = trainer.lightning_module
    muted: list[tuple[object, str]] = [(module, "log"), (module, "print"), (trainer.precision_plugin, "clip_gradients")]
    muted += [(logger, "log_metrics") for logger in trainer.loggers]
    muted += [(config.scheduler, "step") for config in trainer.lr_scheduler_configs]
    muted += [(optimizer, "step") for optimizer in trainer.optimizers]
    with ExitStack() as stack:
        for owner, name in muted:
            stack.enter_context(MethodPatch(owner, name, do_nothing))
        stack.enter_context(MethodPatch(module, "manual_backward", partial(_instead, backward)))
        stack.enter_context(MethodPatch(trainer.strategy, "optimizer_step", _only_the_closure))
        yield


def _instead(function: Callable[..., None], method: Any, *args: Any, **kwargs: Any) -> None:
    function(*args, **kwargs)


def _only_the_closure(method: Any, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
    return closure()
