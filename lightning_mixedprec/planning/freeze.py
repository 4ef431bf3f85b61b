"""Freeze rules: which parameters train."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from lightning_mixedprec.core.names import canonical, join, lineage, modules_by_path, nearest, parameter_aliases
from lightning_mixedprec.core.packing import packing_of
from lightning_mixedprec.core.parsing import is_unset, parse_bool, parse_fields, parse_list

# The words in a module's name by which each switch finds it.
_WORDS = {
    "freeze_vision_tower": ("vision", "visual", "image_encoder"),
    "freeze_audio_tower": ("audio", "speech", "sound"),
    "freeze_language_model": ("language", "text", "llm"),
    "freeze_video_embedder": ("video_embedder",),
}
SWITCHES = (*_WORDS, "freeze_embeddings")


def translation(switches: Mapping[str, bool], modules: Mapping[str, nn.Module]) -> str:
    """The error for a freeze config that has `switches`, with the selectors that mean the same in this model."""
    lines, selected = [], []
    for switch, on in {"freeze_vision_tower": True, **switches}.items():
        paths = _outermost(_matching(switch, modules)) if on else []
        selected += paths
        if switch in switches:
            meaning = ", ".join(paths) or ("nothing in this model" if on else "nothing")
            lines.append(f"  {switch}: {str(on).lower()} freezes {meaning}")
        elif paths:
            lines.append(f"  {switch}, which NeMo takes as true when it is left out, freezes {', '.join(paths)}")
    selectors = json.dumps(_outermost(selected), ensure_ascii=False)
    fix = f"In their place write\n  freeze_modules: {selectors}" if selected else "Remove them."
    return "\n".join(["The freeze config has NeMo's switches, and takes only exact selectors. Here:", *lines, fix])


def _matching(switch: str, modules: Mapping[str, nn.Module]) -> list[str]:
    if switch not in _WORDS:
        return [path for path, module in modules.items() if path and isinstance(module, nn.Embedding)]
    named = [path for path in modules if any(word in path.rpartition(".")[2].lower() for word in _WORDS[switch])]
    # The attribute that holds the whole model is no part of NeMo's paths, whatever it is called.
    everything = len(list(modules[""].parameters()))
    return [path for path in named if 0 < len(list(modules[path].parameters())) < everything]


def _outermost(paths: list[str]) -> list[str]:
    known = set(paths)
    return [path for path in dict.fromkeys(paths) if known.isdisjoint(lineage(path)[:-1])]


@dataclass(frozen=True)
class ModuleSelector:
    """Picks modules, with all that is below them, by an exact `path` or by a `glob` whose `*` crosses dots.

    Args:
        glob: A pattern for paths, such as `"model.layers.*.mlp"`.
        path: One module's path from the LightningModule. Give this or `glob`, not both.
    """

    glob: str | None = None
    path: str | None = None

    def __post_init__(self) -> None:
        if (self.glob is None) == (self.path is None):
            raise ValueError(f"ModuleSelector takes exactly one of glob and path, but got {self}.")
        field = "path" if self.glob is None else "glob"
        object.__setattr__(self, field, canonical(str(getattr(self, field)).strip()))

    def matches(self, path: str) -> bool:
        return path == self.path if self.glob is None else fnmatchcase(path, self.glob)


Selectors = Sequence[ModuleSelector | str | dict[str, str | None]] | ModuleSelector | str | dict[str, str | None] | None
Names = Sequence[str] | str | None


@dataclass(frozen=True)
class FreezeConfig:
    """Freeze rules. Names are paths from the LightningModule.

    Args:
        freeze_modules: Modules to freeze, each a `ModuleSelector`, a mapping of its fields, or a string.
        unfreeze_modules: Modules to train all the same.
        freeze_parameters: Exact names to freeze.
        unfreeze_parameters: Exact names to train.
    """

    freeze_modules: Selectors = None
    unfreeze_modules: Selectors = None
    freeze_parameters: Names = None
    unfreeze_parameters: Names = None

    def __post_init__(self) -> None:
        for field in fields(FreezeConfig):
            parse: Callable[[Any, str], Any] = _selector if field.name.endswith("modules") else _name
            entries = tuple(parse(entry, field.name) for entry in parse_list(getattr(self, field.name)))
            if repeated := [entry for entry, count in Counter(entries).items() if count > 1]:
                raise ValueError(f"{field.name} has a duplicate: {repeated[0]!r}. List it once.")
            object.__setattr__(self, field.name, entries)

    @classmethod
    def parse(cls, value: object) -> "FreezeConfig":
        if isinstance(value, cls):
            return value
        if is_unset(value):
            return cls()
        switches = {}
        if isinstance(value, Mapping):
            value = {str(key).strip().lower(): item for key, item in value.items()}
            switches = {name: parse_bool(value.pop(name), name, False) for name in SWITCHES if name in value}
        rules = parse_fields(value, "The freeze config", [field.name for field in fields(cls)])
        return _WithSwitches(**rules, switches=tuple(switches.items())) if switches else cls(**rules)


@dataclass(frozen=True)
class _WithSwitches(FreezeConfig):
    """NeMo's switches are refused once the model is there, since the answer names its modules."""

    switches: tuple[tuple[str, bool], ...] = ()


