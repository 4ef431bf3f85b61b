"""The user's settings as a value, and the changes to them that the search for a cause tries."""

import argparse
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch import callbacks as lightning_callbacks

import lightning_mixedprec
from lightning_mixedprec.cli.config.classes import ClassSpec, resolve
from lightning_mixedprec.cli.config.target import Target
from lightning_mixedprec.cli.config.training import read_accelerator, read_seed, update_settings
from lightning_mixedprec.core.parsing import is_unset, parse_choice, parse_count, parse_list
from lightning_mixedprec.planning.precisions import parse_precision
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy

# They change no weight, and would write into the user's folders or end a run early.
LEFT_OUT = (lightning_callbacks.Checkpoint, lightning_callbacks.EarlyStopping, lightning_callbacks.ProgressBar)
_DTYPES = ("storage_dtype", "mp_policy", "autocast_dtype", "lora_dtype", "parts")
_SIZES = ("replicate_size", "tensor_parallel_size", "expert_parallel_size", "context_parallel_size")


@dataclass(frozen=True)
class Settings:
    precision: str = "bf16-mixed"
    strategy: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, ClassSpec] = field(default_factory=dict)  # by what the report calls them
    trainer: dict[str, Any] = field(default_factory=dict)
    plugin: dict[str, Any] = field(default_factory=dict)

    @property
    def has_16_bits(self) -> bool:
        return "16" in self.precision or any(name in self.strategy for name in _DTYPES)

    def peers(self, ranks: int) -> int:
        """How many of so many ranks share each batch."""
        mesh = FSDP2Strategy(**self.strategy).mesh_request.shape_for(ranks, False)
        return mesh.tensor * mesh.context

    def in_full_precision(self) -> "Settings":
        strategy = {name: value for name, value in self.strategy.items() if name not in _DTYPES}
        precision = "64-true" if self.precision == "64-true" else "32-true"
        return replace(self, precision=precision, strategy=strategy, plugin={"matmul_precision": "highest"})

    def choices(self) -> Iterator[tuple[str, str, str]]:
        """For each thing that the user has set: how they would write it, its field here, and its key."""
        for part in ("strategy", "callbacks", "trainer"):
            for key, value in getattr(self, part).items():
                yield f"the callback {key}" if part == "callbacks" else f"{key}={value!r}", part, key

    def without(self, *choices: tuple[str, str, str]) -> "Settings":
        for _, part, key in choices:
            rest: Any = {name: value for name, value in getattr(self, part).items() if name != key}
            self = replace(self, **{part: rest})
        return self

    def with_strategy(self, **arguments: Any) -> "Settings":
        return replace(self, strategy={**self.strategy, **arguments})


def read_settings(target: Target, arguments: argparse.Namespace) -> tuple[Settings, int, str]:
    """With the number of ranks and their kind of device. It refuses what it can before any rank starts."""
    target.seed = read_seed(target, arguments)
    strategy = FSDP2Strategy(**target.strategy)
    # A saved config lists each default.
    defaults = {name: argument.default for name, argument in inspect.signature(FSDP2Strategy).parameters.items()}
    given = {name: value for name, value in target.strategy.items() if not is_unset(value) and value != defaults[name]}
    given.pop("start_method", None)
    if "device_mesh" in given and not arguments.devices:
        raise ValueError("With device_mesh, pass --devices and a mesh of that size, as --strategy-arg device_mesh=...")
    sizes = {name: getattr(strategy, name) for name in _SIZES}
    for name in (name for name, size in sizes.items() if size > 2 and not arguments.devices):
        given[name] = sizes[name] = 2
        target.notes.append(f"{name} is 2 here.")
    replicas, tensor, expert, context = sizes.values()
    least = replicas * tensor * max(expert, context, 2 if tensor == 1 else 1)
    size = parse_count(arguments.devices or least, "--devices")
    if Settings(strategy=given).peers(size) > 1:
        target.notes.append("Dropout is off: ranks that split an activation cannot draw the mask that DDP does.")

    has_gpus = torch.cuda.device_count() >= size
    device = "cuda" if has_gpus and read_accelerator(target, arguments) != "cpu" else "cpu"
    if (
        arguments.accelerator
        and parse_choice(arguments.accelerator, "--accelerator", ("auto", "cpu", "cuda", "gpu")) in ("cuda", "gpu")
        and not has_gpus
    ):
        raise ValueError(
            f"{size} ranks need {size} GPUs, and there are {torch.cuda.device_count()}. Pass --accelerator cpu."
        )
    if device == "cpu" and given.pop("process_group_backend", None):
        target.notes.append("On CPUs the backend is gloo.")

    plugin = {name: value for name, value in (target.plugin or {}).items() if not name.startswith("fp8")}
    unstated = "32-true" if target.from_file else "bf16-mixed"
    in_file = target.trainer.get("precision", unstated) if target.plugin is None else plugin.pop("precision", None)
    precision = parse_precision(arguments.precision or ("auto" if is_unset(in_file) else in_file), allow_auto=True)
    if precision in ("auto", "transformer-engine"):
        target.notes.append(f'The precision "{precision}" depends on the hardware. This is for bf16-mixed.')
        precision = "bf16-mixed"
    MixedPrecisionPlugin(precision, **plugin)
    callbacks = _callbacks([*parse_list(target.trainer.get("callbacks")), *arguments.callback])
    return Settings(precision, given, callbacks, update_settings(target), plugin), size, device


def _callbacks(entries: list[Any]) -> dict[str, ClassSpec]:
    found: dict[str, ClassSpec] = {}
    for entry in entries:
        spec = ClassSpec.parse(entry, "trainer.callbacks")
        name = spec.path.replace(":", ".").rpartition(".")[2]
        # LightningCLI takes the bare name of a class that is imported.
        if home := next(
            (home for home in (lightning_callbacks, lightning_mixedprec) if hasattr(home, spec.path)), None
        ):
            kind = getattr(home, spec.path)
            spec = replace(spec, path=f"{kind.__module__}:{name}")
        if not (isinstance(kind := resolve(spec.path), type) and issubclass(kind, LEFT_OUT)):
            found[f"{name} (number {len(found) + 1})" if name in found else name] = spec
    return found
