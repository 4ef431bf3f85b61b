"""`FSDP2Strategy`: its arguments, and the hooks that set a run up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from typing_extensions import override

from lightning_mixedprec.compat.old_namespace import explain_old_namespace
from lightning_mixedprec.compat.trainer import check_lightning
from lightning_mixedprec.compat.versions import warn_if_untested
from lightning_mixedprec.core.parsing import is_unset, parse_bool, parse_choice, parse_count, parse_switch
from lightning_mixedprec.distributed.mesh import share_random_state
from lightning_mixedprec.errors import as_setup_error
from lightning_mixedprec.parallelize.apply import prepare
from lightning_mixedprec.parallelize.compile import parse_compile_options
from lightning_mixedprec.parallelize.parallelized import Applied, Recipe
from lightning_mixedprec.parallelize.rebind import redirect_optimizer
from lightning_mixedprec.planning.matching import Matcher
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.settings import Settings
from lightning_mixedprec.strategy.checkpointing import with_whole_hyperparameters
from lightning_mixedprec.strategy.checks import (
    check_callbacks,
    check_fits_shards,
    check_optimizers,
    convert_sync_batchnorm,
)
from lightning_mixedprec.strategy.frozen_check import ThawCheck
from lightning_mixedprec.strategy.logging import log_whole_values
from lightning_mixedprec.strategy.stepping import SteppingStrategy
from lightning_mixedprec.strategy.weight_averaging import lay_out_average

Dtype = str | torch.dtype | None
Modules = str | Sequence[str | type] | type | Callable[..., bool] | None


class FSDP2Strategy(SteppingStrategy):
    """Shards an unchanged LightningModule with FSDP2, in the dtypes that `Trainer(precision=...)` and these set.

    Modules are picked by class, class name, path glob, or a predicate on `(module)` or `(path, module)`.

    Args:
        storage_dtype: The dtype of the resident weights. By default the precision's; "auto" keeps the model's.
        mp_policy: Torch's `MixedPrecisionPolicy`, or a mapping of its fields.
        autocast_dtype: Overrides the compute dtype on one device.
        keep_fp32: Modules to store and compute in fp32, with autocast off.
        lora_dtype: The storage dtype of trainable adapters. fp32 by default.
        blocks: The modules that are gathered one at a time. Found without help by default; `[]` for none.
        activation_checkpointing: True for every block, or the modules to recompute.
        reshard_after_forward: Whether a block is freed between forward and backward, or over how many ranks.
        cpu_offload: Keep shards, gradients and the update on the CPU.
        replicate_size: How many copies of the sharded model there are, such as one for each node.
        tensor_parallel_size: The size of `self.device_mesh["tensor_parallel"]`, for use in `configure_model`.
        checkpoint_format: "sharded" (a folder) or "full" (one file).
        timeout: How long a collective waits: a timedelta, seconds or "H:MM:SS". 30 minutes by default.
        parts: Maps modules to a dtype, or to their own `storage_dtype` and `compute_dtype`.
        lower_frozen: Whether shards that are frozen for good are stored in the compute dtype.
        reduce_every: Under accumulation, "microbatch" (least memory) or "step" (least traffic).
        compile_blocks: True, or arguments for `torch.compile`, to compile each block.
        async_save: Write checkpoints in the background.
        save_trainable_only: Leave frozen weights out of checkpoints.
        prefetch: How many blocks to gather ahead of the one that runs. By default one, in the backward pass only.
        device_mesh: A `DeviceMesh`, or its named sizes, in place of `replicate_size` and `tensor_parallel_size`.
        shard_single_device: Take the sharded path on one device too.
        process_group_backend: NCCL on CUDA and gloo on CPU by default.
        start_method: How Lightning starts the ranks: "popen", or "fork" (the default in a notebook) or "spawn".
    """

    strategy_name = "mixedprec_fsdp2"

    def __init__(
        self,
        *,
        storage_dtype: Dtype = None,
        mp_policy: dict[str, Any] | MixedPrecisionPolicy | None = None,
        autocast_dtype: Dtype = None,
        keep_fp32: Modules = None,
        lora_dtype: Dtype = None,
        blocks: Modules = None,
        activation_checkpointing: bool | Modules = False,
        reshard_after_forward: bool | int | None = True,
        cpu_offload: bool | None = False,
        replicate_size: int | None = 1,
        tensor_parallel_size: int | None = 1,
        checkpoint_format: str | None = "sharded",
        timeout: float | str | timedelta | None = None,
        parts: dict[str, Any] | None = None,
        lower_frozen: bool | None = True,
        reduce_every: str | None = "microbatch",
        compile_blocks: bool | dict[str, Any] | None = False,
        async_save: bool | None = False,
        save_trainable_only: bool | None = False,
        prefetch: int | None = 0,
        device_mesh: dict[str, int | str] | DeviceMesh | None = None,
        shard_single_device: bool | None = False,
        process_group_backend: str | None = None,
        start_method: str | None = None,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        super().__init__(
            replicate_size=replicate_size,
            tensor_parallel_size=tensor_parallel_size,
            device_mesh=device_mesh,
            shard_single_device=shard_single_device,
            timeout=timeout,
            process_group_backend=process_group_backend,
            start_method=start_method,
            checkpoint_format=checkpoint_format,
            async_save=async_save,
            save_trainable_only=save_trainable_only,
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
        )
        with as_setup_error():
            self.settings = Settings.parse(
                storage_dtype=storage_dtype,
                mp_policy=mp_policy,
                autocast_dtype=autocast_dtype,
                keep_fp32=keep_fp32,
                lora_dtype=lora_dtype,
                blocks=blocks,
                parts=parts,
                lower_frozen=lower_frozen,
            )
            switch = parse_switch(activation_checkpointing, default=False)
            matcher = Matcher.parse(activation_checkpointing if switch is None else (), "activation_checkpointing")
            self.activation_checkpointing = matcher if matcher.entries else bool(switch)
            switch = parse_switch(reshard_after_forward, default=True)
            self.reshard_after_forward = (
                parse_count(reshard_after_forward, "reshard_after_forward", 2) if switch is None else switch
            )
            self.cpu_offload = parse_bool(cpu_offload, "cpu_offload", default=False)
            self.prefetch = 0 if is_unset(prefetch) else parse_count(prefetch, "prefetch", 0)
            self.reduce_every = parse_choice(
                "microbatch" if is_unset(reduce_every) else reduce_every, "reduce_every", ("microbatch", "step")
            )
            self.compile_blocks = parse_compile_options(compile_blocks)
        explain_old_namespace()
        self._prepared_for_run = False

    @property
    def plan(self) -> Plan | None:
        """The plan in force, from set-up on. It follows freezes and thaws."""
        return self._applied.current_plan() if self._applied else None

    @property
    def master_seeds(self) -> dict[str, Tensor]:  # type: ignore[override]
        return self._applied.seeds if self._applied else {}

    @override
    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        if self.mesh_shape.sharded:
            self._until_teardown.callback(log_whole_values(model))
        self._applied, self._prepared_for_run = Applied.of(model), False

    @override
    def setup_environment(self) -> None:
        warn_if_untested("torch")
        check_lightning(self._trainer)
        check_callbacks(self._trainer, self.mesh_shape.sharded)
        self.precision_plugin.resolve(self.root_device)
        super().setup_environment()
        if self._trainer.state.fn == "fit" and any(isinstance(c, WeightAveraging) for c in self._trainer.callbacks):  # type: ignore[attr-defined]
            self.unshard_model()  # its `setup` copies the module

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Not on the device, which a whole model may not fit.
        with torch.device("meta") if empty_init else nullcontext():
            yield

    def prepare_model(self) -> None:
        """Freeze, plan, shard and fill. Only the first call of a run does anything."""
        if self._prepared_for_run:
            return
        module, precision = self._checkpointed, self.precision_plugin.precision
        recipe = Recipe(
            precision,
            self.settings,
            self.activation_checkpointing,
            self.compile_blocks,
            self.reshard_after_forward,
            self.cpu_offload,
            self.meshes,
            self.root_device,
            self.prefetch,
            self.precision_plugin.fp8_settings,
        )
        convert_sync_batchnorm(self)
        with as_setup_error():
            self._applied = prepare(module, recipe, self.mesh_shape, self.cpu_group)
        self.precision_plugin.adopt(self._applied.plan, self._applied.seeds, self._session)
        for callback in self._trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging):
                lay_out_average(callback, module)
        self.precision_plugin.fp8 = self._applied.fp8
        self._prepared_for_run = True

    def unshard_model(self) -> None:
        """Make the module an ordinary one again, whole on every rank's CPU. Call it on all ranks, between runs."""
        if self._applied is not None:
            self._applied.release()
            self._applied, self._prepared_for_run = None, False
            self.optimizers, self.lr_scheduler_configs = [], []

    @override
    def model_to_device(self) -> None:
        """`prepare_model` places the model."""

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.prepare_model()
        self._begin_run(trainer)
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            self._thaws = ThawCheck(trainer)
        self.setup_precision_plugin()

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        assert self._applied is not None
        self.optimizers, self.lr_scheduler_configs = [], []
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            redirect_optimizer(optimizer, self._applied.replaced)
            check_fits_shards(optimizer)
        self._applied.optimizers = self.optimizers

    @override
    def on_train_start(self) -> None:
        if self.meshes is not None:
            share_random_state(self.meshes.whole, self.root_device)
        super().on_train_start()
        check_optimizers(self._trainer)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        super().save_checkpoint(with_whole_hyperparameters(checkpoint, self._checkpointed), filepath, storage_options)
