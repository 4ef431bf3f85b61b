"""One short run, as each rank makes it, and what it records."""

import random
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from typing_extensions import override

from lightning_mixedprec.callbacks.token_weighted_loss import TokenWeightedLoss
from lightning_mixedprec.cli.config.target import Target
from lightning_mixedprec.cli.config.training import QUIET, build_data, build_module, lightning_hushed
from lightning_mixedprec.cli.verify.settings import LEFT_OUT, Settings
from lightning_mixedprec.compat.lightning import (
    Callback,
    DDPStrategy,
    LightningModule,
    Precision,
    Trainer,
    is_overridden,
    rank_zero_only,
    seed_everything,
)
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.core.containers import tensors_in
from lightning_mixedprec.core.draws import switch_off_dropout
from lightning_mixedprec.core.dtensors import whole
from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.core.names import buffer_aliases, canonical, join, modules_by_path, parameter_names
from lightning_mixedprec.core.parsing import parse_list
from lightning_mixedprec.core.self_check import Sketch, pattern
from lightning_mixedprec.optim.masters import master_of
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy

STEPS_AFTER_SAVE = 2
_NUDGE = 1e-6  # about ten roundings of fp32
State = dict[str, Tensor]


@dataclass(frozen=True)
class Run:
    """`steps` are seeded batch by batch. A run that saves or resumes goes on unseeded, as a user's would."""

    target: Target
    settings: Settings
    steps: int
    device: str
    folder: str
    peers: int = 1  # neighbouring ranks that share each batch, under DDP too
    is_ddp: bool = False
    finds_unused: bool = True  # which DDP cannot do under reentrant checkpointing
    nudged: bool = False  # the first weights, to see what a model makes of rounding alone
    start: State | None = None  # in place of weights that the strategy has drawn otherwise
    save: str | None = None
    resume: str | None = None


@dataclass
class Record:
    start: State = field(default_factory=dict)
    after_steps: State = field(default_factory=dict)
    end: State = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)
    batches: dict[int, list[float]] = field(default_factory=dict)  # for each step, a sum of each batch's values
    attributes: dict[str, Any] = field(default_factory=dict)  # plain values, at the first batch after the save
    skipped_steps: int = 0


def train(run: Run) -> Record:
    rank_zero_only.rank = dist.get_rank()  # type: ignore[attr-defined]
    with lightning_hushed(), warnings.catch_warnings(), _compiling_with_torchs_draws():
        warnings.simplefilter("ignore")
        seed_everything(run.target.seed or 0, workers=True, verbose=False)
        module, data, recorder = build_module(run.target), build_data(run.target), _Recorder(run)
        if run.is_ddp or not run.settings.has_16_bits:
            _widen(module)
            for hook in ("setup", "configure_model"):
                if is_overridden(hook, module):
                    MethodPatch(module, hook, _then_widen, module)
        if is_overridden("configure_callbacks", module):
            MethodPatch(module, "configure_callbacks", _without_left_out, recorder)
        trainer = _trainer(run, recorder)
        trainer.fit(module, data, ckpt_path=run.resume, weights_only=False)  # the file is this command's own
    if not recorder.record.end:
        raise ValueError("No step was trained. Check that the data has batches.")
    if isinstance(trainer.precision_plugin, MixedPrecisionPlugin):
        recorder.record.skipped_steps = trainer.precision_plugin.counts.skipped_steps
    return recorder.record


@contextmanager
def _compiling_with_torchs_draws() -> Iterator[None]:
    from torch._inductor import config

    with config.patch(fallback_random=True):
        yield


def _trainer(run: Run, recorder: Callback) -> Trainer:
    settings = run.settings
    callbacks = [spec.build() for spec in settings.callbacks.values()]
    precision = settings.precision.replace("16-true", "16-mixed") if run.is_ddp else settings.precision
    plugin: Precision
    if (
        not run.is_ddp
        or precision not in ("32-true", "bf16-mixed")
        or any(isinstance(c, TokenWeightedLoss) for c in callbacks)
    ):
        plugin = MixedPrecisionPlugin(precision, **settings.plugin)
    else:
        plugin = Precision() if precision == "32-true" else _Autocast(run.device)
    backend = dist.get_backend()
    ddp = _Ddp(run.peers, find_unused_parameters=run.finds_unused, process_group_backend=backend)
    folder = tempfile.mkdtemp(dir=run.folder)
    wants_sampler = str(run.target.trainer.get("use_distributed_sampler")).lower() != "false"
    return Trainer(
        strategy=ddp if run.is_ddp else FSDP2Strategy(**settings.strategy),
        plugins=[plugin, LightningEnvironment()],
        accelerator=run.device,
        devices=dist.get_world_size(),
        callbacks=[*callbacks, recorder],
        max_steps=run.steps + (STEPS_AFTER_SAVE if run.save or run.resume else 0),
        max_epochs=run.steps + STEPS_AFTER_SAVE + 1,
        limit_val_batches=1,
        num_sanity_val_steps=0,
        default_root_dir=folder,
        use_distributed_sampler=wants_sampler and dist.get_world_size() > 1,  # on one device only DDP would add one
        **settings.trainer,
        **{**QUIET, "logger": CSVLogger(folder)},
    )


