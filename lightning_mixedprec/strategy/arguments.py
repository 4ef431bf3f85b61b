"""Readers for those of `FSDP2Strategy`'s arguments that take more than one form."""

import inspect
from collections.abc import Mapping
from typing import Any

from lightning_mixedprec.compat.launchers import IS_INTERACTIVE
from lightning_mixedprec.core.parsing import is_unset, parse_choice, parse_count, parse_switch
from lightning_mixedprec.planning.matching import Matcher


class SignatureWithDefaults:
    """A class's `__signature__`, which shows the values that arguments take where no preset sets them.

    In `__init__` they default to None. LightningCLI passes and saves every default that it finds there, so any other
    would look like the user's choice.
    """

    def __init__(self, defaults: Mapping[str, object]) -> None:
        self._defaults = defaults

    def __set_name__(self, owner: Any, name: str) -> None:
        self._constructor = owner.__init__

    def __get__(self, instance: object, owner: Any) -> inspect.Signature | None:
        if owner.__init__ is not self._constructor:  # a subclass with arguments of its own
            return None
        _, *parameters = inspect.signature(self._constructor).parameters.values()
        return inspect.Signature([p.replace(default=self._defaults.get(p.name, p.default)) for p in parameters])


def parse_activation_checkpointing(value: object) -> bool | Matcher:
    switch = parse_switch(value, default=False)
    if switch is not None:
        return switch
    matcher = Matcher.parse(value, "activation_checkpointing")
    return matcher if matcher.entries else False


def parse_reshard_after_forward(value: object) -> bool | int | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    switch = parse_switch(value, default=True)
    return parse_count(value, "reshard_after_forward", 2) if switch is None else switch


def parse_start_method(value: object) -> str:
    default = "fork" if IS_INTERACTIVE else "popen"
    return parse_choice(or_default(value, default), "start_method", ("popen", "spawn", "fork", "forkserver"))


def or_default(value: object, default: object) -> object:
    return default if is_unset(value) else value
