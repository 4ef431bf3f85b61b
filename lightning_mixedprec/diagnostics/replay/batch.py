"""Running a batch again under a watch, with no effect on the run. Every rank must do it: gathers are collectives."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_mixedprec.compat.lightning import (
    LightningModule,
    Trainer,
    is_param_in_hook_signature,
)
from lightning_mixedprec.compat.modules import own_attributes
from lightning_mixedprec.compat.operations import measuring
from lightning_mixedprec.compat.patch import MethodPatch, do_nothing
from lightning_mixedprec.compat.trainer import at_global_step
from lightning_mixedprec.diagnostics.replay.snapshot import restoring
from lightning_mixedprec.diagnostics.training import (
    capture_random_state,
    extra_backward,
    extra_forward,
    has_known_strategy,
    has_our_plugin,
    off_the_record,
    restore_random_state,
)
from lightning_mixedprec.diagnostics.watch.operations import Watch, loss_in


@dataclass(frozen=True)
class RecordedBatch:
    """All that is needed to run a batch as it ran."""

    batch: Any
    other_arguments: tuple[Any, ...]
    batch_idx: int
    step: int
    random_state: dict[str, Any]
    attributes: dict[str, Any]  # the LightningModule's own counters and carried tensors

    @classmethod
    def now(
        cls, module: LightningModule, batch: Any, others: tuple[Any, ...], index: int, clone: bool
    ) -> "RecordedBatch":
        kinds = (int, float, Tensor)
        attributes = {name: value for name, value in own_attributes(module).items() if isinstance(value, kinds)}
        state = capture_random_state(module.device)
        return cls(_copy(batch, clone), others, index, module.global_step, state, attributes)


def _copy(batch: Any, clone: bool) -> Any:
    """With containers of its own, since steps pop from them."""
    return apply_to_collection(batch, Tensor, lambda tensor: tensor.clone() if clone else tensor, allow_frozen=True)


def obstacle_to_replay(trainer: Trainer) -> str | None:
    module, strategy = trainer.lightning_module, trainer.strategy
    if not has_known_strategy(trainer):
        return f"{type(strategy).__name__} runs its steps"
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        return "training_step fetches its own batches"
    if not module.automatic_optimization and not has_our_plugin(trainer):
        return "manual optimization without MixedPrecisionPlugin applies the bad update first"
    return None


def can_replay_validation(trainer: Trainer) -> bool:
    fetches = is_param_in_hook_signature(trainer.lightning_module.validation_step, "dataloader_iter", explicit=True)
    return has_known_strategy(trainer) and not fetches


def replay(
    trainer: Trainer,
    recorded: RecordedBatch,
    watch: Watch,
    scale: float = 1.0,
    context: AbstractContextManager[None] | None = None,
) -> None:
    """Forward and backward, within `context`. By default unscaled, so that what overflows is not the scale's doing."""
    module = trainer.lightning_module

    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        watch.note_manual_loss(loss)
        if scale != 1:
            loss = loss.float() * scale
        with extra_backward(trainer, loss, kwargs):
            watch.backward(module.backward, loss, *args, **kwargs)

    with _as_it_was(trainer, recorded, backward), torch.enable_grad(), context or nullcontext():
        # The module itself rather than DDP's wrapper, so that DDP expects no gradients.
        with extra_forward(trainer):
            output = watch.forward(module.training_step, _copy(recorded.batch, True), *recorded.other_arguments)
        if module.automatic_optimization and (loss := loss_in(output)) is not None:
            backward(loss / trainer.accumulate_grad_batches)


def replay_validation(trainer: Trainer, recorded: RecordedBatch, watch: Watch) -> None:
    step = trainer.lightning_module.validation_step
    with _as_it_was(trainer, recorded, do_nothing), extra_forward(trainer, training=False):

        def log(method: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(value, Tensor):
                with measuring():
                    watch.on_loss(value)

        with MethodPatch(trainer.lightning_module, "log", log):
            watch.forward(step, _copy(recorded.batch, True), *recorded.other_arguments)


@contextmanager
def _as_it_was(trainer: Trainer, recorded: RecordedBatch, backward: Callable[..., None]) -> Iterator[None]:
    module = trainer.lightning_module
    with (
        restoring(module),
        off_the_record(trainer),
        at_global_step(trainer, recorded.step),
        _silenced(trainer, backward),
    ):
        vars(module).update(recorded.attributes)
        restore_random_state(recorded.random_state, module.device)
        yield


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
