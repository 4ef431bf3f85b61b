"""Settings that pick modules: classes, class names, path globs and predicates."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lightning_mixedprec.core.names import canonical, nearest
from lightning_mixedprec.core.parsing import parse_list
from lightning_mixedprec.stored import stored


@stored
@dataclass(frozen=True)
class Matcher:
    """The entries of one setting. `argument` is the setting's name, for errors."""

    argument: str
    entries: tuple[Any, ...] = ()

    @classmethod
    def parse(cls, value: object, argument: str) -> "Matcher":
        entries = tuple(parse_list(value))
        for entry in entries:
            is_predicate = callable(entry) and not isinstance(entry, (type, nn.Module))
            is_class = isinstance(entry, type) and issubclass(entry, nn.Module)
            if not (isinstance(entry, str) or is_class or is_predicate):
                raise ValueError(
                    f"{argument} takes module classes, class names, path globs or a predicate, but got {entry!r}."
                )
        return cls(argument, entries)

    def select(self, modules: Mapping[str, nn.Module], tensor_names: tuple[str, ...] = ()) -> set[str]:
        """The module paths, and any of `tensor_names`, that match. An entry that matches nothing is an error."""
        selected: set[str] = set()
        for entry in self.entries:
            found = _matching_paths(entry, modules)
            if isinstance(entry, str):
                found += [name for name in tensor_names if fnmatchcase(name, canonical(entry))]
            if not found:
                known = {*modules, *(type(module).__name__ for module in modules.values())}
                label = entry if isinstance(entry, str) else getattr(entry, "__name__", repr(entry))
                raise ValueError(f"{self.argument}: {label!r} matches no module. {nearest(label, sorted(known))}")
            selected.update(found)
        return selected


def _matching_paths(entry: Any, modules: Mapping[str, nn.Module]) -> list[str]:
    if isinstance(entry, type):
        return [path for path, module in modules.items() if isinstance(module, entry)]
    if isinstance(entry, str):
        glob = canonical(entry)
        classes = {kind for kind in set(map(type, modules.values())) if _is_named(kind, entry)}
        return [path for path, module in modules.items() if type(module) in classes or fnmatchcase(path, glob)]
    required = [
        parameter
        for parameter in inspect.signature(entry).parameters.values()
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    if len(required) == 2:
        return [path for path, module in modules.items() if entry(path, module)]
    return [path for path, module in modules.items() if entry(module)]


def _is_named(kind: type, name: str) -> bool:
    """Whether `name` is the class or a base of it, bare or under any import path from its package."""
    package, _, bare = name.rpartition(".")
    package = "torch" if package == "nn" else package.partition(".")[0]
    return any(base.__name__ == bare and package in ("", base.__module__.partition(".")[0]) for base in kind.__mro__)