class _Ddp(DDPStrategy):
    def __init__(self, peers: int, **options: Any) -> None:
        super().__init__(**options)
        self._peers = peers

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size // self._peers, "rank": self.global_rank // self._peers}


class _Autocast(Precision):
    """Lightning's own refuses to clip for a fused optimizer."""

    precision = "bf16-mixed"

    def __init__(self, device: str) -> None:
        self._device = device

    @override
    def forward_context(self) -> Any:
        return torch.autocast(self._device, torch.bfloat16)


def _widen(module: nn.Module) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype in HALF_DTYPES:
            tensor.data = tensor.data.float()


def _then_widen(hook: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    hook(*args, **kwargs)
    _widen(module)


def _without_left_out(hook: Callable[[], Any], recorder: Callback) -> list[Callback]:
    return [*(callback for callback in parse_list(hook()) if not isinstance(callback, LEFT_OUT)), recorder]


class _Recorder(Callback):
    def __init__(self, run: Run) -> None:
        self._run, self.record, self._draws, self._seeds = run, Record(), 0, run.resume is None

    def _seed(self) -> None:
        """So that runs agree though they draw unequal amounts between batches."""
        if self._seeds:
            self._draws += 1
            seed = hash((self._run.target.seed or 0, self._draws, dist.get_rank() // self._run.peers)) % 2**32
            for set_seed in (torch.manual_seed, random.seed, np.random.seed):
                set_seed(seed)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run.peers > 1:
            switch_off_dropout(pl_module)
        with torch.no_grad():
            for weight, name in parameter_names(pl_module).items():
                wanted = (self._run.start or {}).get(name)
                if self._run.nudged and weight.is_floating_point():
                    weight.mul_(1 + _NUDGE * pattern(weight, weight.shape))
                elif wanted is not None and not torch.allclose(_on_host(weight), wanted, 2**-7, 1e-7):
                    weight.copy_(wanted)
        self.record.start = _state_of(trainer, pl_module)
        self._seed()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        sums = [float(Sketch.of(tensor).values.sum()) for tensor in tensors_in(batch)]
        self.record.batches.setdefault(trainer.global_step, []).append(sum(sums))
        if not (self._seeds or self.record.attributes):
            self.record.attributes = _attributes_of(trainer, pl_module)
        self._seed()

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._seed()
        if self._seeds and trainer.global_step >= self._run.steps:
            self._seeds, self.record.after_steps = False, _state_of(trainer, pl_module)
            if self._run.save:
                trainer.save_checkpoint(self._run.save)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.record.batches:
            self.record.end = _state_of(trainer, pl_module)
            self.record.after_steps = self.record.after_steps or self.record.end
            self.record.buffers = {names[0] for names in buffer_aliases(pl_module).values()}


def _state_of(trainer: Trainer, module: nn.Module) -> State:
    states = {weight: state for optimizer in trainer.optimizers for weight, state in optimizer.state.items()}
    state = {names[0]: _on_host(buffer) for buffer, names in buffer_aliases(module).items()}
    for weight, name in parameter_names(module).items():
        has_master = weight.dtype in HALF_DTYPES and weight in states
        state[name] = _on_host(master_of(weight, states[weight]) if has_master else weight)
    return state


def _on_host(tensor: Tensor) -> Tensor:
    values = whole(tensor.detach()).to_dense()
    return values.to("cpu", torch.promote_types(values.dtype, torch.float32), copy=True)


def _attributes_of(trainer: Trainer, module: nn.Module) -> dict[str, Any]:
    callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, _Recorder)]  # type: ignore[attr-defined]
    owners = {**modules_by_path(module), **{type(callback).__name__: callback for callback in callbacks}}
    return {
        canonical(join(path, name)): value
        for path, owner in owners.items()
        for name, value in vars(owner).items()
        if type(value) in (bool, int, float)
    }
