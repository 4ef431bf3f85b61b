"""A run's model, data and settings, from a LightningCLI file or from a name on the command line."""

import argparse
import inspect
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning_mixedprec.cli.config.classes import ClassSpec, resolve
from lightning_mixedprec.cli.config.yaml_file import parse_yaml, read_yaml, section
from lightning_mixedprec.compat.lightning import Trainer
from lightning_mixedprec.compat.namespaces import STRATEGY_NAMES, check_module_class
from lightning_mixedprec.core.parsing import is_unset, parse_count, parse_list
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy

_SECTIONS = ("model", "data", "trainer", "optimizer", "lr_scheduler", "seed_everything", "ckpt_path", "fit")
# The Trainer sets these, and they decide nothing here.
_PLUMBING = ("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin")


@dataclass
class Target:
    model: ClassSpec | str  # text is a transformers model
    from_file: bool = False
    data: ClassSpec | None = None
    optimizer: ClassSpec | None = None
    lr_scheduler: ClassSpec | None = None
    seed: Any = None
    trainer: dict[str, Any] = field(default_factory=dict)
    strategy: dict[str, Any] = field(default_factory=dict)
    plugin: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)

    def callbacks(self, kind: type) -> list[Any]:
        """Those of the file's callbacks that are of this class of ours."""
        specs = [ClassSpec.parse(entry, "trainer.callbacks") for entry in parse_list(self.trainer.get("callbacks"))]
        return [
            kind(**spec.arguments_for(kind)) if spec.path.lower().endswith(kind.__name__.lower()) else spec.build()
            for spec in specs
            if spec.is_a(kind.__name__)
        ]

    @property
    def devices(self) -> int | None:
        """On each node, or None where the file leaves that to the machine."""
        devices = self.trainer.get("devices", "auto")
        if isinstance(devices, list) or "," in str(devices):
            return len(parse_list(devices))
        return None if str(devices).strip().lower() in ("auto", "-1") else parse_count(devices, "trainer.devices")


def read_target(arguments: argparse.Namespace) -> Target:
    text, path = arguments.target.strip(), Path(arguments.target.strip()).expanduser()
    if path.is_file() and path.suffix != ".py" and path.name != "config.json":
        target = _from_file(path)
    elif path.suffix.lower() in (".yaml", ".yml"):
        raise FileNotFoundError(f"There is no file {text}.")
    elif path.suffix == ".py":
        raise ValueError(f"Name the class too, as in {text}:MyModule.")
    elif path.exists():
        target = Target(str(path if path.is_dir() else path.parent))
    else:
        target = Target(ClassSpec(text) if ":" in text else text)
    if isinstance(model := target.model, ClassSpec):
        given = {**model.arguments, **named_values(arguments.arg, "--arg")}
        target.model = replace(model, path=arguments.model_class or model.path, arguments=given)
        if not target.model.path:
            raise ValueError(f"{text} has no model.class_path. Add it, or pass --model-class module:Class.")
        check_module_class(resolve(target.model.path))
    target.strategy |= ClassSpec("", named_values(arguments.strategy_arg, "--strategy-arg")).arguments_for(
        FSDP2Strategy
    )
    return target


def _from_file(path: Path) -> Target:
    config = section(read_yaml(path), str(path), _SECTIONS, open_ended=True)
    config |= section(config.pop("fit", None), "fit", _SECTIONS, open_ended=True)
    known = list(inspect.signature(Trainer).parameters)
    trainer = {
        name: value for name, value in section(config.get("trainer"), "trainer", known).items() if not is_unset(value)
    }
    specs: dict[str, Any] = {
        name: ClassSpec.parse(config[name], name)
        for name in ("model", "data", "optimizer", "lr_scheduler")
        if not is_unset(config.get(name))
    }
    if "model" in specs and "_target_" in specs["model"].arguments and not specs["model"].path:
        raise ValueError(
            f"{path} names its model by _target_, as NeMo and Hydra do. This command reads LightningCLI files: write "
            "model.class_path and model.init_args. docs/guides/migrate.md has the place of each NeMo setting."
        )
    target = Target(
        specs.pop("model", ClassSpec("")), True, **specs, seed=config.get("seed_everything"), trainer=trainer
    )
    if others := [name for name in config if name not in _SECTIONS]:
        target.notes.append(f"These top-level keys are your script's own, and were not read: {', '.join(others)}.")

    strategy = ClassSpec.parse(trainer.get("strategy", "auto"), "trainer.strategy")
    if strategy.is_a("FSDP2Strategy"):
        given = strategy.arguments_for(FSDP2Strategy)
        target.strategy = {name: value for name, value in given.items() if name not in _PLUMBING}
    elif strategy.path.lower() not in STRATEGY_NAMES:
        target.notes.append(f"The file's strategy is {strategy.path}. This is what FSDP2Strategy would do instead.")
    for entry in parse_list(trainer.get("plugins")):
        if (plugin := ClassSpec.parse(entry, "trainer.plugins")).is_a("MixedPrecisionPlugin"):
            target.plugin = plugin.arguments_for(MixedPrecisionPlugin)
        elif "precision" in plugin.path.rpartition(".")[2].lower():
            raise ValueError(f"{plugin.path} cannot be planned. Use trainer.precision, or MixedPrecisionPlugin.")
    if target.plugin is not None and "precision" in trainer:
        raise ValueError(
            "The file sets both trainer.precision and a precision plugin, which Lightning refuses. Keep one."
        )
    return target


# The options that commands share.


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="MODULE:NAME", help="a LightningDataModule, or a function that gives a DataLoader"
    )
    parser.add_argument("--data-arg", action="append", default=[], metavar="NAME=VALUE", help="an argument of it")


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model-class", metavar="CLASS", help="where the file or the transformers config names none")
    for flag, what in (("--arg", "an argument of the model"), ("--strategy-arg", "an argument of FSDP2Strategy")):
        parser.add_argument(flag, action="append", default=[], metavar="NAME=VALUE", help=f"{what}; may be repeated")


def named_values(pairs: list[str], flag: str) -> dict[str, Any]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"{flag} takes NAME=VALUE, but got {bad[0]!r}.")
    split = [pair.partition("=") for pair in pairs]
    # A leading star is a glob here, not a YAML alias.
    return {
        name.strip(): text if text.startswith("*") else parse_yaml(text, f"{flag} {name}") for name, _, text in split
    }
