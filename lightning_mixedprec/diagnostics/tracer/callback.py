"""`NonFiniteTracer`: which module made the first inf or NaN."""

import io
import math
import os
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from typing_extensions import override

from lightning_mixedprec.compat.lightning import LightningModule, Trainer, rank_zero_warn
from lightning_mixedprec.compat.modules import times_written
from lightning_mixedprec.compat.namespaces import CheckedCallback
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.core.names import some
from lightning_mixedprec.core.parsing import is_unset, parse_bool, parse_choice, parse_count, parse_float
from lightning_mixedprec.diagnostics.folder import create_folder, parse_folder, write_file
from lightning_mixedprec.diagnostics.history import (
    Point,
    learning_rates,
    losses_in,
    point_of,
)
from lightning_mixedprec.diagnostics.replay.batch import RecordedBatch, obstacle_to_replay, replay
from lightning_mixedprec.diagnostics.replay.causes import Cause, FirstBatch, diverging, odd_batch
from lightning_mixedprec.diagnostics.tracer.culprit import (
    Culprit,
    culprit_for,
    diagnosed,
    is_due_to_scale,
    with_cast_of_weight,
)
from lightning_mixedprec.diagnostics.tracer.notices import Notice, is_spike, overflow_notice, spike_notice
from lightning_mixedprec.diagnostics.tracer.tape import Tape
from lightning_mixedprec.diagnostics.tracer.validation import ValidationWatch
from lightning_mixedprec.diagnostics.training import (
    StepRecord,
    compute_dtype,
    from_each_rank,
    has_no_weight,
    hear_stock_steps,
    published_records,
)
from lightning_mixedprec.diagnostics.watch.operations import named_tensors, shown_path
from lightning_mixedprec.errors import SetupError, as_setup_error

_RECENT_STEPS = 100


