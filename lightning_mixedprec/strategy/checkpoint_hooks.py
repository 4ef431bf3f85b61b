"""What the strategy does at Lightning's checkpoint hooks. The work itself is in the `checkpoint` package."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import nn

from lightning_mixedprec.checkpoint import loading
from lightning_mixedprec.checkpoint.after_import.optimizers import IMPORTED, fit_optimizers
from lightning_mixedprec.checkpoint.after_import.progress import Progress, scheduled_optimizers
from lightning_mixedprec.checkpoint.after_import.weights import complete_names
from lightning_mixedprec.checkpoint.errors import CheckpointError, checkpoint_ranks
from lightning_mixedprec.checkpoint.format import full, model_files
from lightning_mixedprec.checkpoint.format.models import adapter_tensors
from lightning_mixedprec.checkpoint.format.record import make_record
from lightning_mixedprec.checkpoint.format.tree import PREPROCESSORS, RECORD
from lightning_mixedprec.checkpoint.resume.position import Position
from lightning_mixedprec.checkpoint.saving import Saver
from lightning_mixedprec.checkpoint.state import frozen
from lightning_mixedprec.checkpoint.state.fingerprint import Fingerprint
from lightning_mixedprec.checkpoint.state.optimizers import describe_window, load_optimizers, window_sums_for
from lightning_mixedprec.checkpoint.state.weights import check_planned, load_weights
from lightning_mixedprec.checkpoint.storage.path import StoragePath
from lightning_mixedprec.compat.checkpoint_lookup import folder_of, replace_linking
from lightning_mixedprec.compat.fit_loop import after_fit_loop
from lightning_mixedprec.compat.lightning import (
    _PATH,
    Callback,
    CheckpointIO,
    LightningModule,
    TorchCheckpointIO,
    Trainer,
    TrainerFn,
    is_overridden,
    rank_zero_info,
    rank_zero_warn,
)
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.compat.trainer import trainer_of
from lightning_mixedprec.core.names import canonical, some
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.fsdp.module_methods import reaches_shards
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.precision.master_seeds import AppliedPlan
from lightning_mixedprec.stored import stored
from lightning_mixedprec.strategy.checkpoint_folders import check_folders, model_checkpoints

# WeightAveraging saves the average under the first, and the trained weights under the second.
_WEIGHTS = {"state_dict", "current_model_state"}


@stored
class CheckpointHooks:
    _imported: Progress | None = None

    def __init__(
        self, checkpoint_format: str, async_save: bool, trainable_only: bool, timeout: timedelta | None
    ) -> None:
        self._format, self._async_save = checkpoint_format, async_save
        self._trainable_only, self._timeout = trainable_only, timeout
        self._saver = Saver(checkpoint_format)
        self._position = Position()
        self._baseline: dict[str, Fingerprint] | None = None
        self._unchecked_base: dict[str, Any] = {}
        self._trained: frozen.TrainedWeights | None = None
        self._until_teardown = ExitStack()
        self._window: dict[str, Any] | None = None
        self._in_training = False

    def check_io(self, checkpoint_io: object) -> None:
        if _is_users(checkpoint_io) and (self._format != "full" or self._async_save):
            raise SetupError(
                f"{type(checkpoint_io).__name__} writes one whole checkpoint from rank 0, in its own time. Use it"
                ' with checkpoint_format="full" and async_save=False, or leave it out. Where a library takes only a'
                ' name, use strategy="mixedprec_fsdp2_full_checkpoints".'
            )

    def forget_module(self) -> None:
        self._baseline, self._position = None, Position()

    def save(
        self,
        module: LightningModule,
        checkpoint_io: CheckpointIO,
        plan: Plan | None,
        rank_group: RankGroup,
        checkpoint: dict[str, Any],
        path: _PATH,
        storage_options: Any,
    ) -> None:
        if storage_options is not None and not _is_users(checkpoint_io):
            raise SetupError("storage_options is only for a CheckpointIO plugin. Configure fsspec itself instead.")
        checkpoint = with_whole_hyperparameters(checkpoint, module)
        checkpoint = self._with_record(module, plan, rank_group, checkpoint)
        if _is_users(checkpoint_io):
            whole = full.Snapshot.take(checkpoint, rank_group, None).checkpoint
            rank_group.on_first(
                f"Saving {path} failed",
                lambda: checkpoint_io.save_checkpoint(whole, path, storage_options=storage_options),
            )
        elif self._in_training and self._may_save_in_background(module.trainer):
            self._saver.start_save(checkpoint, path, rank_group, self._timeout)
        else:
            self._saver.save(checkpoint, path, rank_group)

    def wait(self) -> None:
        self._saver.wait()

    @contextmanager
    def in_foreground(self) -> Iterator[None]:
        before, self._async_save = self._async_save, False
        try:
            yield
        finally:
            self._async_save = before

    def remove(self, checkpoint_io: CheckpointIO, rank_group: RankGroup, path: _PATH) -> None:
        if not _is_users(checkpoint_io):
            self._saver.remove(path, rank_group)
        elif rank_group.rank == 0:
            checkpoint_io.remove_checkpoint(path)

    def load(
        self,
        trainer: Trainer,
        rank_group: RankGroup,
        path: _PATH,
        weights_only: bool | None,
        prepared: Callable[[], nn.Module],
    ) -> dict[str, Any]:
        """`prepared` lays the model out, for a checkpoint that is read into its shards."""
        self._saver.wait()
        checkpoint_io, fitting = trainer.strategy.checkpoint_io, trainer.state.fn == TrainerFn.FITTING
        if _is_users(checkpoint_io):
            checkpoint = rank_group.on_each(
                f"Reading {path} failed", lambda: checkpoint_io.load_checkpoint(path, weights_only=weights_only)
            )
        else:
            # Where no layout is needed the model is prepared later, so that on_load_checkpoint may still reshape it.
            prepare = prepared if rank_group.size > 1 else None
            checkpoint = loading.load(path, rank_group, weights_only, prepare, fitting or _has_load_hooks(trainer))
        if fitting and (positions := checkpoint.get(RECORD, {}).get("ranks")):
            self._position.expect(trainer, checkpoint, positions, rank_group)
        return checkpoint

    def load_weights(
        self, trainer: Trainer, applied: AppliedPlan, rank_group: RankGroup, checkpoint: Mapping[str, Any], strict: bool
    ) -> None:
        module, plan = trainer.lightning_module, applied.current()
        if plan.mesh.sharded:
            check_planned(module, plan)
        record = checkpoint.get(RECORD, {})
        if IMPORTED in record and (base := complete_names(module, checkpoint["state_dict"], record[IMPORTED])):
            rank_zero_info(f"The imported run did not save {some(base)}, which stay as you built them.")
            record = {**record, "omitted": {name: {"names": [name]} for name in base}}
        self._check_base(trainer, rank_group, checkpoint)
        self._note_baseline(module, rank_group)
        frozen.note_loaded(module, checkpoint["state_dict"])
        lines = load_weights(
            module,
            checkpoint["state_dict"],
            record,
            plan=plan,
            master_seeds=applied.seeds,
            rank_group=rank_group,
            strict=strict,
            training=trainer.state.fn == TrainerFn.FITTING,
        )
        if "current_model_state" in checkpoint:
            for key in _WEIGHTS:  # the callback loads both strictly
                frozen.fill_in(checkpoint[key], checkpoint.get(RECORD, {}).get("omitted", {}), module)
        if "current_model_state" in checkpoint and checkpoint.get("optimizer_states"):
            applied.seeds.clear()  # those were WeightAveraging's averages, not the masters
        for line in lines:
            rank_zero_info(line)

    def load_optimizers(self, trainer: Trainer, checkpoint: Mapping[str, Any]) -> None:
        module, lines = trainer.lightning_module, list[str]()
        if imported := checkpoint.get(RECORD, {}).get(IMPORTED):
            scheduled = [] if imported["has_loops"] else scheduled_optimizers(trainer)
            states, rates, lines = fit_optimizers(
                module, trainer.optimizers, checkpoint["optimizer_states"], imported, scheduled
            )
            checkpoint = {**checkpoint, "optimizer_states": states}
            if not imported["has_loops"]:
                schedulers = checkpoint["imported_schedulers"]
                self._imported = Progress(imported["step"], rates, schedulers, "MixedPrecision" in checkpoint)
        for line in (*lines, *load_optimizers(module, trainer.optimizers, checkpoint)):
            rank_zero_info(line)
        self._window = checkpoint.get(RECORD, {}).get("window")

    def on_fit_setup(self, trainer: Trainer, rank_group: RankGroup) -> None:
        if is_overridden("on_train_batch_end", trainer.lightning_module):
            self._until_teardown.enter_context(_saving_after_the_modules_hook(trainer))
        if _is_users(trainer.strategy.checkpoint_io) or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        rank_group.on_first("Checking the checkpoint folders failed", lambda: check_folders(trainer, self._format))
        linking = [saver for saver in model_checkpoints(trainer) if saver.save_last == "link"]
        self._saver.link_prefixes = [
            StoragePath.of(folder_of(saver, trainer)) / saver.CHECKPOINT_NAME_LAST for saver in linking
        ]
        for saver in linking:
            self._until_teardown.enter_context(replace_linking(saver, self._link))

    def _link(self, trainer: Trainer, path: str, link: str) -> None:
        rank_group = checkpoint_ranks(trainer.strategy.cpu_group)  # type: ignore[attr-defined]
        rank_group.on_first(f"Linking {link} failed", lambda: self._saver.link(path, link))

    def on_train_loader(self, loader: object, device: torch.device) -> None:
        self._position.saw_loader(loader, device)

    def on_train_start(self, trainer: Trainer, rank_group: RankGroup) -> None:
        self._check_late_base(trainer.lightning_module, rank_group)
        self._note_baseline(trainer.lightning_module, rank_group)
        self._trained = frozen.TrainedWeights(trainer.lightning_module)
        if self._imported is not None:
            self._imported.catch_up(trainer, self._position, rank_group)
        saved, self._window, self._imported = self._window, None, None
        factor = self._position.start(trainer, in_window=bool(saved))
        if saved and factor and (sums := window_sums_for(trainer.lightning_module, saved, rank_group)):
            shares, share = saved.get("shares"), None
            if shares is not None:  # which take the place of the division by accumulate_grad_batches
                factor, share = 1, shares[rank_group.rank] if len(shares) == rank_group.size else fmean(shares)
            trainer.precision_plugin.resume_gradients(saved["scale"] / factor, sums, share)  # type: ignore[attr-defined]
        self._in_training = True

    def on_train_batch_start(self) -> None:
        if self._trained is not None:
            self._trained.look()

    def on_train_end(self) -> None:
        self._in_training = False
        self._saver.wait()

    def teardown(self) -> None:
        self._in_training, self._window, self._imported = False, None, None
        self._trained, self._unchecked_base = None, {}
        self._until_teardown.close()
        self._position.stop()
        try:
            self._saver.close()
        except RuntimeError as error:
            # Training has waited for its saves unless it failed, and that failure must stay the one that is raised.
            rank_zero_warn(str(error))

    def _may_save_in_background(self, trainer: Trainer) -> bool:
        if not self._async_save or trainer.interrupted:
            return False
        batches = trainer.fit_loop.epoch_loop.batch_idx + 1
        epoch_is_over = trainer.is_last_batch or batches >= trainer.num_training_batches
        unique = ("{step", "{epoch") if epoch_is_over else ("{step",)
        # ModelCheckpoint numbers a repeated name by looking at the folder, where an unfinished save does not show.
        return all(
            saver.save_top_k in (0, 1) or not saver.filename or any(field in saver.filename for field in unique)
            for saver in model_checkpoints(trainer)
        )

    def _check_base(self, trainer: Trainer, rank_group: RankGroup, checkpoint: Mapping[str, Any]) -> None:
        """In `fit`, the module may still load its frozen weights in `on_fit_start` or `on_train_start`."""
        module, saved = trainer.lightning_module, set(map(canonical, checkpoint["state_dict"]))
        omitted = {
            name: entry for name, entry in checkpoint.get(RECORD, {}).get("omitted", {}).items() if name not in saved
        }
        try:
            if omitted:
                frozen.check_omitted(module, omitted, rank_group)
        except CheckpointError:
            if trainer.state.fn != TrainerFn.FITTING:
                raise
            self._unchecked_base = omitted
            self._until_teardown.enter_context(
                after_fit_loop(trainer, lambda: self._check_late_base(module, rank_group))
            )

    def _check_late_base(self, module: nn.Module, rank_group: RankGroup) -> None:
        omitted, self._unchecked_base = self._unchecked_base, {}
        if omitted:
            frozen.check_omitted(module, omitted, rank_group)
            self._baseline = None

    def _note_baseline(self, module: nn.Module, rank_group: RankGroup) -> None:
        if self._trainable_only and self._baseline is None:
            self._baseline = frozen.baseline(module, rank_group)

    def _with_record(
        self, module: LightningModule, plan: Plan | None, rank_group: RankGroup, checkpoint: dict[str, Any]
    ) -> dict[str, Any]:
        trainer = trainer_of(module)  # none, if the module was only connected to the strategy
        optimizers = trainer.optimizers if trainer and "optimizer_states" in checkpoint else []
        record = make_record(module, plan, optimizers, rank_group.size)
        checkpoint = {**checkpoint, RECORD: record}
        if "averaging_state" in checkpoint:
            record["averaged"] = int(checkpoint["averaging_state"]["n_averaged"])
        if rank_group.rank == 0:
            record[PREPROCESSORS] = model_files.pack_held(
                (module, getattr(trainer, "datamodule", None)), record["models"]
            )
        if trainer and optimizers:
            record["ranks"] = self._position.capture(trainer, checkpoint, rank_group)
            if trainer.accumulate_grad_batches > 1 or not module.automatic_optimization:
                scale, sums = trainer.precision_plugin.pending_gradients()  # type: ignore[attr-defined]
                if any(rank_group.all_gather(bool(sums))):
                    record["window"] = describe_window(module, scale, sums, rank_group)
                    if (share := trainer.precision_plugin.pending_share()) is not None:  # type: ignore[attr-defined]
                        record["window"]["shares"] = rank_group.all_gather(share)
        if self._trainable_only:
            self._note_baseline(module, rank_group)
            exported = adapter_tensors(record["models"])
            built = {name: found for name, found in (self._baseline or {}).items() if name not in exported}
            record["omitted"] = frozen.omissions(module, built, plan, rank_group)
            for key in _WEIGHTS & checkpoint.keys():
                checkpoint[key] = frozen.without(checkpoint[key], record["omitted"])
        return checkpoint


def _saving_after_the_modules_hook(trainer: Trainer) -> ExitStack:
    """Callbacks come first, and a resume could not run what the module does at the end of that batch."""
    waiting: list[Callable[[], None]] = []

    def put_off(save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        waiting.append(partial(save, *args, **kwargs))

    def then_save(hook: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        hook(*args, **kwargs)
        while waiting:
            waiting.pop(0)()

    patches = ExitStack()
    for saver in model_checkpoints(trainer):
        patches.enter_context(MethodPatch(saver, "on_train_batch_end", put_off))
    patches.enter_context(MethodPatch(trainer.lightning_module, "on_train_batch_end", then_save))
    return patches


def _is_users(checkpoint_io: object) -> bool:
    return type(checkpoint_io) is not TorchCheckpointIO


def _has_load_hooks(trainer: Trainer) -> bool:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return is_overridden("on_load_checkpoint", trainer.lightning_module) or any(
        is_overridden("on_load_checkpoint", callback, Callback) for callback in callbacks
    )


def with_whole_hyperparameters(checkpoint: dict[str, Any], module: LightningModule) -> dict[str, Any]:
    """`save_hyperparameters` keeps arguments, which may lead to shards. Save its copies from before sharding."""
    saved = checkpoint.get(module.CHECKPOINT_HYPER_PARAMS_KEY)
    if not isinstance(saved, dict) or not (names := [name for name, value in saved.items() if reaches_shards(value)]):
        return checkpoint
    initial = module.hparams_initial
    return {**checkpoint, module.CHECKPOINT_HYPER_PARAMS_KEY: {**saved, **{name: initial[name] for name in names}}}
