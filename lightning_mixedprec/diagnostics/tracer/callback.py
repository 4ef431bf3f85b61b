"""`NonFiniteTracer`: which module made the first inf or NaN."""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from typing_extensions import override

from lightning_mixedprec.compat.lightning import LightningModule, Trainer, rank_zero_warn
from lightning_mixedprec.compat.modules import times_written
from lightning_mixedprec.compat.namespaces import CheckedCallback
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.core.parsing import is_unset, parse_bool, parse_choice, parse_count
from lightning_mixedprec.diagnostics.tracer.culprit import Culprit, culprit_for, is_due_to_scale
from lightning_mixedprec.diagnostics.tracer.replay import RecordedBatch, obstacle_to_replay, replay
from lightning_mixedprec.diagnostics.tracer.tape import Tape
from lightning_mixedprec.diagnostics.training import StepRecord, from_each_rank, hear_stock_steps, published_records
from lightning_mixedprec.diagnostics.watch.folder import create_folder, parse_folder, write_file
from lightning_mixedprec.diagnostics.watch.operations import tensors_in
from lightning_mixedprec.errors import SetupError, as_setup_error


class NonFiniteTracer(CheckedCallback):
    """When a step's gradients are not finite, names the module, the data or the weight that began it.

    Each finding is a warning, and an entry of `culprits` on every rank. An fp16 overflow that a smaller loss scale
    would have avoided is not a finding.

    Args:
        watch: Record every step as it runs, which is slow. By default only a bad step is looked at, by running its
            batches again with the same random state.
        action: "warn" lets the run go on; "error" stops it at the first finding.
        save_dir: A folder in which to save the batch at fault.
        max_reports: After this many findings the tracer does nothing more.
    """

    def __init__(
        self,
        watch: bool | None = False,
        action: str | None = "warn",
        save_dir: str | os.PathLike | None = None,
        max_reports: int | None = 3,
    ) -> None:
        with as_setup_error():
            self.watch = parse_bool(watch, "watch", default=False)
            self.action = parse_choice("warn" if is_unset(action) else action, "action", ("warn", "error"))
            self.save_dir = parse_folder(save_dir, "save_dir")
            self.max_reports = float("inf") if is_unset(max_reports) else parse_count(max_reports, "max_reports")
        self.culprits: list[Culprit] = []
        self._reports = 0
        self._window: list[tuple[RecordedBatch, Tape | None]] = []
        self._during_batch = ExitStack()
        self._edits_batches: bool | None = None

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.watch and (obstacle := obstacle_to_replay(trainer)):
            raise SetupError(
                f"NonFiniteTracer cannot run a batch again, because {obstacle}. Use NonFiniteTracer(watch=True)."
            )
        if self.save_dir:
            create_folder(trainer, self.save_dir, "save_dir", writes=True)
        hear_stock_steps(self, trainer, self._judge)
        self._reports, self._edits_batches = 0, None

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._during_batch.close()
        if self._window and self._window[-1][0].step != trainer.global_step:
            self._window = []
        if self._reports >= self.max_reports:
            return
        tape = Tape(pl_module) if self.watch else None
        if tape is not None:
            self._during_batch.enter_context(tape.attached(trainer.strategy))

        def remember(training_step: Callable[..., Any], batch: Any, *others: Any) -> Any:
            # Batches are kept by reference, unless the step is seen to edit them in place.
            tensors = list(tensors_in(batch, "batch").values())
            versions = list(map(times_written, tensors))
            kept = None if isinstance(batch, Iterator) else batch
            self._window.append(
                (RecordedBatch.now(pl_module, kept, others, batch_idx, self._edits_batches is not False), tape)
            )
            output = training_step(batch, *others)
            self._edits_batches = self._edits_batches or versions != list(map(times_written, tensors))
            return output

        self._during_batch.enter_context(MethodPatch(trainer.strategy, "training_step", remember))

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._during_batch.close()
        for record in published_records(trainer):
            self._judge(trainer, record)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._during_batch.close()
        self._window = []
        vars(self).pop("on_before_optimizer_step", None)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def _judge(self, trainer: Trainer, record: StepRecord) -> None:
        if not record.skipped or not self._window:
            return
        window, self._window = self._window, []
        for recorded, tape in window:
            if culprit := self._trace(trainer, recorded, tape, record.scale):
                self.culprits.append(culprit)
                self._report(str(culprit))
                return
        if record.scale <= 1:
            again = "" if self.watch else " If training_step is not repeatable, use NonFiniteTracer(watch=True)."
            self._report(
                f"Step {window[-1][0].step}: the gradient norm is not finite, but each rank's backward pass gave "
                f"finite gradients. Their sum or their squares overflowed, or a hook changed them.{again}"
            )

    def _trace(self, trainer: Trainer, recorded: RecordedBatch, tape: Tape | None, scale: float) -> Culprit | None:
        """The first culprit of this batch on any rank."""
        if tape is None:
            tape, scale = Tape(trainer.lightning_module), 1.0
            replay(trainer, recorded, tape)
        origin, mine = tape.origin(), None
        if origin is not None and not (scale > 1 and is_due_to_scale(origin)):
            culprit = culprit_for(origin, tape.modules, trainer.global_rank, recorded.step, recorded.batch_idx)
            mine = ((culprit.cause == "peer", origin.order), culprit)
        found = [entry for entry in from_each_rank(trainer, mine) if entry is not None]
        if not found:
            return None
        culprit = min(found, key=lambda entry: entry[0])[1]
        if self.save_dir is None:
            return culprit
        path = self._save(self.save_dir, recorded, culprit) if culprit.rank == trainer.global_rank else None
        return replace(culprit, saved_batch=from_each_rank(trainer, path)[culprit.rank])

    def _save(self, folder: str, recorded: RecordedBatch, culprit: Culprit) -> str | None:
        def compact(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to("cpu", copy=True)

        content = {"batch": recorded.batch, "batch_idx": recorded.batch_idx, "random_state": recorded.random_state}
        try:
            torch.save(apply_to_collection(content, torch.Tensor, compact, allow_frozen=True), file := io.BytesIO())
            return write_file(folder, f"step{culprit.step}-rank{culprit.rank}.pt", file.getvalue())
        except Exception as error:  # the other ranks are waiting, and the finding matters more than the file
            warnings.warn(f"NonFiniteTracer could not save the batch in {folder}: {error}", stacklevel=1)
            return None

    def _report(self, finding: str) -> None:
        self._reports += 1
        if self.action == "error":
            raise FloatingPointError(f"NonFiniteTracer: {finding}")
        rank_zero_warn(f"NonFiniteTracer: {finding}")
