"""`PrecisionAudit`: what a few watched steps show about speed, range and rounding."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from operator import iadd
from typing import Any

import torch
from tqdm import tqdm
from typing_extensions import override

from lightning_mixedprec.compat.lightning import LightningModule, Trainer, rank_zero_warn
from lightning_mixedprec.compat.namespaces import CheckedCallback
from lightning_mixedprec.core.names import modules_by_path
from lightning_mixedprec.core.parsing import parse_count, parse_list
from lightning_mixedprec.diagnostics.audit.findings import Run
from lightning_mixedprec.diagnostics.audit.measurements import Measured
from lightning_mixedprec.diagnostics.audit.report import Report
from lightning_mixedprec.diagnostics.audit.survey import Survey
from lightning_mixedprec.diagnostics.audit.timeline import Timeline
from lightning_mixedprec.diagnostics.audit.updates import measuring_updates
from lightning_mixedprec.diagnostics.training import (
    StepRecord,
    from_each_rank,
    hear_stock_steps,
    loss_scale,
    plan_of,
    published_records,
)
from lightning_mixedprec.diagnostics.watch.folder import create_folder, parse_folder, write_file
from lightning_mixedprec.errors import as_setup_error
from lightning_mixedprec.planning.precisions import PRECISIONS

# A skipped step has no update to measure, so the next is watched too. fp16 takes fewer than this to settle.
_RETRIES = 20


class PrecisionAudit(CheckedCallback):
    """Watches a few steps and reports, by module, what costs speed or accuracy, with a fix for each finding.

    The report prints after the last watched step, and is `report` on every rank. Other steps cost nothing.

    Args:
        steps: The optimizer steps to watch, counted from 0 at the start of `fit`, also after a resume.
        save_dir: The folder for `report.json` and `report.html`, below the Trainer's `log_dir` unless it is absolute
            or a URL. None writes nothing.
    """

    def __init__(
        self,
        steps: Sequence[int | str] | int | str = (0, 10, 100),
        save_dir: str | os.PathLike | None = "precision_audit",
    ) -> None:
        with as_setup_error():
            listed = parse_list(steps.strip("[]() ") if isinstance(steps, str) else steps)
            self.steps = sorted({parse_count(step, "steps", 0) for step in listed})
            if not self.steps:
                raise ValueError("PrecisionAudit needs a step to watch, such as steps=[0, 10].")
            self.save_dir = parse_folder(save_dir, "save_dir")
        self._during_batch = ExitStack()
        self._begin(0)

    def _begin(self, first_step: int) -> None:
        self.report: Report | None = None
        self._due = [first_step + step for step in self.steps]
        self._measured: defaultdict[str, Measured] = defaultdict(Measured)
        self._timeline, self._watched = Timeline(), list[int]()
        self._survey: Survey | None = None
        self._folder: str | None = None
        self._step = self._batches = self._passes = self._retries = 0
        self._scale, self._skipped, self._printed = 1.0, False, False

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer.global_step)
        hear_stock_steps(self, trainer, self._hear)
        if self.save_dir:
            self._folder = (
                self.save_dir if "://" in self.save_dir else os.path.join(trainer.log_dir or "", self.save_dir)
            )
            create_folder(trainer, self._folder, "save_dir", writes=trainer.is_global_zero)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._during_batch.close()
        self._step = trainer.global_step
        if not self._due or self._step < self._due[0]:
            return
        if self._survey is None:
            self._survey = _survey_for(trainer)
            self._scale, self._skipped, self._batches = loss_scale(trainer), False, 0
        self._batches += 1
        self._during_batch.enter_context(self._survey.attached(trainer.strategy))
        self._during_batch.enter_context(measuring_updates(pl_module, self._survey.measured))

    def _hear(self, trainer: Trainer, record: StepRecord) -> None:
        self._timeline.add(self._step, record)
        self._skipped = self._skipped or record.skipped

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._during_batch.close()
        for record in published_records(trainer):
            self._hear(trainer, record)
        if self._survey is None or trainer.global_step == self._step:
            return
        self._retries = self._retries + 1 if self._skipped and self._retries < _RETRIES else 0
        if not self._retries:
            self._due = [step for step in self._due if step >= trainer.global_step]
        # A skipped step counts where no other has: its forward pass may show why.
        if not self._retries or not self._watched:
            self._collect(trainer, self._survey)
            self._publish(trainer, final=not self._due)
        self._survey = None

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._during_batch.close()
        self._survey = None
        vars(self).pop("on_before_optimizer_step", None)
        if self._watched:
            self._publish(trainer, final=True)
        else:
            rank_zero_warn(f"PrecisionAudit has no report: the run ended before it finished step {self.steps[0]}.")

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._during_batch.close()
        if self._watched and trainer.state.fn == "fit":
            self._publish(trainer, final=True)

    def _collect(self, trainer: Trainer, survey: Survey) -> None:
        for of_rank in from_each_rank(trainer, dict(survey.measured)):
            for path, measured in of_rank.items():
                self._measured[path] += measured
        self._passes += self._batches * trainer.world_size
        self._watched.append(self._step)

    def _publish(self, trainer: Trainer, final: bool) -> None:
        """No collectives: this also runs after an error."""
        plugin, total = trainer.precision_plugin, reduce(iadd, self._measured.values(), Measured())
        if plan := plan_of(trainer):
            compute = plan.autocast or plan.compute
        else:
            compute = PRECISIONS[plugin.precision].compute if plugin.precision in PRECISIONS else torch.bfloat16
        paths = list(modules_by_path(trainer.lightning_module))
        run = Run(compute, trainer.strategy.root_device.type, self._scale, self._passes, total, paths)
        timeline = list(self._timeline.points)
        self.report = Report.of(self._measured, run, plugin.precision, trainer.world_size, self._watched, timeline)
        written = self._write(self.report, self._folder) if self._folder and trainer.is_global_zero else ""
        if final and trainer.is_global_zero and not self._printed:
            self._printed = True
            tqdm.write(f"{self.report}{written}")

    def _write(self, report: Report, folder: str) -> str:
        try:
            write_file(folder, "report.json", json.dumps(report.to_dict(), indent=1, allow_nan=False).encode())
            return f"\nFull report: {write_file(folder, 'report.html', report.to_html().encode())}"
        except OSError as error:  # a report is not worth a run
            warnings.warn(f"PrecisionAudit could not write to {folder}: {error}", stacklevel=1)
            return ""


def _survey_for(trainer: Trainer) -> Survey:
    plugin, module = trainer.precision_plugin, trainer.lightning_module
    if (plan := plan_of(trainer)) is None:
        return Survey(module, set(), autocasting=plugin.precision.endswith("-mixed"))
    in_fp32 = {path for path, dtype in plan.regions if dtype.itemsize > 2}
    return Survey(module, in_fp32, autocasting=plan.autocast is not None)