class NonFiniteTracer(CheckedCallback):
    """When a step's gradients are not finite, names the module, the data, the weight or the learning rate at fault.

    Each finding is a warning, and an entry of `culprits` on every rank.

    Args:
        watch: Record every step as it runs, which is slow. By default only a bad step is looked at, by running its
            batches again with the same random state.
        action: "warn" lets the run go on; "error" stops it at the first finding.
        save_dir: A folder in which to save the batch at fault.
        max_reports: After this many findings the tracer traces no more. Notices are counted apart.
        spike_factor: A norm of this many times the median of the last 100 is a spike. None looks for none.
    """

    # For a tracer that an earlier release pickled.
    spike_factor = 10.0
    notices: Sequence[Notice] = ()
    _validation: ValidationWatch | None = None
    _notices_before = 0

    def __init__(
        self,
        watch: bool | None = False,
        action: str | None = "warn",
        save_dir: str | os.PathLike | None = None,
        max_reports: int | None = 3,
        spike_factor: float | None = 10.0,
    ) -> None:
        with as_setup_error():
            self.watch = parse_bool(watch, "watch", default=False)
            self.action = parse_choice("warn" if is_unset(action) else action, "action", ("warn", "error"))
            self.save_dir = parse_folder(save_dir, "save_dir")
            self.max_reports = float("inf") if is_unset(max_reports) else parse_count(max_reports, "max_reports")
            self.spike_factor = math.inf if is_unset(spike_factor) else parse_float(spike_factor, "spike_factor")
            if self.spike_factor <= 1:
                raise ValueError(f"spike_factor={spike_factor!r} must be above 1.")
        self.culprits: list[Culprit] = []
        self.notices = []
        self._reports = 0
        self._window: list[tuple[RecordedBatch, Tape | None]] = []
        self._during_batch = ExitStack()
        self._edits_batches: bool | None = None

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._notices_before = len(self.notices)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.watch and (obstacle := obstacle_to_replay(trainer)):
            raise SetupError(
                f"NonFiniteTracer cannot run a batch again, because {obstacle}. Use NonFiniteTracer(watch=True)."
            )
        if self.save_dir:
            create_folder(trainer, self.save_dir, "save_dir", writes=True)
        hear_stock_steps(self, trainer, self._hear_stock_step)
        self._reports, self._edits_batches = 0, None
        self._first: FirstBatch | None = None
        self._points = deque[Point](maxlen=_RECENT_STEPS)
        self._norms = defaultdict[int, deque[float]](partial(deque, maxlen=_RECENT_STEPS))
        self._losses: list[torch.Tensor] = []
        self._rates: dict[int, float] = {}
        self._stock_records: list[StepRecord] = []
        self._judged_overflows: set[tuple[str, str | None]] = set()
        self._odd_batch: tuple[int, Cause] | None = None

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._during_batch.close()
        if self._window and self._window[-1][0].step != trainer.global_step:
            self._window = []
        self._rates = learning_rates(trainer.optimizers)
        if self._reports >= self.max_reports:
            return
        tape = Tape(pl_module) if self.watch else None
        if tape is not None:
            self._during_batch.enter_context(tape.attached(trainer.strategy))

        def remember(training_step: Callable[..., Any], batch: Any, *others: Any) -> Any:
            # Batches are kept by reference, unless the step is seen to edit them in place.
            tensors = list(named_tensors(batch, "batch").values())
            versions = list(map(times_written, tensors))
            kept = None if isinstance(batch, Iterator) else batch
            self._window.append(
                (RecordedBatch.now(pl_module, kept, others, batch_idx, self._edits_batches is not False), tape)
            )
            self._first = self._first or FirstBatch(self._window[-1][0])
            output = training_step(batch, *others)
            self._edits_batches = self._edits_batches or versions != list(map(times_written, tensors))
            return output

        self._during_batch.enter_context(MethodPatch(trainer.strategy, "training_step", remember))

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any) -> None:
        self._during_batch.close()
        if self._first is None or self._reports >= self.max_reports:
            return
        losses = losses_in(outputs)
        self._losses += losses
        self._first.note_loss(losses, trainer)
        records, self._stock_records = [*published_records(trainer), *self._stock_records], []
        step = self._window[-1][0].step if self._window else trainer.global_step - 1
        for record in records:
            self._points.append(point_of(step, record, self._losses, self._rates.get(id(record.optimizer))))
            if record.skipped:
                self._judge(trainer, record)
            else:
                self._look_for_spike(trainer, record)
                self._look_for_overflow(trainer)
        if records:
            self._losses = []

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._during_batch.close()
        self._window, self._first, self._losses, self._points = [], None, [], deque()
        vars(self).pop("on_before_optimizer_step", None)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_room_for_notices:
            self._validation = ValidationWatch(trainer)

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._validation:
            self._validation.batch_idx = batch_idx

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        watch, self._validation = self._validation, None
        names, culprit = watch.finish() if watch else ([], None)
        if watch is None or not names:
            return
        step, found = trainer.global_step, f"in validation, {some(names)} is not finite."
        if culprit is None:
            fix = "No batch shows why. Look at how it is computed, such as a mean over nothing."
            self._notice(Notice("validation", step, (), found, fix))
            return
        cause = " ".join(culprit.found.replace(f"{shown_path('')} (", "validation_step (").split())
        found += f" Batch {culprit.batch_idx}, rank {culprit.rank}: {cause}"
        saved = self._save(trainer, watch.recorded, culprit.rank, f"validation-step{step}")
        self._notice(Notice("validation", step, (culprit.module,), found, culprit.fix, saved))

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
        if self._validation:
            self._validation.close()
            self._validation = None

    def _hear_stock_step(self, trainer: Trainer, record: StepRecord) -> None:
        """Lightning's plugins apply a bad update, so the replay must come before it."""
        self._stock_records.append(record)
        if record.skipped:
            self._judge(trainer, record)

    def _judge(self, trainer: Trainer, record: StepRecord) -> None:
        window, self._window = self._window, []
        for recorded, tape in window:
            if culprit := self._trace(trainer, recorded, tape, record.scale):
                self.culprits.append(culprit := self._diagnosed(trainer, culprit, recorded))
                self._report(str(culprit))
                return
        if not window or record.scale > 1:
            return
        found = f"Step {window[-1][0].step}: the gradient norm is not finite"
        if cause := diverging(trainer, list(self._points)):
            self._report(f"{found}, because {cause.found}.\n  Fix: {cause.fix}")
            return
        again = "" if self.watch else " If training_step is not repeatable, use NonFiniteTracer(watch=True)."
        self._report(
            f"{found}, but each rank's backward pass gave finite gradients. "
            f"Their sum or their squares overflowed, or a hook changed them.{again}"
        )

    def _diagnosed(self, trainer: Trainer, culprit: Culprit, recorded: RecordedBatch) -> Culprit:
        assert self._first is not None
        culprit = with_cast_of_weight(trainer, culprit)
        if not obstacle_to_replay(trainer):
            culprit = diagnosed(trainer, culprit, recorded, self._first, list(self._points))
        if culprit.cause == "divergence" and self._odd_batch and self._odd_batch[0] >= self._points[0]["step"]:
            step, odd = self._odd_batch
            explanation = f"{culprit.explanation}, since step {step}, where {odd.found}"
            culprit = replace(culprit, cause="data", tensor=odd.tensor, explanation=explanation, advice=odd.fix)
        return replace(culprit, saved_batch=self._save(trainer, recorded, culprit.rank, f"step{culprit.step}"))

    def _look_for_spike(self, trainer: Trainer, record: StepRecord) -> None:
        earlier = self._norms[id(record.optimizer)]
        if self._window and self._has_room_for_notices and is_spike(record.norm, earlier, self.spike_factor):
            assert self._first is not None
            batches = [recorded for recorded, _ in self._window]
            rank, index = self._highest_loss(trainer, len(batches))
            step, cause = batches[index].step, odd_batch(trainer, batches[index], self._first)
            if cause:
                self._odd_batch, rank = (step, cause), cause.rank
            notice = spike_notice(trainer, step, record.norm, earlier, cause or diverging(trainer, list(self._points)))
            self._notice(replace(notice, saved_batch=self._save(trainer, batches[index], rank, f"step{step}")))
        earlier.append(record.norm)

    def _highest_loss(self, trainer: Trainer, batches: int) -> tuple[int, int]:
        """The rank, and the index in this step's window."""
        ranks = from_each_rank(trainer, [float(loss) for loss in self._losses[:batches]])
        places = [(loss, rank, index) for rank, losses in enumerate(ranks) for index, loss in enumerate(losses)]
        return max(places, default=(0.0, 0, 0))[1:]

    def _look_for_overflow(self, trainer: Trainer) -> None:
        if not self.watch or compute_dtype(trainer) != torch.float16 or obstacle_to_replay(trainer):
            return
        for recorded, tape in self._window:
            assert tape is not None and self._first is not None
            overflows = [where for of_rank in from_each_rank(trainer, tape.fp16_overflows()) for where in of_rank]
            new = [where for where in overflows if where not in self._judged_overflows]
            if new and self._has_room_for_notices:
                self._judged_overflows.update(new)
                if notice := overflow_notice(trainer, recorded, self._first, list(self._points)):
                    self._notice(notice)

    def _trace(self, trainer: Trainer, recorded: RecordedBatch, tape: Tape | None, scale: float) -> Culprit | None:
        """The first culprit of this batch on any rank."""
        if tape is None:
            tape, scale = Tape(trainer.lightning_module), 1.0
            replay(trainer, recorded, tape)
        origin, mine = None if has_no_weight(trainer, recorded.batch) else tape.origin(), None
        if origin is not None and not (scale > 1 and is_due_to_scale(origin)):
            culprit = culprit_for(origin, tape.modules, trainer.global_rank, recorded.step, recorded.batch_idx)
            mine = ((culprit.cause == "peer", origin.order), culprit)
        found = [entry for entry in from_each_rank(trainer, mine) if entry is not None]
        return min(found, key=lambda entry: entry[0])[1] if found else None

    def _save(self, trainer: Trainer, recorded: RecordedBatch | None, rank: int, name: str) -> str | None:
        """The file that `rank` wrote its batch to. A collective."""
        if self.save_dir is None:
            return None
        path = None
        if recorded is not None and rank == trainer.global_rank:
            path = _write_batch(self.save_dir, f"{name}-rank{rank}.pt", recorded)
        return from_each_rank(trainer, path)[rank]

    @property
    def _has_room_for_notices(self) -> bool:
        return len(self.notices) - self._notices_before < self.max_reports

    def _notice(self, notice: Notice) -> None:
        self.notices = [*self.notices, notice]
        rank_zero_warn(f"NonFiniteTracer: {notice}")

    def _report(self, finding: str) -> None:
        self._reports += 1
        if self.action == "error":
            raise FloatingPointError(f"NonFiniteTracer: {finding}")
        rank_zero_warn(f"NonFiniteTracer: {finding}")


def _write_batch(folder: str, name: str, recorded: RecordedBatch) -> str | None:
    def compact(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to("cpu", copy=True)

    content = {"batch": recorded.batch, "batch_idx": recorded.batch_idx, "random_state": recorded.random_state}
    try:
        torch.save(apply_to_collection(content, torch.Tensor, compact, allow_frozen=True), file := io.BytesIO())
        return write_file(folder, name, file.getvalue())
    except Exception as error:  # the other ranks are waiting, and the finding matters more than the file
        warnings.warn(f"NonFiniteTracer could not save the batch in {folder}: {error}", stacklevel=1)
        return None
