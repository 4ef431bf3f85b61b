"""`FSDP2Strategy`: Lightning's hooks, in the order in which a run reaches them, each passed on to its owner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.rank_zero import rank_zero_only as utilities_rank_zero_only
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_mixedprec.checkpoint.errors import checkpoint_ranks
from lightning_mixedprec.checkpoint.saving import FORMATS
from lightning_mixedprec.checkpoint.state.weights import canonical_state
from lightning_mixedprec.compat.compiler import forgetting_step_marks
from lightning_mixedprec.compat.launchers import kill_launched_processes, reduce_tensor, set_launcher
from lightning_mixedprec.compat.lightning import (
    _PATH,
    STEP_OUTPUT,
    Accelerator,
    CheckpointIO,
    ClusterEnvironment,
    LightningModule,
    LightningOptimizer,
    ParallelStrategy,
    Precision,
    Trainer,
    WeightAveraging,
    is_overridden,
    rank_zero_only,
)
from lightning_mixedprec.compat.loader_workers import shield_workers
from lightning_mixedprec.compat.namespaces import right_import
from lightning_mixedprec.compat.patch import Patch
from lightning_mixedprec.compat.process_groups import backend_for
from lightning_mixedprec.compat.trainer import (
    check_lightning,
    hook_evaluation_loops,
    running_loaders,
    set_device_mesh,
    starts_accumulation_window,
    staying_in_place,
    surround_run,
)
from lightning_mixedprec.compat.versions import warn_if_untested
from lightning_mixedprec.core.parsing import (
    is_unset,
    parse_bool,
    parse_choice,
    parse_count,
    parse_duration,
)
from lightning_mixedprec.distributed.mesh import Meshes, MeshOnDemand, MeshRequest, share_random_state
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.errors import SetupError, as_setup_error
from lightning_mixedprec.fsdp.error_advice import advice_for
from lightning_mixedprec.fsdp.rank_agreement import Flag
from lightning_mixedprec.fsdp.runtime import Runtime
from lightning_mixedprec.fsdp.shard_tensor import ShardTensor
from lightning_mixedprec.loss.host_labels import KeepingLabels
from lightning_mixedprec.memory.choice import MemoryChoice
from lightning_mixedprec.optim.saved_state import state_to_save
from lightning_mixedprec.parallelize.apply import parallelize
from lightning_mixedprec.parallelize.compile import parse_compile_options
from lightning_mixedprec.parallelize.options import ParallelOptions
from lightning_mixedprec.parallelize.parallelized import Parallelized
from lightning_mixedprec.parallelize.rebind import redirect_optimizer
from lightning_mixedprec.parallelize.user_layout import has_user_layout
from lightning_mixedprec.planning.memory_limit import MemoryLimit
from lightning_mixedprec.planning.plan import Plan
from lightning_mixedprec.planning.presets import Preset, exchanges_gradients
from lightning_mixedprec.planning.recomputation import WHOLE, parse_activation_checkpointing
from lightning_mixedprec.planning.settings import MeshShape, Settings
from lightning_mixedprec.planning.splits import Entries, parse_parallel_plan
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.strategy.arguments import (
    or_default,
    parse_reshard_after_forward,
    parse_start_method,
)
from lightning_mixedprec.strategy.batch_counts import BatchCounts
from lightning_mixedprec.strategy.checkpoint_folders import take_over_search
from lightning_mixedprec.strategy.checkpoint_hooks import CheckpointHooks
from lightning_mixedprec.strategy.checks import (
    FrozenEdits,
    as_our_plugin,
    check_callbacks,
    convert_sync_batchnorm,
)
from lightning_mixedprec.strategy.connection import Connection, default_backend
from lightning_mixedprec.strategy.experts import check_token_weights, logging_expert_shares
from lightning_mixedprec.strategy.logging import log_whole_values
from lightning_mixedprec.strategy.memory_hooks import BudgetedFit
from lightning_mixedprec.strategy.optimizers import Thaws, prepare_optimizer
from lightning_mixedprec.strategy.signals import Preemption
from lightning_mixedprec.strategy.tensor_groups import checking_whole_gradients, one_batch
from lightning_mixedprec.strategy.translation import translating
from lightning_mixedprec.strategy.weight_averaging import explain_failed_copy, lay_out_average

_SAVING = "saving a checkpoint"

Dtype = str | torch.dtype | None
Modules = str | Sequence[str | type] | type | Callable[..., bool] | None


class FSDP2Strategy(ParallelStrategy):
    """Shards an unchanged LightningModule with FSDP2, in the dtypes that `Trainer(precision=...)` and these set.

    Args:
        storage_dtype: The dtype in which weights are stored. By default the precision's; "auto" keeps the model's.
        mp_policy: Torch's `MixedPrecisionPolicy`, or a mapping of its fields: `param_dtype`, `reduce_dtype`,
            `output_dtype` and `cast_forward_inputs`.
        autocast_dtype: Overrides the compute dtype on one device. When sharded it must agree with a 16-bit precision.
        keep_fp32: Modules to store and compute in fp32, with autocast off.
        lora_dtype: The storage dtype of trainable adapters. fp32 by default.
        blocks: The modules that are gathered one at a time. Found without help by default; `[]` for none.
        activation_checkpointing: True for every block, or the modules to recompute. "selective" recomputes only cheap
            operations, "tiled" runs MLPs and norms on a few tokens at a time, and "offload" keeps the blocks' inputs
            on the host. A list may combine these words and modules.
        reshard_after_forward: Whether a block is freed between forward and backward, or over how many ranks.
            False gathers once for each update and lets ranks run different blocks; "auto" does so for small models.
        cpu_offload: Keep shards, gradients and the update on the CPU.
        replicate_size: How many copies of the sharded model there are, such as one for each node.
        tensor_parallel_size: Over how many ranks each layer is split, by the model's plan or in `configure_model`.
        expert_parallel_size: Over how many ranks a mixture's experts are divided. Tokens travel to their experts.
        context_parallel_size: Over how many ranks a batch's tokens are divided inside the blocks.
        parallel_plan: Maps patterns of names to styles, as transformers' `tp_plan` and `ep_plan` do. It adds to those.
        checkpoint_format: "sharded" (a folder) or "full" (one file).
        timeout: How long a collective waits: a timedelta, seconds, "10min" or "0:10:00". 30 minutes by default.
        parts: Maps modules to a dtype, or to their own `storage_dtype` and `compute_dtype`.
        lower_frozen: Whether to store shards in the compute dtype if `FreezeParameters` or PEFT froze them. The bits
            that this drops wait in host memory.
        reduce_every: Under accumulation, "microbatch" (least memory) or "step" (least traffic).
        compile_blocks: True to compile each block, or a mapping of arguments for `torch.compile` and
            `activation_memory_budget`.
        async_save: Write checkpoints in the background.
        save_trainable_only: Leave frozen weights out of checkpoints.
        prefetch: How many blocks to gather ahead of the one that runs. By default one, in the backward pass only.
        device_mesh: A `DeviceMesh`, or its named sizes, in place of the replicate, tensor and expert sizes.
        shard_single_device: Take the sharded path on one device too.
        master_weights: Whether to keep fp32 masters of 16-bit weights. By default for any optimizer that has no
            masters, compensation or stochastic rounding of its own. False accepts that small updates round away.
        shard_optimizer: Whether optimizers step shards or whole tensors. By default shards, for those tested there.
        process_group_backend: NCCL on CUDA and gloo on CPU by default. With `cpu_offload` on CUDA, both:
            "cuda:nccl,cpu:gloo".
        start_method: How Lightning starts the ranks: "popen", or "fork" (the default in a notebook) or "spawn".
        fused_loss: Run a transformers language model's head and loss in pieces, with no whole logits.
        preset: "speed" or "memory". It sets those of `compile_blocks`, `fused_loss`, `activation_checkpointing`,
            `prefetch` and `reshard_after_forward` that are left out or None.
        memory_budget: The most that a rank's device may hold, as in "70GB", or a share of it, as in 0.9. It sets those
            of `activation_checkpointing`, `reshard_after_forward`, `cpu_offload` and `fused_loss` that are left out.
        accelerator: As in Lightning's strategies. The Trainer sets this and the next four.
        parallel_devices: This node's devices.
        cluster_environment: Tells each process its rank.
        checkpoint_io: A `CheckpointIO` plugin, which needs `checkpoint_format="full"`.
        precision_plugin: A `MixedPrecisionPlugin`.
    """

    strategy_name = "mixedprec_fsdp2"
    memory_budget: MemoryLimit | None = None
    _recomputation = WHOLE
    _left_to_budget: frozenset[str] | None = None
    _budgeted: BudgetedFit | None = None  # during one
    _last_choice: MemoryChoice | None = None
    parallel_plan: Entries = ()  # which an older pickle lacks

    @translating
    def __init__(
        self,
        *,
        storage_dtype: Dtype = None,
        mp_policy: dict[str, Any] | MixedPrecisionPolicy | None = None,
        autocast_dtype: Dtype = None,
        keep_fp32: Modules = None,
        lora_dtype: Dtype = None,
        blocks: Modules = None,
        activation_checkpointing: bool | Modules = None,
        reshard_after_forward: bool | int | str | None = None,
        cpu_offload: bool | None = None,
        replicate_size: int | None = 1,
        tensor_parallel_size: int | None = 1,
        expert_parallel_size: int | None = 1,
        context_parallel_size: int | None = 1,
        parallel_plan: dict[str, str] | None = None,
        checkpoint_format: str | None = "sharded",
        timeout: float | str | timedelta | None = None,
        parts: dict[str, Any] | None = None,
        lower_frozen: bool | None = True,
        reduce_every: str | None = "microbatch",
        compile_blocks: bool | dict[str, Any] | None = None,
        async_save: bool | None = False,
        save_trainable_only: bool | None = False,
        prefetch: int | None = None,
        device_mesh: dict[str, int | str] | DeviceMesh | None = None,
        shard_single_device: bool | None = False,
        master_weights: bool | None = None,
        shard_optimizer: bool | None = None,
        process_group_backend: str | None = None,
        start_method: str | None = None,
        fused_loss: bool | None = None,
        preset: str | None = None,
        memory_budget: float | str | None = None,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
    ) -> None:
        super().__init__(accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin)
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
            self.activation_checkpointing, self._recomputation = parse_activation_checkpointing(
                activation_checkpointing
            )
            self.reshard_after_forward = parse_reshard_after_forward(reshard_after_forward)
            self.cpu_offload = parse_bool(cpu_offload, "cpu_offload", default=False)
            self.prefetch = parse_count(or_default(prefetch, 0), "prefetch", 0)
            self.reduce_every = parse_choice(
                or_default(reduce_every, "microbatch"), "reduce_every", ("microbatch", "step")
            )
            self.master_weights = None if is_unset(master_weights) else parse_bool(master_weights, "master_weights")
            self.shard_optimizer = None if is_unset(shard_optimizer) else parse_bool(shard_optimizer, "shard_optimizer")
            self.compile_blocks = parse_compile_options(compile_blocks)
            self.fused_loss = parse_bool(fused_loss, "fused_loss", default=False)
            self.preset = Preset.parse(
                preset,
                activation_checkpointing=activation_checkpointing,
                compile_blocks=compile_blocks,
                fused_loss=fused_loss,
                prefetch=prefetch,
                reshard_after_forward=reshard_after_forward,
            )
            self.memory_budget = MemoryLimit.parse(memory_budget)
            settable = {
                "activation_checkpointing": activation_checkpointing,
                "reshard_after_forward": reshard_after_forward,
                "cpu_offload": cpu_offload,
                "fused_loss": fused_loss,
            }
            if self.memory_budget is not None:
                self._left_to_budget = frozenset(name for name, value in settable.items() if is_unset(value))

            self.replicate_size = parse_count(or_default(replicate_size, 1), "replicate_size")
            self.tensor_parallel_size = parse_count(or_default(tensor_parallel_size, 1), "tensor_parallel_size")
            self.expert_parallel_size = parse_count(or_default(expert_parallel_size, 1), "expert_parallel_size")
            self.context_parallel_size = parse_count(or_default(context_parallel_size, 1), "context_parallel_size")
            self.parallel_plan = parse_parallel_plan(parallel_plan)
            sizes = self.tensor_parallel_size, self.expert_parallel_size, self.context_parallel_size
            self._mesh_request = MeshRequest.parse(device_mesh, self.replicate_size, *sizes)
            self.shard_single_device = parse_bool(shard_single_device, "shard_single_device", default=False)
            self.timeout = None if is_unset(timeout) else parse_duration(timeout, "timeout")
            self.start_method = parse_start_method(start_method)
            self.process_group_backend = str(or_default(process_group_backend, "")).strip().lower() or None

            self.checkpoint_format = parse_choice(
                or_default(checkpoint_format, "sharded"), "checkpoint_format", list(FORMATS)
            )
            self.async_save = parse_bool(async_save, "async_save", default=False)
            self.save_trainable_only = parse_bool(save_trainable_only, "save_trainable_only", default=False)
        self.num_nodes = 1
        self._checkpoints = CheckpointHooks(
            self.checkpoint_format, self.async_save, self.save_trainable_only, self.timeout
        )
        self._connection: Connection | None = None
        self._parallelized: Parallelized | None = None
        self._batch_counts: BatchCounts | None = None
        self._until_teardown = ExitStack()
        self._module_wants_mesh = self._prepared_for_run = False

    def __repr__(self) -> str:
        return f"<{right_import(self)}>"

    def __str__(self) -> str:
        return f"{type(self).__name__}()"

    # What a run is made of.

    @property
    def plan(self) -> Plan | None:
        """The plan in force, from set-up on. It follows freezes and thaws."""
        return self._parallelized.applied.current() if self._parallelized else None

    @property
    def memory_choice(self) -> MemoryChoice | None:
        """What `memory_budget` chose for the latest training batch, and its forecast."""
        budget = self._budgeted and self._budgeted.budget
        return budget.choice if budget else self._last_choice

    @property
    @override
    def precision_plugin(self) -> MixedPrecisionPlugin:
        return self._precision_plugin  # type: ignore[return-value]

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        # The Trainer builds its own plugin from `precision=` for a strategy that it does not know.
        self._precision_plugin = plugin and as_our_plugin(plugin)

    @property
    @override
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return self.parallel_devices[self.local_rank if self.num_processes > 1 else 0]

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def mesh_request(self) -> MeshRequest:
        return self._mesh_request

    @property
    def mesh_shape(self) -> MeshShape:
        with as_setup_error():
            return self._mesh_request.shape_for(self.world_size, self.shard_single_device or self._module_wants_mesh)

    @property
    def meshes(self) -> Meshes | None:
        return self._connection.meshes if self._connection else None

    @property
    def device_mesh(self) -> DeviceMesh | None:
        return self.meshes.whole if self.meshes else None

    @property
    def shard_mesh(self) -> DeviceMesh | None:
        return self.meshes.data if self.meshes else None

    @property
    def cpu_group(self) -> dist.ProcessGroup | None:
        return self._connection.host_group if self._connection else None

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        # Ranks of one tensor- or context-parallel group must see the same batch.
        if self.meshes is None:
            return {"num_replicas": 1, "rank": 0}
        return {"num_replicas": self.meshes.batches, "rank": self.meshes.data_rank}

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _trainer(self) -> Trainer:
        return self._module.trainer

    @property
    def _prepared(self) -> Parallelized:
        assert self._parallelized is not None
        return self._parallelized

    @property
    def _runtime(self) -> Runtime | None:
        return self._parallelized.runtime if self._parallelized else None

    @property
    def _may_offload(self) -> bool:
        return "cpu_offload" in (self._left_to_budget or ())

    @property
    def _weight_averages(self) -> list[WeightAveraging]:
        return [callback for callback in self._trainer.callbacks if isinstance(callback, WeightAveraging)]  # type: ignore[attr-defined]

    # Set-up.

    def set_world_ranks(self) -> None:
        if self.cluster_environment is not None:
            self.cluster_environment.set_global_rank(self.node_rank * self.num_processes + self.local_rank)
            self.cluster_environment.set_world_size(self.num_nodes * self.num_processes)
        rank_zero_only.rank = utilities_rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    @override
    def _configure_launcher(self) -> None:
        # This also refuses a mesh that does not fit, before any process starts.
        if self.mesh_shape.sharded and self.is_distributed:
            set_launcher(self, self.start_method)
        environment = self.cluster_environment
        # A launcher that starts fewer processes than there are devices would leave the others idle, unnoticed.
        if environment is not None and environment.creates_processes_externally and self.num_processes > 1:
            with as_setup_error():
                environment.validate_settings(self.num_processes, self.num_nodes)

    @override
    def connect(self, model: LightningModule) -> None:
        self._checkpoints.check_io(self.checkpoint_io)
        if model is not self.lightning_module:
            self._checkpoints.forget_module()
        super().connect(model)
        self._parallelized = Parallelized.of(model)
        self._prepared_for_run = False
        self._module_wants_mesh = has_user_layout(model) or (self.cpu_offload and self._may_offload)
        if self.mesh_shape.sharded or is_overridden("configure_model", model):
            self._until_teardown.enter_context(log_whole_values(model))

    @override
    def setup_environment(self) -> None:
        warn_if_untested("torch")
        check_lightning(self._trainer)
        if self.start_method == "fork":
            # This rebuilds torch's thread pool. Autograd's threads would race to do it, and abort the process.
            torch.set_num_threads(torch.get_num_threads())
        self.precision_plugin.resolve(self.root_device)
        super().setup_environment()
        self.set_world_ranks()
        if self._connection is not None:
            self._connection.stop_watching()  # a run whose own clean-up raised
            self._connection = None
        if self.mesh_shape.sharded:
            self._connect_ranks()
        elif is_overridden("configure_model", self._module):
            set_device_mesh(self._module, MeshOnDemand(self._connect_ranks))
        if self._trainer.state.fn == "fit" and self.memory_budget is not None:
            hosts, undo = RankGroup(self.cpu_group), self._until_teardown
            budgeted = BudgetedFit(self.memory_budget, self.root_device, self.num_processes, hosts, undo)
            undo.enter_context(Patch(self, "_budgeted", budgeted))
            undo.callback(lambda: setattr(self, "_last_choice", self.memory_choice))
        if self._trainer.state.fn == "fit" and self._weight_averages:
            self.unshard_model()  # their `setup` copies the module
            for callback in self._weight_averages:
                self._until_teardown.enter_context(explain_failed_copy(callback))

    def _connect_ranks(self) -> DeviceMesh:
        assert self.cluster_environment is not None
        check_callbacks(self._trainer)
        self._module_wants_mesh = True
        device = self.root_device
        backend = self.process_group_backend or default_backend(device, self.cpu_offload or self._may_offload)
        self._connection = Connection(self.cluster_environment, device, backend, self.timeout, self._mesh_request)
        set_device_mesh(self._module, self._connection.meshes.whole)
        return self._connection.meshes.whole

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Not on the device, which a whole model may not fit.
        with torch.device("meta") if empty_init else nullcontext():
            yield

    @override
    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.prepare_model()
        self._until_teardown.enter_context(Patch(self._prepared, "in_run", True))
        if runtime := self._runtime:
            runtime.begin_run(self.timeout)
            hooks = hook_evaluation_loops(
                trainer, self._after_evaluation_hooks, runtime.gather_for_others, runtime.end_evaluation
            )
            self._until_teardown.enter_context(hooks)
            self._until_teardown.callback(runtime.end_run)
        if self._prepared.graphs is not None:
            self._until_teardown.enter_context(forgetting_step_marks())
        if self._connection is not None:  # for collectives in the user's hooks
            naming = self._connection.collective_check.naming_lost_contact
            self._until_teardown.enter_context(surround_run(trainer, naming))
        self._defer_signals(trainer)
        if trainer.state.fn == "fit":
            self._setup_fit(trainer)
        self.setup_precision_plugin()

    def _defer_signals(self, trainer: Trainer) -> None:
        flag = self._runtime.stop if self._runtime else Flag()
        poll = self._connection.collective_check.poll if self._connection and self.is_distributed else None
        preemption = Preemption(trainer, flag, poll, self._checkpoints.in_foreground)
        self._until_teardown.enter_context(preemption.take_over())

    def _setup_fit(self, trainer: Trainer) -> None:
        if self.reduce_every == "step" and not self._module.automatic_optimization:
            raise SetupError('reduce_every="step" needs automatic optimization. Leave it out.')
        if self._runtime and self.is_distributed:
            self._batch_counts = BatchCounts(trainer, self._runtime, RankGroup(self.cpu_group))
            self._until_teardown.enter_context(self._batch_counts.take_over())
        if not hasattr(self._module, "no_sync"):  # under DDP `trainer.model` has it
            self._until_teardown.enter_context(Patch(self._module, "no_sync", partial(_no_sync, self._module)))
        self._checkpoints.on_fit_setup(trainer, checkpoint_ranks(self.cpu_group))
        check_token_weights(self.precision_plugin, self._runtime)
        if (splitting := self._prepared.splitting) and splitting.dispatch:
            shares = logging_expert_shares(trainer, splitting.dispatch, RankGroup(self.cpu_group))
            self._until_teardown.enter_context(shares)
        if self._connection is not None and self._connection.tensor_group is not None:
            groups = RankGroup(self._connection.tensor_group), RankGroup(self.cpu_group)
            self._until_teardown.enter_context(checking_whole_gradients(self.precision_plugin, self._prepared, *groups))
        self.setup_optimizers(trainer)
        self._frozen_edits = FrozenEdits(self._module)
        thaws = Thaws(self._module, self.optimizers, self._prepare_optimizer)
        self._until_teardown.enter_context(Patch(self.precision_plugin, "before_update", thaws))
        if self._budgeted is not None:
            self._budgeted.start(
                self, self._prepared, self._connection.collective_check.poll if self._connection else None
            )

    def prepare_model(self) -> None:
        """Freeze, plan, shard and fill. Only the first call of a run does anything."""
        if self._prepared_for_run:
            return
        if self._budgeted is not None and self._may_offload:
            self.cpu_offload = self._budgeted.chooses_cpu_offload(
                self, self._parallel_options(), RankGroup(self.cpu_group)
            )
            if self.cpu_offload and self._connection is None:
                self._connect_ranks()
        options = self._parallel_options()
        set_device_mesh(self._module, self.device_mesh)  # no longer on demand
        convert_sync_batchnorm(self)
        with as_setup_error():
            self._parallelized = model = parallelize(self._module, options, RankGroup(self.cpu_group))
        if self._connection is not None:
            self._connection.adopt_new_groups()
        self.precision_plugin.adopt(model.applied, model.runtime)
        self.precision_plugin.fp8 = model.fp8
        for callback in self._weight_averages:
            lay_out_average(callback, self._module, copies_frozen=not self.save_trainable_only)
        self._prepared_for_run = True

    def _parallel_options(self) -> ParallelOptions:
        return ParallelOptions(
            precision=self.precision_plugin.precision,
            settings=self.settings,
            activation_checkpointing=self.activation_checkpointing,
            compile_blocks=self.compile_blocks,
            reshard_after_forward=self.reshard_after_forward,
            cpu_offload=self.cpu_offload,
            prefetch=self.prefetch,
            fp8=self.precision_plugin.fp8_settings,
            mesh_shape=self.mesh_shape,
            meshes=self.meshes,
            device=self.root_device,
            fused_loss=self.fused_loss,
            preset=self.preset,
            recomputation=self._recomputation,
            left_to_budget=self._left_to_budget,
            parallel_plan=self.parallel_plan,
            exchanges=exchanges_gradients(self._gradient_backend, self.preset, self.num_processes, self.mesh_shape),
        )

    @property
    def _gradient_backend(self) -> str | None:
        """None also for gloo on a GPU, whose all-to-all not every build has."""
        backend = backend_for(self.root_device.type) if self._connection else None
        return backend if (backend == "gloo") == (self.root_device.type == "cpu") else None

    @override
    def model_to_device(self) -> None:
        """`prepare_model` places the model."""

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        self.optimizers, self.lr_scheduler_configs = [], []
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            redirect_optimizer(optimizer)
            self._prepare_optimizer(optimizer)
        self._prepared.optimizers = self.optimizers

    def _prepare_optimizer(self, optimizer: Optimizer) -> None:
        prepare_optimizer(optimizer, self.shard_optimizer, self.master_weights)

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if self.lightning_module is not None and self._trainer.training:
            self._checkpoints.on_train_loader(dataloader, self.root_device)
        shield_workers(dataloader)
        return super().process_dataloader(dataloader)

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self._connection is not None and (group := self._connection.batch_group) is not None:
            with self._explaining():
                batch = one_batch(batch, running_loaders(self._trainer), self._connection.meshes, RankGroup(group))
        with nullcontext() if self.root_device.type == "cpu" else KeepingLabels():
            return super().batch_to_device(batch, device, dataloader_idx)

    # Training. The plugin's `Updater` takes over from the loss on.

    @override
    def on_train_start(self) -> None:
        self._checkpoints.on_train_start(self._trainer, checkpoint_ranks(self.cpu_group))
        self._share_random_state()  # a checkpoint may be from ranks that did not

    def _share_random_state(self) -> None:
        if self._connection is not None and self._connection.batch_group is not None:
            share_random_state(RankGroup(self._connection.batch_group), self.root_device)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._frozen_edits.check()
        self._checkpoints.on_train_batch_start()
        if self._batch_counts is not None:
            with self._explaining():
                self._batch_counts.before_batch(batch_idx)

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """`closure` calls `training_step` and `backward`."""
        with self._explaining():
            output = super().optimizer_step(optimizer, closure, model, **kwargs)
        if self._runtime is not None:
            self._runtime.after_update()
        return output

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        if starts_accumulation_window(self._trainer) and not self.precision_plugin.reads_old_gradients:
            # Lightning clears them after the forward pass, when they have added to its peak.
            self._module.optimizer_zero_grad(self._trainer.current_epoch, 0, self.optimizers[0])
        if self._connection is not None:
            self._connection.collective_check.announce("starting a training step")  # its buffers may be broadcast first
        return self._run_step(super().training_step, args, kwargs, training=True)

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        with self._explaining(), self._prepared.not_direct():
            return super().backward(closure_loss, optimizer, *args, **kwargs)

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        # Under manual optimization it is the user who asks, and may read this rank's own gradients.
        asked_for = not self._module.automatic_optimization and self.is_distributed
        reduce = self.reduce_every == "microbatch" and not asked_for
        first = starts_accumulation_window(self._trainer)
        with self._runtime.accumulating(reduce=reduce, first=first) if self._runtime else nullcontext():
            yield

    @override
    def on_train_end(self) -> None:
        self._frozen_edits.check()
        if self._runtime is not None and self._prepared.buffers is not None:
            with self._collective("ending training"):
                self._prepared.buffers.share()
            self._runtime.agree_on_edits("ending training")
        self._checkpoints.on_train_end()

    # Evaluation.

    def _begin_evaluation(self) -> None:
        self._share_random_state()
        if self._runtime is not None:
            self._runtime.begin_evaluation()

    def _after_evaluation_hooks(self) -> None:
        if self._runtime is not None and self._prepared.buffers is not None:
            with self._collective("starting to evaluate"):
                self._prepared.buffers.share_if_due(training=False)
            self._runtime.gather_for_evaluation()

    on_validation_start = on_test_start = on_predict_start = _begin_evaluation

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._run_step(super().validation_step, args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        return self._run_step(super().test_step, args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_step(super().predict_step, args, kwargs)

    def _run_step(self, step: Callable[..., Any], args: Any, kwargs: Any, training: bool = False) -> Any:
        prepared = self._prepared
        with self._explaining(), prepared.step(training):
            splitting = prepared.splitting
            output = step(*args, **kwargs) if splitting is None else splitting.run_step(step, *args, **kwargs)
            return self._runtime.model.without_working_copies(output) if self._runtime else output

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Give torch's errors their cause and their fix."""
        try:
            with self._connection.collective_check.naming_lost_contact() if self._connection else nullcontext():
                yield
        except Exception as error:
            if advice := advice_for(error, sharded=self._runtime is not None):
                raise RuntimeError(f"{advice}\nThe error was: {error}") from error
            raise

    # Collectives that Lightning or the user asks for.

    @property
    def _connected(self) -> bool:
        return self.is_distributed and dist.is_initialized()

    @contextmanager
    def _collective(self, activity: str | None, poll: bool = False) -> Iterator[None]:
        if self._runtime is not None:
            with self._explaining():
                self._runtime.gather_for_others()
        with self._connection.collective(activity, poll) if self._connection and self._connected else nullcontext():
            yield

    @override
    def barrier(self, name: str | None = None) -> None:
        if self._connected:
            with self._collective("waiting at a barrier"):
                on_nccl = backend_for(self.root_device.type) == "nccl"
                dist.barrier(device_ids=[self.root_device.index] if on_nccl else None)

    @override
    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if not self._connected:
            return obj
        if isinstance(obj, ShardTensor):
            obj = obj.values_as_whole("broadcast")
        with self._collective(f"broadcasting an object from rank {src}"):
            return RankGroup.world(self.world_size).broadcast(obj, src)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not (self._connected and isinstance(tensor, Tensor)):
            return tensor
        with self._collective(_if_all_ranks(group, "reducing a value, as self.log(sync_dist=True) does")):
            value = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if reduce_op in ("mean", "avg") and not (value.is_floating_point() or value.is_complex()):
                value = value.float()  # Lightning would round the mean of the batch sizes that it weighs logs by
            return reduce_tensor(value.to(self.root_device), group, reduce_op=reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if not self._connected:
            return tensor
        with self._collective(_if_all_ranks(group, "calling all_gather")):
            return super().all_gather(tensor, group, sync_grads)

    # Checkpoints.

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._runtime is not None:
            with self._collective(None):
                self._runtime.agree_on_edits(_SAVING)
        return canonical_state(self._module)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        optimizer = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        if hasattr(optimizer, "consolidate_state_dict"):  # ZeRO's, which Lightning knows how to collect
            return super().optimizer_state(optimizer)
        return state_to_save(optimizer)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: _PATH, storage_options: Any = None) -> None:
        rank_group = checkpoint_ranks(self.cpu_group)
        with self._collective(_SAVING, poll=True):
            self._checkpoints.save(
                self._module, self.checkpoint_io, self.plan, rank_group, checkpoint, filepath, storage_options
            )

    def wait_for_checkpoint(self) -> None:
        """Block until every save that runs in the background is on disk. Call it on every rank."""
        self._checkpoints.wait()

    @override
    def remove_checkpoint(self, filepath: _PATH) -> None:
        self._checkpoints.remove(self.checkpoint_io, checkpoint_ranks(self.cpu_group), filepath)

    @override
    def load_checkpoint(self, checkpoint_path: _PATH, weights_only: bool | None = None) -> dict[str, Any]:
        def prepared() -> LightningModule:
            self.prepare_model()
            return self._module

        rank_group = checkpoint_ranks(self.cpu_group)
        with self._collective("loading a checkpoint", poll=True):
            return self._checkpoints.load(self._trainer, rank_group, checkpoint_path, weights_only, prepared)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self.prepare_model()
        rank_group = checkpoint_ranks(self.cpu_group)
        self._checkpoints.load_weights(self._trainer, self._prepared.applied, rank_group, checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpoints.load_optimizers(self._trainer, checkpoint)

    # The end of a run.

    @override
    def on_exception(self, exception: BaseException) -> None:
        if self._connection and not self._connection.fail(exception) and self.root_device.type == "cuda":
            kill_launched_processes(self)  # they may be blocked where no abort reaches

    @override
    def teardown(self) -> None:
        if self._connection is not None:
            self._connection.finish()
        self._until_teardown.close()
        self._batch_counts = None
        vars(self).pop("_frozen_edits", None)
        self._checkpoints.teardown()
        # Shards stay on their devices, where the next run or a direct call finds them.
        with staying_in_place(self) if self._runtime else nullcontext():
            super().teardown()

    def unshard_model(self) -> None:
        """Make the module an ordinary one again, whole on every rank's CPU, in its storage dtypes.

        Call it on all ranks, between runs.
        """
        if self._parallelized is not None:
            self._parallelized.release()
            self._parallelized, self._prepared_for_run = None, False
            self.optimizers, self.lr_scheduler_configs = [], []


take_over_search(FSDP2Strategy)


def _no_sync(module: LightningModule) -> AbstractContextManager[None]:
    return module.trainer.strategy.block_backward_sync()  # type: ignore[attr-defined]


def _if_all_ranks(group: Any, activity: str) -> str | None:
    return activity if group is None or group is dist.group.WORLD else None
