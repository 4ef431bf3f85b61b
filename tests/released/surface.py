"""A description of the package's public names, in plain values."""

import inspect
from importlib import import_module

import lightning_mixedprec

DOCUMENTED_PATHS = [
    "checkpoint:CheckpointError",
    "checkpoint:consolidate",
    "checkpoint:export",
    "cli:main",
    "errors:SetupError",
    "optim:MasterAdamW",
    "optim:transformer_engine_adam",
    "optim.masters:master_of",
    "optim.masters:seed_master",
]


def find(path):
    module, _, name = path.partition(":")
    return getattr(import_module(f"lightning_mixedprec.{module}".rstrip(".")), name)


def parameters(value):
    """The name, kind and default of each parameter."""
    if isinstance(value, type) and issubclass(value, Exception):
        return []
    found = inspect.signature(value).parameters.values()
    return [f"{p.name} {p.kind.name} {'required' if p.default is p.empty else repr(p.default)}" for p in found]


def foreign_bases(value):
    """What `isinstance` and `except` can rely on."""
    bases = value.__mro__[1:-1] if isinstance(value, type) else ()
    return [base.__name__ for base in bases if not base.__module__.startswith("lightning_mixedprec")]


def describe():
    paths = [*(f":{name}" for name in lightning_mixedprec.__all__), *DOCUMENTED_PATHS]
    return {path: {"parameters": parameters(find(path)), "bases": foreign_bases(find(path))} for path in paths}
