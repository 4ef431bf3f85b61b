"""What `plan` asks of its rehearsals: the peak, the largest batch, and the settings under which a batch fits."""

from collections.abc import Generator
from dataclasses import asdict, dataclass, replace
from typing import Any

from lightning_mixedprec.cli.forecast.batches import main_shape, most_rows
from lightning_mixedprec.cli.forecast.rehearsal import Rehearsal, Script, Update
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.memory.limits import MemoryBudgetError
from lightning_mixedprec.planning.plan import format_bytes

_MOST_UPDATES, _MOST_GROWTH = 7, 16
_ON_CPU: dict[str, Any] = {"cpu_offload": True, "shard_single_device": True}
_ON_CPU_IN_WORDS = "keep the shards and the update on the CPU"


@dataclass(frozen=True)
class Forecast:
    """In bytes and rows, for one rank."""

    batch_shape: tuple[int, ...]
    memory: int
    peak: int
    largest_batch: int | None  # under the same settings; None where the batch cannot be resized
    settings: dict[str, Any] | None = None  # under which it fits: to set in the strategy, or None if there are none
    choice: str = ""  # what a budget would choose
    peak_with_settings: int | None = None  # or, if there are none, in the smallest layout
    largest_batch_with_settings: int | None = None
    most_tried: int | None = None

    @property
    def fits(self) -> bool:
        return self.peak <= self.memory

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "fits": self.fits}

    def lines(self) -> list[str]:
        memory, batch = (
            _amount(self.memory, " "),
            f"a batch of shape {self.batch_shape}" if self.batch_shape else "this batch",
        )
        verdict = (
            f"It fits in {memory}." if self.fits else f"It is {format_bytes(self.peak - self.memory)} over {memory}."
        )
        lines = [f"With the activations of {batch}, a rank peaks at {format_bytes(self.peak)}. {verdict}"]
        if self.largest_batch is not None:
            more = " or more" * (self.largest_batch == self.most_tried)
            lines.append(f"The largest batch that fits with these settings {_rows(self.largest_batch)}{more}.")
        written = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in (self.settings or {}).items())
        if self.settings is None:
            over = format_bytes(max((self.peak_with_settings or self.peak) - self.memory, 1))
            fewer = f"fewer rows ({self.largest_batch_with_settings} fit) with accumulate_grad_batches, or "
            lines.append(
                f"No setting makes it fit: in the smallest layout it is {over} over. "
                f'Use memory_budget="{_amount(self.memory)}" and {fewer * bool(self.largest_batch_with_settings)}'
                "shorter inputs or more ranks."
            )
        elif self.settings:
            peak = format_bytes(self.peak_with_settings or 0)
            lines.append(f"Settings to use: {written}. That will {self.choice}, and fits in {memory} at {peak}.")
        else:
            lines.append(f"Settings to use: these.{f' The budget will {self.choice}.' * bool(self.choice)}")
        return lines


def forecast(rehearsal: Rehearsal, *settings: Any) -> Forecast:
    return replace(
        _forecast(rehearsal, *settings), most_tried=most_rows(rehearsal.batch) if main_shape(rehearsal.batch) else None
    )


def _forecast(
    rehearsal: Rehearsal, arguments: dict[str, Any], has_budget: bool, recomputes: bool, blocks: int
) -> Forecast:
    memory, shape = rehearsal.memory, main_shape(rehearsal.batch)
    given = {name: value for name, value in arguments.items() if name != "memory_budget"}
    if has_budget:
        chosen = _under_budget(rehearsal, given)
        peak, largest = _measured(rehearsal, _smallest(given, blocks, chosen))
        if chosen is None:
            settings = _ON_CPU if peak <= memory else None
            return Forecast(shape, memory, max(peak, memory + 1), largest, settings, _ON_CPU_IN_WORDS, peak, largest)
        largest = None if largest is None else max(largest, shape[0])  # a budget has one more layout
        return Forecast(shape, memory, chosen.peak, largest, {}, _described(chosen, blocks))
    found = Forecast(shape, memory, *_measured(rehearsal, given), settings={})
    if found.fits and not recomputes:
        return found
    # A saved config spells out what a user leaves out.
    unset = {
        name: None for name in ("activation_checkpointing", "cpu_offload", "fused_loss") if given.get(name) is not None
    }
    if (chosen := _under_budget(rehearsal, given | unset)) is not None:
        settings = {"memory_budget": _amount(memory), **unset}
        return replace(found, settings=settings, choice=_described(chosen, blocks), peak_with_settings=chosen.peak)
    if found.fits:
        return found
    peak, largest = _measured(rehearsal, _smallest(given | unset, blocks, None))
    if peak <= memory:  # the budget would not have guessed that it needs this
        settings = {"memory_budget": _amount(memory), **unset, **_ON_CPU}
        return replace(found, settings=settings, choice=_ON_CPU_IN_WORDS, peak_with_settings=peak)
    return replace(found, settings=None, peak_with_settings=peak, largest_batch_with_settings=largest)


