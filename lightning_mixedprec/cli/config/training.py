"""What `compare` and `verify` share: their options, and a target's module, data and Trainer settings."""

import argparse
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch.cli import LightningCLI
from torch.utils.data import Dataset, IterableDataset

from lightning_mixedprec.cli.config.classes import ClassSpec, resolve
from lightning_mixedprec.cli.config.target import Target, named_values
from lightning_mixedprec.compat.lightning import LightningModule, PossibleUserWarning
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.core.parsing import is_unset, parse_count, parse_float

QUIET: dict[str, Any] = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


def read_data(target: Target, arguments: argparse.Namespace) -> None:
    if arguments.data or arguments.data_arg or target.data:
        data = target.data or ClassSpec("")
        given = {**data.arguments, **named_values(arguments.data_arg, "--data-arg")}
        target.data = replace(data, path=arguments.data or data.path, arguments=given)
        if not target.data.path:
            raise ValueError("The data has arguments but no class. Pass --data module:Class.")


def read_seed(target: Target, arguments: argparse.Namespace) -> int:
    unseeded = is_unset(target.seed) or isinstance(target.seed, bool)
    return parse_count(arguments.seed or (0 if unseeded else target.seed), "seed", 0)


def read_accelerator(target: Target, arguments: argparse.Namespace) -> str:
    return str(arguments.accelerator or target.trainer.get("accelerator", "auto")).strip().lower()


def update_settings(target: Target) -> dict[str, Any]:
    """Those of the file's Trainer arguments that shape an update."""
    readers: dict[str, Any] = {
        "accumulate_grad_batches": parse_count,
        "gradient_clip_val": parse_float,
        "gradient_clip_algorithm": lambda value, _: str(value).strip().lower(),
    }
    return {name: read(target.trainer[name], name) for name, read in readers.items() if name in target.trainer}


def build_module(target: Target) -> LightningModule:
    assert not isinstance(target.model, str)
    module = target.model.build()
    if not isinstance(module, LightningModule):
        raise ValueError(f"{target.model.path} gives a {type(module).__name__}, not a LightningModule.")
    if target.optimizer:
        Patch(module, "configure_optimizers", partial(_configure_optimizers, target, module))
    return module


def _configure_optimizers(target: Target, module: LightningModule) -> Any:
    """From the file's `optimizer` and `lr_scheduler`, as LightningCLI does."""
    assert target.optimizer is not None
    optimizer = _built_on(module.parameters(), target.optimizer, "torch.optim")
    scheduler = target.lr_scheduler and _built_on(optimizer, target.lr_scheduler, "torch.optim.lr_scheduler")
    return LightningCLI.configure_optimizers(module, optimizer, scheduler)  # type: ignore[arg-type]


def _built_on(first: Any, spec: ClassSpec, home: str) -> Any:
    package = "lightning_mixedprec" if spec.path == "MasterAdamW" else home
    kind = resolve(spec.path if "." in spec.path or ":" in spec.path else f"{package}.{spec.path}")
    return kind(first, **spec.arguments_for(kind))


def build_data(target: Target) -> Any:
    data = target.data and target.data.build()
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise ValueError("--data gives a Dataset, which has no batch size. Give a DataLoader or a LightningDataModule.")
    return data


@contextmanager
def lightning_hushed() -> Iterator[None]:
    """Each run makes a Trainer, whose greetings and tips would bury the progress."""
    names = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
    loggers = [logging.getLogger(name) for name in names]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
