"""Lightning's checkpoint hooks, passed on to the `checkpoint` package."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from typing_extensions import override

from lightning_mixedprec.checkpoint import loading
from lightning_mixedprec.checkpoint.format import full
from lightning_mixedprec.checkpoint.format.record import make_record
from lightning_mixedprec.checkpoint.format.tree import RECORD
from lightning_mixedprec.checkpoint.resume.position import Position
from lightning_mixedprec.checkpoint.saving import FORMATS, Saver
from lightning_mixedprec.checkpoint.state import frozen
from lightning_mixedprec.checkpoint.state import gradients as window
from lightning_mixedprec.checkpoint.state.optimizers import detached_state, load_optimizers
from lightning_mixedprec.checkpoint.state.weights import canonical_state, check_planned, load_weights
from lightning_mixedprec.checkpoint.team import Team
from lightning_mixedprec.core.parsing import is_unset, parse_bool, parse_choice
from lightning_mixedprec.errors import SetupError, as_setup_error
from lightning_mixedprec.fsdp.module_methods import holds_shards
from lightning_mixedprec.planning.plan import Plan

SAVING = "saving a checkpoint"


class CheckpointingStrategy(ParallelStrategy):
    """The checkpoint half of `FSDP2Strategy`."""

    if TYPE_CHECKING:
        master_seeds: dict[str, Tensor]

        @property
        def cpu_group(self) -> dist.ProcessGroup | None: ...

        @property
        def shard_mesh(self) -> DeviceMesh | None: ...

        @property
        def plan(self) -> Plan | None: ...

        def prepare_model(self) -> None: ...

        def _collective(self, activity: str | None, poll: bool = False) -> AbstractContextManager[None]: ...

    def __init__(
        self,
        *,
        checkpoint_format: object,
        async_save: object,
        save_trainable_only: object,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        with as_setup_error():
            self.checkpoint_format = parse_choice(
                "sharded" if is_unset(checkpoint_format) else checkpoint_format, "checkpoint_format", list(FORMATS)
            )
            self.async_save = parse_bool(async_save, "async_save", default=False)
            self.save_trainable_only = parse_bool(save_trainable_only, "save_trainable_only", default=False)
        self._saver = Saver(self.checkpoint_format)
        self._position = Position()
        self._baseline: dict[str, int] = {}
        self._window: dict[str, Any] | None = None
        self._in_training = False

    @override
    def connect(self, model: LightningModule) -> None:
        if self._has_own_io() and (self.checkpoint_format != "full" or self.async_save):
            raise SetupError(
                f"{type(self.checkpoint_io).__name__} writes one whole checkpoint from rank 0, in its own time. Use it"
                ' with checkpoint_format="full" and async_save=False, or leave it out.'
            )
        if model is not self.lightning_module:
            self._baseline, self._position = {}, Position()
        super().connect(model)

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return canonical_state(self._checkpointed)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return detached_state(super().optimizer_state(optimizer))

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any = None) -> None:
        if storage_options is not None and not self._has_own_io():
            raise SetupError("storage_options is only for a CheckpointIO plugin. Configure fsspec itself instead.")
        with self._collective(SAVING, poll=True):
            self._save(checkpoint, filepath, storage_options)

    def _save(self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any) -> None:
        team = self._team()
        checkpoint = self._with_record(checkpoint, team)
        if self._has_own_io():
            whole = full.Snapshot.take(checkpoint, team, None).checkpoint
            team.lead(
                f"Saving {filepath} failed",
                lambda: self.checkpoint_io.save_checkpoint(whole, filepath, storage_options=storage_options),
            )
        elif self._may_save_in_background():
            self._saver.start_save(checkpoint, filepath, team, getattr(self, "timeout", None))
        else:
            self._saver.save(checkpoint, filepath, team)

    def wait_for_checkpoint(self) -> None:
        """Block until every save that runs in the background is on disk. Call it on every rank."""
        self._saver.wait()

    @override
    def remove_checkpoint(self, filepath: _PATH) -> None:
        if self._has_own_io():
            super().remove_checkpoint(filepath)
        else:
            self._saver.remove(filepath, self._team())

    @override
    def load_checkpoint(self, checkpoint_path: _PATH, weights_only: bool | None = None) -> dict[str, Any]:
        with self._collective("loading a checkpoint", poll=True):
            return self._load(checkpoint_path, weights_only)

    def _load(self, checkpoint_path: _PATH, weights_only: bool | None) -> dict[str, Any]:
        self._saver.wait()
        team, fitting = self._team(), self._trainer.state.fn == TrainerFn.FITTING
        if self._has_own_io():
            checkpoint = team.each(
                f"Reading {checkpoint_path} failed",
                lambda: self.checkpoint_io.load_checkpoint(checkpoint_path, weights_only=weights_only),
            )
        else:
            # Where no layout is needed the model is prepared later, so that on_load_checkpoint may still reshape it.
            prepare = self._prepared if team.size > 1 else None
            checkpoint = loading.load(checkpoint_path, team, weights_only, prepare, fitting or self._has_load_hooks())
        if fitting and (ranks := checkpoint.get(RECORD, {}).get("ranks")):
            self._position.expect(checkpoint, ranks, team)
        return checkpoint

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self._prepared()
        if self.shard_mesh is not None and self.plan is not None:
            check_planned(module, self.plan)
        self._note_baseline()
        lines = load_weights(
            module,
            checkpoint["state_dict"],
            checkpoint.get(RECORD, {}),
            plan=self.plan,
            master_seeds=self.master_seeds,
            team=self._team(),
            strict=strict,
            training=self._trainer.state.fn == TrainerFn.FITTING,
        )
        if "current_model_state" in checkpoint and checkpoint.get("optimizer_states"):
            self.master_seeds.clear()  # those were WeightAveraging's averages, not the masters
        for line in lines:
            rank_zero_info(line)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for line in load_optimizers(self._checkpointed, self.optimizers, checkpoint):
            rank_zero_info(line)
        self._window = checkpoint.get(RECORD, {}).get("window")

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if self.lightning_module is not None and self._trainer.training:
            self._position.saw_loader(dataloader, self.root_device)
        return super().process_dataloader(dataloader)

    @override
    def on_train_start(self) -> None:
        super().on_train_start()
        self._note_baseline()
        self._position.start(self._trainer)
        saved, self._window = self._window, None
        if saved and (sums := window.sums_for(self._checkpointed, saved, self._team())):
            self.precision_plugin.resume_gradients(saved["scale"], sums)  # type: ignore[attr-defined]
        self._in_training = True

    @override
    def on_train_end(self) -> None:
        self._in_training = False
        self._saver.wait()
        super().on_train_end()

    @override
    def teardown(self) -> None:
        self._in_training, self._window = False, None
        self._position.stop()
        try:
            self._saver.close()
        except RuntimeError as error:
            # Training has waited for its saves unless it failed, and that failure must stay the one that is raised.
            rank_zero_warn(str(error))
        super().teardown()

    @property
    def _checkpointed(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _trainer(self) -> Trainer:
        return self._checkpointed.trainer

    def _team(self) -> Team:
        return Team(self.cpu_group)

    def _prepared(self) -> nn.Module:
        self.prepare_model()
        return self._checkpointed

    def _has_own_io(self) -> bool:
        return type(self.checkpoint_io) is not TorchCheckpointIO

    def _has_load_hooks(self) -> bool:
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        return is_overridden("on_load_checkpoint", self._checkpointed) or any(
            is_overridden("on_load_checkpoint", callback, Callback) for callback in callbacks
        )

    def _may_save_in_background(self) -> bool:
        if not self.async_save or not self._in_training or self._trainer.interrupted:
            return False
        trainer = self._trainer
        batches = trainer.fit_loop.epoch_loop.batch_idx + 1
        epoch_is_over = trainer.is_last_batch or batches >= trainer.num_training_batches
        unique = ("{step", "{epoch") if epoch_is_over else ("{step",)
        # ModelCheckpoint numbers a repeated name by looking at the folder, where an unfinished save does not show.
        return all(
            saver.save_top_k in (0, 1) or not saver.filename or any(field in saver.filename for field in unique)
            for saver in trainer.checkpoint_callbacks
            if isinstance(saver, ModelCheckpoint)
        )

    def _note_baseline(self) -> None:
        if self.save_trainable_only and not self._baseline:
            self._baseline = frozen.baseline(self._checkpointed, self._team())

    def _with_record(self, checkpoint: dict[str, Any], team: Team) -> dict[str, Any]:
        module, plan = self._checkpointed, self.plan
        resumable = "optimizer_states" in checkpoint
        record = make_record(module, plan, self.optimizers if resumable else [], team.size)
        checkpoint = {**checkpoint, RECORD: record}
        if resumable and self.optimizers:
            record["ranks"] = team.collect(self._position.capture(self._trainer, checkpoint))
            if self._trainer.accumulate_grad_batches > 1 or not module.automatic_optimization:
                scale, sums = self.precision_plugin.pending_gradients()  # type: ignore[attr-defined]
                if any(team.share(bool(sums))):
                    record["window"] = window.describe(module, scale, sums, team)
        if self.save_trainable_only:
            self._note_baseline()
            record["omitted"] = frozen.omissions(module, self._baseline, plan, team)
            checkpoint["state_dict"] = frozen.without(checkpoint["state_dict"], record["omitted"])
        return checkpoint


def with_whole_hyperparameters(checkpoint: dict[str, Any], module: LightningModule) -> dict[str, Any]:
    """`save_hyperparameters` keeps modules that were arguments. Save its copies from before they were sharded."""
    saved = checkpoint.get(module.CHECKPOINT_HYPER_PARAMS_KEY)
    if not isinstance(saved, dict) or not (names := [name for name, value in saved.items() if holds_shards(value)]):
        return checkpoint
    initial = module.hparams_initial
    return {**checkpoint, module.CHECKPOINT_HYPER_PARAMS_KEY: {**saved, **{name: initial[name] for name in names}}}
