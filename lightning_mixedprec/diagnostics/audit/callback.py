"""`PrecisionAudit`: what a few watched steps show about speed, range and rounding."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial, reduce
from operator import iadd
from typing import Any

import torch
from tqdm import tqdm
from typing_extensions import override

from lightning_mixedprec.compat.lightning import LightningModule, Trainer, is_param_in_hook_signature, rank_zero_warn
from lightning_mixedprec.compat.namespaces import CheckedCallback
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.core.names import modules_by_path
from lightning_mixedprec.core.parsing import parse_bool, parse_count, parse_list
from lightning_mixedprec.diagnostics.audit.findings import Run
from lightning_mixedprec.diagnostics.audit.measurements import Measured
from lightning_mixedprec.diagnostics.audit.report import Report
from lightning_mixedprec.diagnostics.audit.run_findings import from_tracer
from lightning_mixedprec.diagnostics.audit.survey import Survey
from lightning_mixedprec.diagnostics.audit.updates import measuring_updates
from lightning_mixedprec.diagnostics.folder import create_folder, parse_folder, write_file
from lightning_mixedprec.diagnostics.history import (
    Timeline,
    learning_rates,
    losses_in,
    read_losses,
)
from lightning_mixedprec.diagnostics.replay.accuracy import Accuracy, check_accuracy, obstacle_to_comparison
from lightning_mixedprec.diagnostics.replay.batch import RecordedBatch
from lightning_mixedprec.diagnostics.replay.causes import FirstBatch
from lightning_mixedprec.diagnostics.replay.experiments import Experiments
from lightning_mixedprec.diagnostics.tracer.callback import NonFiniteTracer
from lightning_mixedprec.diagnostics.training import (
    StepRecord,
    compute_dtype,
    from_each_rank,
    hear_stock_steps,
    kept_in_fp32,
    loss_scale,
    plan_of,
    published_records,
    unweighted_tokens,
)
from lightning_mixedprec.errors import as_setup_error
from lightning_mixedprec.stored import restore

# A skipped step has no update to measure, so the next is watched too. fp16 takes fewer than this to settle.
_RETRIES = 20


class PrecisionAudit(CheckedCallback):
    """Watches a few steps and reports, by module, what costs speed or accuracy, with a fix for each finding.

    The report prints after the last watched step, and is `report` on every rank. Other steps cost nothing.

    Args:
        steps: The optimizer steps to watch, counted from 0 at the start of `fit`, also after a resume.
        save_dir: The folder for `report.json` and `report.html`, below the Trainer's `log_dir` unless it is absolute
            or a URL. None writes nothing.
        against_fp32: Run each watched step's first batch again, in 16 bits and in fp32, to find the modules that
            change the answer. Turn it off if `training_step` must not run twice.
    """

    against_fp32 = True  # for an audit that an earlier release pickled

    def __init__(
        self,
        steps: Sequence[int | str] | int | str = (0, 10, 100),
        save_dir: str | os.PathLike | None = "precision_audit",
        against_fp32: bool | None = True,
    ) -> None:
        with as_setup_error():
            listed = parse_list(steps.strip("[]() ") if isinstance(steps, str) else steps)
            self.steps = sorted({parse_count(step, "steps", 0) for step in listed})
            if not self.steps:
                raise ValueError("PrecisionAudit needs a step to watch, such as steps=[0, 10].")
            self.save_dir = parse_folder(save_dir, "save_dir")
            self.against_fp32 = parse_bool(against_fp32, "against_fp32", default=True)
        self._during_batch = ExitStack()
        self._begin(0)

    def _begin(self, first_step: int) -> None:
        self.report: Report | None = None
        self._due = [first_step + step for step in self.steps]
        self._measured: defaultdict[str, Measured] = defaultdict(partial(restore, "measured", "call"))
        self._timeline, self._watched = Timeline(), list[int]()
        self._survey: Survey | None = None
        self._folder: str | None = None
        self._step = self._batches = self._passes = self._retries = 0
        self._scale, self._skipped = 1.0, False
        self._printed: set[str] | None = None
        self._first: FirstBatch | None = None
        self._accuracies: list[Accuracy] = []
        self._tokens: list[int | None] = []
        self._token_counts: list[list[int]] = []
        self._losses: list[torch.Tensor] = []
        self._rates: dict[int, float] = {}
        self._stock_records: list[StepRecord] = []
        self._notes: list[str] = []

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(trainer.global_step)
        hear_stock_steps(self, trainer, self._hear)
        self._compares = self.against_fp32 and compute_dtype(trainer).itemsize == 2
        if self._compares and (obstacle := obstacle_to_comparison(trainer)):
            self._compares = False
            self._notes.append(f"No step was held against fp32, because {obstacle}.")
        if self.save_dir:
            self._folder = (
                self.save_dir if "://" in self.save_dir else os.path.join(trainer.log_dir or "", self.save_dir)
            )
            create_folder(trainer, self._folder, "save_dir", writes=trainer.is_global_zero)

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._during_batch.close()
        self._step, self._rates = trainer.global_step, learning_rates(trainer.optimizers)
        watched = bool(self._due) and self._step >= self._due[0]
        compare = watched and self._survey is None and not self._retries
        if self._compares and (compare or self._first is None):
            # The strategy's hook is the last, so the module and the other callbacks have prepared the step.
            patch = MethodPatch(trainer.strategy, "on_train_batch_start", self._before_step, trainer, compare)
            self._during_batch.enter_context(patch)
        if not watched:
            return
        if self._survey is None:
            self._survey = _survey_for(trainer)
            self._scale, self._skipped, self._batches, self._tokens = loss_scale(trainer), False, 0, []
        self._batches += 1
        self._tokens.append(unweighted_tokens(trainer, batch) if pl_module.automatic_optimization else None)
        self._during_batch.enter_context(self._survey.attached(trainer.strategy))
        self._during_batch.enter_context(measuring_updates(pl_module, self._survey.measured))

    def _before_step(self, hook: Callable[..., None], trainer: Trainer, compare: bool, batch: Any, index: int) -> None:
        hook(batch, index)
        module = trainer.lightning_module
        others = (index,) if is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2) else ()
        recorded = RecordedBatch.now(module, batch, others, index, clone=False)
        self._first = self._first or FirstBatch(recorded)
        if compare:
            experiments, diffuse = Experiments(trainer, recorded), any(each.diffuse for each in self._accuracies)
            accuracy = check_accuracy(experiments, loss_scale(trainer), self._first, self._timeline.points, diffuse)
            self._accuracies.append(accuracy)

    def _hear(self, trainer: Trainer, record: StepRecord) -> None:
        self._stock_records.append(record)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any) -> None:
        self._during_batch.close()
        self._losses += losses_in(outputs)
        if self._first:
            self._first.note_loss(self._losses, trainer)
        records, self._stock_records = [*published_records(trainer), *self._stock_records], []
        for record in records:
            self._timeline.add(self._step, record, self._losses, self._rates.get(id(record.optimizer)))
            self._skipped = self._skipped or record.skipped
        if records:
            self._losses = []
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
        self._survey = self._first = None
        vars(self).pop("on_before_optimizer_step", None)
        read_losses(self._timeline.points, partial(from_each_rank, trainer))
        if self._watched:
            self._publish(trainer, final=True)
        else:
            rank_zero_warn(f"PrecisionAudit has no report: the run ended before it finished step {self.steps[0]}.")

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._during_batch.close()
        if self._watched and trainer.state.fn == "fit":
            with suppress(RuntimeError):  # the device may be lost
                read_losses(self._timeline.points, lambda own: [own])
            self._publish(trainer, final=True)

    def _collect(self, trainer: Trainer, survey: Survey) -> None:
        read_losses(self._timeline.points, partial(from_each_rank, trainer))
        ranks = from_each_rank(trainer, (dict(survey.measured), self._tokens))
        self._token_counts.append([count for _, counts in ranks for count in counts if count is not None])
        for of_rank, _ in ranks:
            for path, measured in of_rank.items():
                self._measured[path] += measured
        self._passes += self._batches * trainer.world_size
        self._watched.append(self._step)

    def _publish(self, trainer: Trainer, final: bool) -> None:
        """No collectives: this also runs after an error."""
        total, paths = (
            reduce(iadd, self._measured.values(), Measured()),
            list(modules_by_path(trainer.lightning_module)),
        )
        device, compute = trainer.strategy.root_device.type, compute_dtype(trainer)
        kept = kept_in_fp32(trainer)
        run = Run(compute, device, self._scale, self._passes, total, paths, self._accuracies, self._token_counts, kept)
        traced = [
            finding
            for callback in trainer.callbacks  # type: ignore[attr-defined]
            if isinstance(callback, NonFiniteTracer)
            for finding in from_tracer(callback.culprits, callback.notices)
        ]
        precision, points = trainer.precision_plugin.precision, self._timeline.points
        self.report = Report.of(
            self._measured, run, precision, trainer.world_size, self._watched, points, traced, self._notes
        )
        written = self._write(self.report, self._folder) if self._folder and trainer.is_global_zero else ""
        # Once more if the run went wrong after the last watched step.
        grave = {finding.kind for finding in self.report.findings if finding.severity == "high"}
        if final and trainer.is_global_zero and (self._printed is None or not grave <= self._printed):
            self._printed = grave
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
        return Survey(module, set(), autocasting=plugin.precision.endswith("-mixed"), compute=compute_dtype(trainer))
    in_fp32 = {path for path, dtype in plan.regions if dtype.itemsize > 2}
    return Survey(module, in_fp32, autocasting=plan.autocast is not None, compute=compute_dtype(trainer))