def _smallest(arguments: dict[str, Any], blocks: int, chosen: Update | None) -> dict[str, Any]:
    """By hand, what a budget would come to last."""
    last = {"activation_checkpointing": "tiled,offload" if blocks else False, "fused_loss": True}
    if chosen is None or chosen.cpu_offload:
        last |= _ON_CPU
    return last | {
        name: value for name, value in arguments.items() if value is not None and name != "shard_single_device"
    }


def _under_budget(rehearsal: Rehearsal, arguments: dict[str, Any]) -> Update | None:
    def script() -> Script:
        updates = [(yield None), (yield None)]
        while len(updates) < _MOST_UPDATES and (len(updates) < 3 or updates[-1].choice[:5] != updates[-2].choice[:5]):
            updates.append((yield None))
        return updates[-1]

    try:
        return rehearsal.run(script(), arguments, rehearsal.memory)
    except (MemoryBudgetError, SetupError) as error:
        if "over the memory_budget" not in str(error):
            raise
        return None


def _measured(rehearsal: Rehearsal, arguments: dict[str, Any]) -> tuple[int, int | None]:
    """The peak, and the most rows that fit."""
    peaks: dict[int, int] = {}
    rows = next(iter(main_shape(rehearsal.batch)), 0)

    def script() -> Script:
        first = yield None  # it makes the optimizer's state
        peaks[rows] = max(first.peak, (yield None).peak)
        return (yield from _largest(peaks, rehearsal.memory, most_rows(rehearsal.batch))) if rows else None

    try:
        largest = rehearsal.run(script(), arguments)
    except Exception:
        if rows not in peaks:
            raise
        largest = None  # the step does not take the batch's rows over again
    return peaks[rows], largest


def _largest(peaks: dict[int, int], memory: int, most: int) -> Generator[int, Update, int]:
    """The peak is a line in the rows, bent upwards here and there. So each guess follows the two nearest points."""
    while True:
        fitting = max((rows for rows, peak in peaks.items() if peak <= memory), default=0)
        failing = min((rows for rows, peak in peaks.items() if peak > memory), default=most + 1)
        if failing - fitting <= max(1, fitting // 200):
            return fitting
        near = sorted(peaks, key=lambda rows: abs(peaks[rows] - memory))[:2]
        rise = (peaks[near[0]] - peaks[near[-1]]) / (near[0] - near[-1] or 1)
        guess = int(near[0] + (memory - peaks[near[0]]) / rise) if rise > 0 else _MOST_GROWTH * fitting
        if len(peaks) > 8 and failing <= most:
            guess = (fitting + failing) // 2
        guess = max(
            min(guess, failing - 1, _MOST_GROWTH * max(peaks) if len(peaks) > 1 else 2 * max(peaks)), fitting + 1
        )
        peaks[guess] = (yield guess).peak


def _described(update: Update, blocks: int) -> str:
    return update.choice.describe(blocks) + f", and {_ON_CPU_IN_WORDS}" * update.cpu_offload


def _amount(count: int, space: str = "") -> str:
    units = (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")
    unit, name = next((unit, name) for unit, name in units if count >= unit)
    return f"{count / unit:.4g}{space}{name}"


def _rows(count: int) -> str:
    return f"has {count:,} row{'s' * (count > 1)}" if count else "is less than one row"
