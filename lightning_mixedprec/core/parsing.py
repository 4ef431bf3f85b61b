"""Readers for settings that arrive from YAML or a command line rather than from Python."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def is_unset(value: object) -> bool:
    """Whether `value` is None, or a config file's way to write it."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null", "~"))


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def parse_bool(value: object, argument: str, default: bool | None = None) -> bool:
    """With no `default`, an unset value is refused."""
    if default is not None and is_unset(value):
        return default
    text = str(value).strip().lower()
    if text not in _TRUE + _FALSE:
        raise ValueError(f"{argument}={value!r} is not a boolean. Use true or false.")
    return text in _TRUE


def parse_switch(value: object, default: bool) -> bool | None:
    """For a setting that is a boolean or something else: the boolean, or None if it is something else."""
    text = str(value).strip().lower() if isinstance(value, (bool, str)) else "other"
    if is_unset(value):
        return default
    return text in _TRUE if text in _TRUE + _FALSE else None


def parse_duration(value: object, argument: str) -> timedelta:
    """A timedelta, a number of seconds, "90s", "30min", "2h" or "H:MM:SS"."""
    text = str(value).strip().lower()
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif clock := re.fullmatch(r"(\d+):(\d\d):(\d\d(?:\.\d+)?)", text):
        seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    elif amount := re.fullmatch(r"(\d+\.?\d*(?:e-?\d+)?)\s*(s|sec|seconds?|m|min|minutes?|h|hours?)?", text):
        seconds = float(amount[1]) * {"s": 1, "m": 60, "h": 3600}[(amount[2] or "s")[0]]
    else:
        seconds = 0
    if seconds <= 0:
        raise ValueError(f'{argument}={value!r} is not a length of time. Use seconds, or text such as "30min".')
    return timedelta(seconds=seconds)


def parse_float(value: Any, argument: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{argument}={value!r} is not a finite number.")
    return number


def parse_count(value: object, argument: str, minimum: int = 1) -> int:
    number = parse_float(value, argument)
    if number != int(number) or number < minimum:
        raise ValueError(f"{argument}={value!r} must be a whole number, {minimum} or more.")
    return int(number)


def parse_choice(value: object, argument: str, choices: Sequence[str]) -> str:
    text = str(value).strip().lower()
    if text not in choices:
        raise ValueError(f"{argument}={value!r} is not known. Use one of: {', '.join(choices)}.")
    return text


def parse_list(value: Any) -> list[Any]:
    """A list from nothing, one item, a comma-separated string or any sequence. Strings are stripped."""
    if is_unset(value):
        return []
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if isinstance(value, Iterable) and not isinstance(value, (Mapping, type)):
        return [item.strip() if isinstance(item, str) else item for item in value]
    return [value]


def parse_fields(value: object, argument: str, fields: Sequence[str]) -> dict[str, Any]:
    """A mapping with clean keys, all of them among `fields`. Unset entries are dropped."""
    if not isinstance(value, Mapping):
        raise ValueError(f"{argument}={value!r} must be a mapping with keys among: {', '.join(fields)}.")
    cleaned = {str(key).strip().lower(): item for key, item in value.items()}
    if unknown := [key for key in cleaned if key not in fields]:
        raise ValueError(f"{argument} has no field {unknown[0]!r}. Its fields are: {', '.join(fields)}.")
    return {key: item for key, item in cleaned.items() if not is_unset(item)}
