"""From `plan`'s target and options to a rehearsal."""

import argparse
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_mixedprec.callbacks.freeze_parameters import FreezeParameters
from lightning_mixedprec.cli.config.classes import ClassSpec, described
from lightning_mixedprec.cli.config.planned import Planned, outline_of
from lightning_mixedprec.cli.config.target import Target, named_values
from lightning_mixedprec.cli.config.training import (
    build_data,
    build_module,
    lightning_hushed,
    read_data,
    update_settings,
)
from lightning_mixedprec.cli.forecast.batches import ModelTask, batch_of_shape, first_batch, parse_shape
from lightning_mixedprec.cli.forecast.rehearsal import Rehearsal
from lightning_mixedprec.cli.forecast.search import Forecast, forecast
from lightning_mixedprec.compat.lightning import Callback, LightningModule, is_overridden
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.names import modules_by_path, parameter_names
from lightning_mixedprec.core.parsing import is_unset, parse_list
from lightning_mixedprec.optim.adamw import MasterAdamW
from lightning_mixedprec.planning.memory_limit import MemoryLimit
from lightning_mixedprec.planning.optimizer_state import known_format, resolve_optimizer
from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy

_DEVICE = 80 * 10**9  # where nothing says
_BATCHES_THAT_DIFFER = 3  # in an accumulation window
_NAMING_MODULES = ("keep_fp32", "blocks", "activation_checkpointing", "parts")
# Of the machine that will train, and of its files.
_NOT_REHEARSED = ("process_group_backend", "start_method", "timeout", "async_save", "save_trainable_only")


def is_asked_for(target: Target, arguments: argparse.Namespace) -> bool:
    given = arguments.batch_shape, arguments.data, arguments.memory, target.strategy.get("memory_budget")
    return not all(map(is_unset, given))


def forecast_target(target: Target, planned: Planned, arguments: argparse.Namespace) -> Forecast | None:
    """None if there is no batch. Unless it was asked for, a failure is only a note."""
    read_data(target, arguments)
    strategy, model = FSDP2Strategy(**target.strategy), planned.model
    device = MemoryLimit.parse(arguments.memory, "--memory")
    if device is not None and device.amount <= 1:
        raise ValueError(f"--memory={arguments.memory!r} is a device's memory. Give it with its unit, as in 80GB.")
    memory = round(device.amount) if device else _DEVICE
    if strategy.memory_budget is not None:
        memory = min(strategy.memory_budget.bytes_of(memory), memory if device else 2**62)
    shape = None if arguments.batch_shape is None else parse_shape(arguments.batch_shape)
    if shape and arguments.data:
        raise ValueError("--batch-shape and --data each give the batch. Keep one.")
    has_step = isinstance(model, LightningModule) or isinstance(target.model, str)
    has_data = target.data or (isinstance(model, LightningModule) and is_overridden("train_dataloader", model))
    if not (has_step and (shape or has_data)):
        lack = "Pass --batch-shape or --data." if has_step else "Give a LightningModule or a transformers model."
        if arguments.memory or shape or arguments.data:
            raise ValueError(f"Activations need a batch and a training step. {lack}")
        planned.notes.append(f"Activations are not counted. {lack}")
        return None
    try:
        with lightning_hushed():
            data = None if shape else build_data(target)
            batch = batch_of_shape(shape, model) if shape else first_batch(model, data)  # type: ignore[arg-type]
        given = _strategy_arguments(target, model)
        recomputes = bool(strategy.activation_checkpointing or planned.chosen.get("activation_checkpointing"))
        rehearsal = _rehearsal(target, planned, arguments, batch, data, memory)
        found = forecast(rehearsal, given, strategy.memory_budget is not None, recomputes, len(planned.plan.blocks))
    except Exception as error:  # from the user's own code too
        fix = "--batch-shape gives the step one tensor: for another batch pass --data. " * bool(
            shape and not isinstance(target.model, str)
        )
        reason = f"Activations could not be traced: {described(error)}\n{fix}--no-activations leaves them out."
        if is_asked_for(target, arguments):
            raise ValueError(reason) from error
        planned.notes.append(reason.replace("\n", " "))
        return None
    if strategy.compile_blocks is not None or "compile_blocks" in planned.chosen:
        planned.notes.append("The blocks were traced uncompiled. Compiled, they keep less.")
    if planned.plan.precision == "transformer-engine":
        planned.notes.append("The activations are those of bf16-mixed.")
    return found


def _rehearsal(
    target: Target, planned: Planned, arguments: argparse.Namespace, batch: Any, data: Any, memory: int
) -> Rehearsal:
    is_bare = isinstance(target.model, str)

    def build() -> LightningModule:
        module = ModelTask(outline_of(target, arguments)) if is_bare else build_module(target)
        options = named_values(arguments.optimizer_arg, "--optimizer-arg")
        if is_bare or arguments.optimizer or options:
            name = arguments.optimizer or (target.optimizer.path if target.optimizer else planned.budget.optimizer)
            if target.optimizer and not arguments.optimizer:
                options = {**target.optimizer.arguments, **target.optimizer.extra, **options}
            Patch(module, "configure_optimizers", partial(_optimizer, name, options, module))
        return module

    def callbacks() -> list[Callback]:
        frozen = [f"{'model.' * is_bare}{name}" for name, trains in planned.decisions.items() if not trains]
        thawed = [f"{'model.' * is_bare}{name}" for name, trains in planned.decisions.items() if trains]
        return [FreezeParameters(freeze_parameters=frozen, unfreeze_parameters=thawed)] if planned.decisions else []

    settings = {name: value for name, value in update_settings(target).items() if name != "accumulate_grad_batches"}
    precision = planned.plan.precision.replace("transformer-engine", "bf16-mixed")
    accumulate, datamodule = min(planned.accumulate, _BATCHES_THAT_DIFFER), data if hasattr(data, "setup") else None
    return Rehearsal(build, batch, datamodule, planned.ranks, precision, accumulate, settings, callbacks, memory)


def _optimizer(name: str, options: dict[str, Any], module: nn.Module) -> Optimizer:
    """Transformer Engine's has our formats, and other defaults."""
    if (known := known_format(name)) is None:
        kind = resolve_optimizer(name)
        return kind(module.parameters(), **ClassSpec(name, options).arguments_for(kind))
    defaults = {} if known == "MasterAdamW" else {"master_weights": False, "store_param_remainders": False}
    return MasterAdamW(module.parameters(), **ClassSpec(name, defaults | options).arguments_for(MasterAdamW))


def _strategy_arguments(target: Target, model: nn.Module) -> dict[str, Any]:
    """A bare model gets a module around it, so its paths get a prefix."""
    given = {
        name: value for name, value in target.strategy.items() if name not in _NOT_REHEARSED and not is_unset(value)
    }
    paths = [*modules_by_path(model), *parameter_names(model).values()]

    def prefixed(entry: Any) -> Any:
        return f"model.{entry}" if isinstance(entry, str) and any(fnmatchcase(path, entry) for path in paths) else entry

    for name in given.keys() & _NAMING_MODULES if isinstance(target.model, str) else ():
        if isinstance(value := given[name], dict):
            given[name] = {prefixed(key): part for key, part in value.items()}
        elif (entries := list(map(prefixed, parse_list(value)))) != parse_list(value):
            given[name] = entries
    return given