@runtime_checkable
class FreezeSource(Protocol):
    """A callback whose rules the strategy applies between `configure_model` and sharding."""

    freeze_config: FreezeConfig


def decide(root: nn.Module, configs: Iterable[FreezeConfig]) -> dict[str, bool]:
    """Whether each parameter that a rule reaches is trainable, by canonical name. Later configs win."""
    modules, aliases = modules_by_path(root), parameter_aliases(root)
    by_name = {alias: parameter for parameter, names in aliases.items() for alias in names}
    locked = _untrainable(modules, aliases)
    decided: dict[Tensor, bool] = {}
    for config in configs:
        if isinstance(config, _WithSwitches):
            raise ValueError(translation(dict(config.switches), modules))
        for field, trainable in (("freeze_modules", False), ("unfreeze_modules", True)):
            paths = _selected(getattr(config, field), field, modules, by_name)
            if not paths:
                continue
            for name, parameter in by_name.items():
                if parameter not in locked and not paths.isdisjoint(lineage(name)[:-1]):
                    decided[parameter] = trainable
        for field, trainable in (("unfreeze_parameters", True), ("freeze_parameters", False)):
            for name in getattr(config, field):
                if name not in by_name:
                    raise ValueError(_unknown_parameter(name, field, by_name, modules))
                if trainable and by_name[name] in locked:
                    raise ValueError(f"{field}: {name!r} cannot be trained: {locked[by_name[name]]}. Remove it.")
                decided[by_name[name]] = trainable
    decided.update(dict.fromkeys(locked, False))
    return {aliases[parameter][0]: trainable for parameter, trainable in decided.items()}


def apply_decisions(root: nn.Module, decisions: Mapping[str, bool]) -> None:
    for parameter, names in parameter_aliases(root).items():
        if names[0] in decisions:
            parameter.requires_grad_(decisions[names[0]])
            if not parameter.requires_grad:
                parameter.grad = None


def is_quantized(tensor: Tensor) -> bool:
    """Whether `tensor` holds integers or packed values, which no cast may touch."""
    packed = getattr(tensor, "quant_state", None) is not None or packing_of(tensor) is not None
    return packed or tensor.dtype.itemsize == 1 or not (tensor.is_floating_point() or tensor.is_complex())


def _untrainable(modules: Mapping[str, nn.Module], aliases: Mapping[Tensor, tuple[str, ...]]) -> dict[Tensor, str]:
    declared = [
        join(path, glob)
        for path, module in modules.items()
        for glob in parse_list(vars(module).get("always_frozen", getattr(type(module), "always_frozen", None)))
    ]
    reasons = {}
    for parameter, names in aliases.items():
        if is_quantized(parameter):
            reasons[parameter] = "it holds integer or quantized values"
        elif any(fnmatchcase(path, glob) for glob in declared for name in names for path in lineage(name)):
            reasons[parameter] = "the model declares it always frozen"
    return reasons


def _selected(
    selectors: Iterable[ModuleSelector], field: str, modules: Mapping[str, nn.Module], parameter_names: Iterable[str]
) -> set[str]:
    paths: set[str] = set()
    for selector in selectors:
        found = {path for path in modules if selector.matches(path)}
        if not found:
            text = selector.glob or selector.path or ""
            is_parameter = any(selector.matches(name) for name in parameter_names)
            hint = (
                f" For a parameter's exact name use {field.replace('modules', 'parameters')}." if is_parameter else ""
            )
            raise ValueError(f"{field}: {text!r} matches no module. {nearest(text, modules)}{hint}")
        paths |= found
    return paths


def _unknown_parameter(name: str, field: str, known: Iterable[str], modules: Mapping[str, nn.Module]) -> str:
    takes_modules = name in modules or re.search(r"[*?\[]", name)
    hint = f" For a module or a glob use {field.replace('parameters', 'modules')}." if takes_modules else ""
    return f"{field}: the model has no parameter {name!r}. {nearest(name, known)}{hint}"


def _name(entry: object, field: str) -> str:
    if not isinstance(entry, str):
        raise ValueError(f"{field} takes parameter names, but got {entry!r}.")
    return canonical(entry)


def _selector(entry: object, field: str) -> ModuleSelector:
    if isinstance(entry, ModuleSelector):
        return entry
    if isinstance(entry, str):
        return ModuleSelector(glob=entry) if re.search(r"[*?\[]", entry) else ModuleSelector(path=entry)
    return ModuleSelector(**parse_fields(entry, f"An entry of {field}", ("glob", "path")))
