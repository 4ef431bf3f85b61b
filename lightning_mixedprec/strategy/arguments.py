"""Readers for those of `FSDP2Strategy`'s arguments that take more than one form."""

from lightning_mixedprec.compat.launchers import IS_INTERACTIVE
from lightning_mixedprec.core.parsing import is_unset, parse_choice, parse_count, parse_switch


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
