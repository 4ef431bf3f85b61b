"""The three comparisons: with DDP in fp32, with plain autocast, and of a resumed run with the unbroken one."""

import math
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_mixedprec.cli.config.target import Target
from lightning_mixedprec.cli.verify.causes import find_cause
from lightning_mixedprec.cli.verify.differences import (
    Difference,
    Update,
    distance,
    in_16_bits,
    in_full_precision,
    length_of,
)
from lightning_mixedprec.cli.verify.ranks import Ranks, RunError
from lightning_mixedprec.cli.verify.runs import Record, Run, train
from lightning_mixedprec.cli.verify.settings import Settings
from lightning_mixedprec.core.names import some

_SHOWN = 5
_SCALES = (1024.0, 32.0, 1.0)  # for fp16, whose usual first steps are skipped
_MOST_NOISE = 0.1  # of the update


class NoReferenceError(ValueError):
    """There is nothing to compare with."""


@dataclass
class Stage:
    name: str
    summary: str = ""
    error: str | None = None
    differences: list[Difference] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    fix: str | None = None

    @property
    def passed(self) -> bool:
        return not (self.error or self.differences)

    def __str__(self) -> str:
        if self.passed:
            return f"ok    {self.name}: {self.summary}"
        lines = (self.error or "").splitlines() + [f"{each.name} {each.text}" for each in self.differences[:_SHOWN]]
        if len(self.differences) > _SHOWN:
            lines.append(f"and {len(self.differences) - _SHOWN} more differ")
        lines += self.hints
        if self.causes:
            lines.append(f"Cause: it passes without {' and '.join(self.causes)}.")
        if self.fix:
            lines.append(f"Fix: it passes with FSDP2Strategy({self.fix}).")
        if not (self.causes or self.fix):
            lines.append("No change of settings that was tried mends this. Look at the code that computes these.")
        return "\n      ".join([f"FAIL  {self.name}:", *lines])


