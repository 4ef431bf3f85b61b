"""A class and its arguments, as LightningCLI writes them."""

import inspect
import os
import pkgutil
import sys
import sysconfig
import traceback
from argparse import ArgumentError
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import lightning_mixedprec
from lightning_mixedprec.cli.config.yaml_file import section

_KEYS = ("class_path", "init_args", "dict_kwargs")


@dataclass(frozen=True)
class ClassSpec:
    path: str  # empty where the script, not the file, names the class
    arguments: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # `dict_kwargs`, which are passed unchecked

    @classmethod
    def parse(cls, value: Any, where: str) -> "ClassSpec":
        if isinstance(value, str):
            return cls(value.strip())
        given = section(value, where, _KEYS, open_ended=True)
        path, arguments, extra = (given.pop(key, None) for key in _KEYS)
        arguments = {**section(arguments, f"{where}.init_args", (), open_ended=True), **given}
        return cls(str(path or "").strip(), arguments, section(extra, f"{where}.dict_kwargs", (), open_ended=True))

    def is_a(self, name: str) -> bool:
        """Whether this is the class `name` or a subclass. Lightning's own are known not to be, without an import."""
        package, _, bare = self.path.replace(":", ".").rpartition(".")
        if bare.lower() == name.lower() or package.partition(".")[0] in ("", "lightning", "pytorch_lightning"):
            return bare.lower() == name.lower()
        try:
            return any(base.__name__ == name for base in getattr(resolve(self.path), "__mro__", ()))
        except ImportError:
            return False

    def arguments_for(self, kind: Any) -> dict[str, Any]:
        parameters = inspect.signature(kind).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {
            **section(self.arguments, self.path or kind.__name__, list(parameters), open_ended=takes_any),
            **self.extra,
        }

    def build(self) -> Any:
        kind = resolve(self.path)
        if not callable(kind):
            return kind
        arguments = self.arguments_for(kind)
        try:
            inspect.signature(kind).bind(**arguments)
        except TypeError as error:
            raise ValueError(f"{self.path}: {error}. Give it in a config file, or with --arg NAME=VALUE.") from error
        if not (self.arguments and isinstance(kind, type)):
            return kind(**arguments)
        return _as_lightning_cli_would(
            kind, {key: arguments[key] for key in arguments if key not in self.extra}, self.extra
        )


def resolve(path: str) -> Any:
    """`package.module:Name`, `package.module.Name` or `file.py:Name`, also from the working directory."""
    file, _, name = path.rpartition(":")
    folder = os.path.abspath(os.path.dirname(file)) if file.endswith(".py") else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return pkgutil.resolve_name(f"{os.path.basename(file)[:-3]}:{name}" if file.endswith(".py") else path)
    except (AttributeError, ImportError, ValueError) as error:
        raise ImportError(f"Cannot import {path!r}: {error}. Run this where your training script runs.") from error


def _as_lightning_cli_would(kind: type, arguments: Mapping[str, Any], extra: Mapping[str, Any]) -> Any:
    """With values converted by the signature's types, and nested classes built."""
    if find_spec("jsonargparse") is None:
        raise ImportError('Building a class from arguments needs jsonargparse: pip install "lightning-mixedprec[cli]".')
    import jsonargparse

    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(kind, "built", fail_untyped=False)
    spec = {"class_path": f"{kind.__module__}.{kind.__qualname__}", "init_args": arguments, "dict_kwargs": extra}
    try:
        parsed = parser.parse_object({"built": {key: value for key, value in spec.items() if value}})
    except ArgumentError as error:
        raise ValueError(f"The arguments do not fit {kind.__name__}: {error}") from error
    instantiate = getattr(parser, "instantiate", None) or parser.instantiate_classes
    return instantiate(parsed).built


# An error from the user's code, in one line.


_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(lightning_mixedprec.__file__) + os.sep,
)


def causes(error: BaseException) -> list[BaseException]:
    """`error`, then whatever it was raised from."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) is not None and earlier not in chain:
        chain.append(earlier)
    return chain


def described(error: BaseException) -> str:
    """Its message and the user's line. For a wrapped RuntimeError, those of that error."""
    first = next((each for each in reversed(causes(error)) if isinstance(each, RuntimeError)), error)
    frames = [f for f in traceback.extract_tb(first.__traceback__) if not f.filename.startswith(_NOT_THE_USERS)]
    at = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    message = str(first).strip().partition("\n")[0]
    return f"{type(first).__name__}: {message}{at}"
