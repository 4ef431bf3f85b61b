"""The ways to run a training step that `step.py` compares. Each trains the same model on the same batches.

A contender tells its `probe` when its set-up, its backward pass, its update and its whole step have ended.
"""

import importlib.util
import os
from dataclasses import dataclass
from functools import partial

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from llama import Layer, Llama, Pretraining, Shape, quiet_trainer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from lightning_mixedprec import FSDP2Strategy, GradientMonitor, MasterAdamW, MasterWeightGuard, MixedPrecisionPlugin

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Below every gradient norm of these runs, so that each step really clips.
CLIP, INIT_SCALE = 0.1, 1024.0
ADAMW = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}


class Unavailable(Exception):
    """This contender cannot run here."""


@dataclass(frozen=True)
class Job:
    shape: Shape
    dtype: str
    device: torch.device
    batches: list

    def model(self):
        with torch.device(self.device):
            torch.manual_seed(0)
            return Llama(self.shape)

    @property
    def precision(self):
        return {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp32": "32-true"}[self.dtype]


def fused_adamw(parameters):
    return torch.optim.AdamW(parameters, **ADAMW, fused=True)


def shard_by_hand(model, mesh, dtype):
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(DTYPES[dtype], torch.float32))


def hand_written(job, probe):
    model = job.model()
    shard_by_hand(model, init_device_mesh(job.device.type, (dist.get_world_size(),)), job.dtype)
    optimizer = fused_adamw(model.parameters())
    scaler = torch.amp.GradScaler(job.device.type, INIT_SCALE, enabled=job.dtype == "fp16")
    probe.setup_ended()
    for tokens in job.batches:
        loss = model(tokens)
        scaler.scale(loss).backward()
        probe.backward_ended()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
        probe.update_ended()
        optimizer.zero_grad()
        probe.step_ended(loss)


def accelerate(job, probe):
    if importlib.util.find_spec("accelerate") is None:
        raise Unavailable("it is not installed")
    if job.device.type != "cuda":
        raise Unavailable("its FSDP2 needs a GPU")
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState
    from accelerate.utils import GradScalerKwargs

    AcceleratorState._reset_state(reset_partial_state=True)
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=[Layer.__name__],
        reshard_after_forward=True,
        mixed_precision_policy=MixedPrecisionPolicy(DTYPES[job.dtype], torch.float32),
    )
    accelerator = Accelerator(
        mixed_precision=job.dtype.replace("fp32", "no"),
        fsdp_plugin=plugin,
        kwargs_handlers=[GradScalerKwargs(init_scale=INIT_SCALE)],
    )
    model = job.model()
    model, optimizer = accelerator.prepare(model, fused_adamw(model.parameters()))
    probe.setup_ended()
    for tokens in job.batches:
        loss = model(tokens)
        accelerator.backward(loss)
        probe.backward_ended()
        accelerator.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        probe.update_ended()
        optimizer.zero_grad()
        probe.step_ended(loss)


class _Report(L.Callback):
    """Wraps the strategy's methods, because a hook that could read gradients would change the step that it times."""

    def __init__(self, probe):
        self.probe = probe

    def on_train_start(self, trainer, module):
        self.probe.setup_ended()
        strategy = trainer.strategy
        strategy.backward = partial(_then, strategy.backward, self.probe.backward_ended)
        strategy.optimizer_step = partial(_then, strategy.optimizer_step, self.probe.update_ended)
        # Ours sums the norm during the backward pass, but it is part of the update.
        if isinstance(strategy, FSDP2Strategy):
            norm = strategy._runtime.early_norm
            norm.after_reduction = partial(self._as_update, norm.after_reduction)

    def _as_update(self, method, *args):
        self.probe.backward_ended()
        method(*args)
        self.probe.update_ended()

    def on_train_batch_end(self, trainer, module, outputs, *unused):
        self.probe.step_ended(outputs["loss"])


def _then(method, after, *args, **kwargs):
    result = method(*args, **kwargs)
    after()
    return result


def fit(job, probe, module, callbacks=(), **options):
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
    trainer = quiet_trainer(
        accelerator=job.device.type,
        devices=devices,
        num_nodes=dist.get_world_size() // devices,
        gradient_clip_val=CLIP,
        callbacks=[*callbacks, _Report(probe)],
        **options,
    )
    trainer.fit(module, torch.utils.data.DataLoader(job.batches, batch_size=None))


class _ShardsItself(Pretraining):
    def configure_model(self):
        shard_by_hand(self.model, self.device_mesh["data_parallel"], self.compute)


def model_parallel(job, probe):
    if job.dtype == "fp16":
        raise Unavailable("it has no loss scaling")
    strategy = ModelParallelStrategy(data_parallel_size=dist.get_world_size(), tensor_parallel_size=1)
    module = _ShardsItself(job.model(), fused_adamw)
    module.compute = job.dtype
    fit(job, probe, module, strategy=strategy)


def ddp(job, probe):
    scaler = torch.amp.GradScaler(job.device.type, INIT_SCALE) if job.dtype == "fp16" else None
    # Lightning refuses to clip for a fused optimizer under its mixed precision.
    module = Pretraining(job.model(), partial(torch.optim.AdamW, **ADAMW, foreach=True))
    plugin = None if job.dtype == "fp32" else MixedPrecision(job.precision, job.device.type, scaler)
    strategy = DDPStrategy(gradient_as_bucket_view=True)
    fit(job, probe, module, strategy=strategy, plugins=plugin)


def ours(job, probe, *, pattern="B", masters=False, precision=None, strategy=None, **plugin):
    precision = precision or (job.precision if pattern == "B" else job.precision.replace("mixed", "true"))
    fit(
        job,
        probe,
        Pretraining(job.model(), partial(MasterAdamW, **ADAMW) if masters else fused_adamw),
        [MasterWeightGuard(), GradientMonitor()],
        strategy=FSDP2Strategy(shard_single_device=True, **(strategy or {})),
        plugins=MixedPrecisionPlugin(precision, INIT_SCALE, **plugin),
    )


def ours_in_fp8(job, probe, backend):
    if job.device.type != "cuda" or torch.cuda.get_device_capability() < (8, 9):
        raise Unavailable("there is no FP8 hardware")
    if importlib.util.find_spec("torchao" if backend == "torchao" else "transformer_engine") is None:
        raise Unavailable(f"{backend} is not installed")
    # torchao's casts are fused only by the compiler.
    strategy = {"compile_blocks": backend == "torchao"}
    ours(job, probe, precision="transformer-engine", strategy=strategy, fp8_backend=backend)


PEERS = {"hand-written": hand_written, "ModelParallelStrategy": model_parallel, "DDP": ddp, "Accelerate": accelerate}
OURS = {
    "ours B": ours,
    "ours B, MasterAdamW": partial(ours, masters=True),
    "ours A, MasterAdamW": partial(ours, pattern="A", masters=True),
}
# What the precision and the options are worth. These run beside bf16.
VARIANTS = {
    "ours fp32": partial(ours, precision="32-true", matmul_precision="highest"),
    "ours TF32": partial(ours, precision="32-true", matmul_precision="high"),
    "ours B, compiled": partial(ours, strategy={"compile_blocks": True}),
    "ours B, offloaded": partial(ours, strategy={"cpu_offload": True}),
    "ours FP8, torchao": partial(ours_in_fp8, backend="torchao"),
    "ours FP8, Transformer Engine": partial(ours_in_fp8, backend="transformer-engine"),
}
CONTENDERS = PEERS | OURS | VARIANTS