class Verification:
    def __init__(self, target: Target, ranks: Ranks, steps: int, progress: Callable[[str], None]) -> None:
        self._target, self._ranks, self._steps, self._progress = target, ranks, steps, progress
        self._checkpoint = os.path.join(ranks.folder, "saved", "last.ckpt")
        self._references: dict[str, Record] = {}
        self._saved: tuple[Settings, Record] | None = None

    def stages(self, settings: Settings) -> Iterator[Stage]:
        """It ends at the first that fails, since the later ones would for the same reason."""
        checks = [(self.against_ddp, settings.in_full_precision()), (self.resumed, settings)]
        if settings.has_16_bits:
            checks.insert(1, (self.against_autocast, settings))
        for check, used in checks:
            yield (stage := self.explained(check, used))
            if not stage.passed:
                return

    def explained(self, check: Callable[[Settings], Stage], settings: Settings) -> Stage:
        def passes(tried: Settings) -> bool:
            try:
                return check(tried).passed
            except NoReferenceError:
                return False

        if not (stage := check(settings)).passed:
            self._progress(f"{stage.name} fails. Looking for the cause.")
            modules: list[str] = []
            if check == self.against_autocast:
                exact = self.reference(settings.in_full_precision())
                owners = (name.rpartition(".")[0] for name in exact.end if name not in exact.buffers)
                modules = list(filter(None, dict.fromkeys(owners)))
            stage.causes, stage.fix = find_cause(settings, passes, modules)
        return stage

    def train(self, settings: Settings, **options: Any) -> Record:
        strategy = "DDP" if options.get("is_ddp") else "FSDP2Strategy"
        self._progress(
            f"{'Resuming' if options.get('resume') else 'Training'} in {settings.precision} under {strategy}"
        )
        ranks = self._ranks
        options.setdefault("peers", settings.peers(ranks.size))
        return ranks.run(train, Run(self._target, settings, self._steps, ranks.device, ranks.folder, **options))

    def reference(self, settings: Settings, nudged: bool = False) -> Record:
        peers, settings = settings.peers(self._ranks.size), replace(settings, strategy={})
        if (key := repr((settings, nudged, peers))) not in self._references:
            try:
                record = self._under_ddp(settings, nudged=nudged, peers=peers)
            except RunError as error:
                hint = "\nPass --data, or give the module a train_dataloader." * ("train_dataloader" in error.message)
                if peers > 1 and "NoneType" in error.message:
                    hint += "\nDDP has no device_mesh. In configure_model, split layers only where there is one."
                raise NoReferenceError(
                    f"The module fails under DDP in {settings.precision}, so there is nothing to compare with.\n"
                    f"{error.message}{hint}"
                ) from error
            length = length_of(Update(record.start, record.end), record.buffers)
            if not (0 < length < math.inf or (record.skipped_steps and "16" in settings.precision)):
                found = "no weight changed" if length == 0 else "the weights are not finite"
                raise NoReferenceError(
                    f"Under DDP in {settings.precision}, {found} after {self._steps} steps. "
                    "Check the learning rate, or with a warm-up raise --steps."
                )
            self._references[key] = record
        return self._references[key]

    def _under_ddp(self, settings: Settings, **options: Any) -> Record:
        try:
            return self.train(settings, is_ddp=True, **options)
        except RunError as error:
            if "ready only once" not in error.message:
                raise
        return self.train(settings, is_ddp=True, finds_unused=False, **options)

    def against_ddp(self, settings: Settings) -> Stage:
        stage, ddp = Stage("fp32 against DDP"), self.reference(settings)
        try:
            ours = self.train(settings, start=ddp.start)
        except RunError as error:
            return replace(stage, error=error.message)
        expected, found = Update(ddp.start, ddp.end), Update(ours.start, ours.end)
        if in_full_precision(expected, found, ddp.buffers, None):
            nudged = self.reference(settings, nudged=True)
            again = Update(nudged.start, nudged.end)
            _require_repeatable(distance(expected, again, ddp.buffers), "under DDP")
            stage.differences = in_full_precision(expected, found, ddp.buffers, again)
        stage.hints = _other_batches(ddp, ours)
        stage.summary = f"{_counted(ddp)} agree; the whole update is {distance(expected, found, ddp.buffers):.0e} off"
        return stage

    def against_autocast(self, settings: Settings) -> Stage:
        stage = Stage(f"{settings.precision} against plain autocast")
        exact = self.reference(settings.in_full_precision())
        for scale in _SCALES:
            used = _with_scale(settings, scale)
            # The strategy's own dtypes may ask for 16 bits.
            plain = self.reference(used if "16" in used.precision else replace(used, precision="bf16-mixed"))
            try:
                ours = self._unbroken(used)
            except RunError as error:
                return replace(stage, error=error.message)
            if used == settings or not (plain.skipped_steps or ours.skipped_steps):
                break
        wanted, autocast, found = (Update(record.start, record.after_steps) for record in (exact, plain, ours))
        stage.differences = in_16_bits(wanted, autocast, found, exact.buffers)
        gaps = [distance(wanted, update, exact.buffers) for update in (found, autocast)]
        stage.summary = "the update is {:.1%} off fp32's, and autocast's is {:.1%} off".format(*gaps)
        return stage

    def _unbroken(self, settings: Settings, again: bool = False) -> Record:
        if again or self._saved is None or self._saved[0] != settings:
            self._saved, start = None, self.reference(settings.in_full_precision()).start
            shutil.rmtree(os.path.dirname(self._checkpoint), ignore_errors=True)
            self._saved = settings, self.train(settings, start=start, save=self._checkpoint)
        return self._saved[1]

    def resumed(self, settings: Settings) -> Stage:
        stage = Stage("a resumed run against the unbroken one")
        scales = [_with_scale(settings, scale) for scale in _SCALES]
        settings = self._saved[0] if self._saved and self._saved[0] in scales else scales[0]
        try:
            unbroken = self._unbroken(settings)
            resumed = self.train(settings, resume=self._checkpoint)
            expected, found = Update(unbroken.after_steps, unbroken.end), Update(unbroken.after_steps, resumed.end)
            if in_full_precision(expected, found, unbroken.buffers, None):
                again = Update(unbroken.after_steps, self._unbroken(settings, again=True).end)
                _require_repeatable(distance(expected, again, unbroken.buffers), "with no resume")
                stage.differences = in_full_precision(expected, found, unbroken.buffers, again)
        except RunError as error:
            return replace(stage, error=error.message)
        if stage.differences:
            stage.hints = _other_batches(unbroken, resumed)
            if lost := [name for name, value in unbroken.attributes.items() if resumed.attributes.get(name) != value]:
                stage.hints.append(
                    f"The checkpoint does not restore {some(lost)}. Make it a buffer, or save it in a hook."
                )
        stage.summary = f"{_counted(unbroken)} agree"
        return stage


def _with_scale(settings: Settings, scale: float) -> Settings:
    is_fp16 = settings.precision.startswith("16")
    return replace(settings, plugin={**settings.plugin, "init_scale": scale}) if is_fp16 else settings


def _require_repeatable(noise: float, how: str) -> None:
    if not noise <= _MOST_NOISE:
        raise NoReferenceError(
            f"Two runs {how} from one seed give updates that are {noise:.0%} apart, so a fault could not be seen. "
            "Seed every generator that the module or the data makes, or lower the learning rate or --steps."
        )


def _other_batches(expected: Record, found: Record) -> list[str]:
    steps = [step for step, sums in found.batches.items() if expected.batches.get(step, sums) != sums]
    return [f"From step {steps[0]} on, the first rank got other batches."] if steps else []


def _counted(record: Record) -> str:
    return f"{len(record.end) - len(record.buffers)} parameters and {len(record.buffers)} buffers"
