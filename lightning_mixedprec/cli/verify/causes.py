"""Finding the setting that causes a difference, by trying."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_mixedprec.cli.verify.settings import Settings

# Each undoes something that the strategy or a preset does unasked.
_OFF = {"activation_checkpointing": False, "compile_blocks": False, "fused_loss": False, "prefetch": 0}
_PLAINER = {"reshard_after_forward": False, "shard_optimizer": False, "lower_frozen": False, "blocks": []}
Passes = Callable[[Settings], bool]


class Cause(NamedTuple):
    settings: list[str]  # without these the difference is gone
    fix: str | None  # or with this argument of the strategy


def find_cause(settings: Settings, passes: Passes, modules: list[str]) -> Cause:
    """`modules` are the paths of those that hold parameters, if rounding may be the cause."""
    choices = list(settings.choices())
    if blamed := [choice for choice in choices if passes(settings.without(choice))]:
        # A callback may need an argument in order to go wrong, so each is named.
        has_preset = any(key == "preset" for *_, key in blamed)
        fix = _first_fix(settings, passes, {**_OFF, "reshard_after_forward": True}) if has_preset else None
        return Cause([" or ".join(text for text, *_ in blamed)], fix)
    if len(choices) > 1 and passes(settings.without(*choices)):
        for choice in list(choices):
            if passes(settings.without(*(rest := [other for other in choices if other != choice]))):
                choices = rest
        return Cause([text for text, *_ in choices], None)
    if modules and (fix := _modules_to_protect(settings, passes, modules)):
        return Cause([], fix)
    mixed = settings.precision.replace("16-true", "16-mixed")
    if mixed != settings.precision and passes(replace(settings, precision=mixed)):
        return Cause([f"precision={settings.precision!r}"], None)
    return Cause([], _first_fix(settings, passes, _PLAINER))


def _first_fix(settings: Settings, passes: Passes, fixes: dict[str, Any]) -> str | None:
    untried = ((name, value) for name, value in fixes.items() if name not in settings.strategy)
    return next(
        (f"{name}={value!r}" for name, value in untried if passes(settings.with_strategy(**{name: value}))), None
    )


def _modules_to_protect(settings: Settings, passes: Passes, modules: list[str]) -> str | None:
    given = settings.strategy.get("keep_fp32", [])
    given = given if isinstance(given, list) else [given]

    def suffices(paths: list[str]) -> bool:
        return passes(settings.with_strategy(keep_fp32=[*given, *paths]))

    if not suffices(modules):
        return None
    while smaller := next((part for part in _parts_of(modules) if suffices(part)), None):
        modules = smaller
    return f"keep_fp32={[*given, *modules]!r}"


def _parts_of(paths: list[str]) -> Iterator[list[str]]:
    """Each half, and then all but each quarter."""
    count = len(paths)
    if count > 1:
        yield from (paths[: count // 2], paths[count // 2 :])
    if count > 2:
        step = max(1, count // 4)
        yield from (paths[:at] + paths[at + step :] for at in range(0, count, step))
