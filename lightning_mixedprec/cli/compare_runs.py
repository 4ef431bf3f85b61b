"""Training the user's module in each mode, from one seed."""

import gc
import statistics
from dataclasses import dataclass

import torch
import torch.distributed as dist
from tqdm import tqdm

from lightning_mixedprec.callbacks.freeze_parameters import FreezeParameters
from lightning_mixedprec.cli.config.classes import described
from lightning_mixedprec.cli.config.target import Target
from lightning_mixedprec.cli.config.training import QUIET, build_data, build_module, update_settings
from lightning_mixedprec.compat.lightning import MisconfigurationException, Trainer, seed_everything
from lightning_mixedprec.core.parsing import is_unset
from lightning_mixedprec.diagnostics import Meter, Mode, Outcome
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy


@dataclass
class Trial:
    target: Target
    steps: int
    warmup: int
    seed: int
    devices: int
    accelerator: str
    progress: bool
    hardware: str = ""
    is_first_rank: bool = True

    def __post_init__(self) -> None:
        self._any_ran, self._connected = False, True
        target = self.target
        settings = FSDP2Strategy(**target.strategy).settings
        if settings.policy.param_dtype or settings.policy.output_dtype or settings.autocast_dtype:
            target.strategy["autocast_dtype"] = None
            if not is_unset(target.strategy.get("mp_policy")):
                target.strategy["mp_policy"] = {**vars(settings.policy), "param_dtype": None, "output_dtype": None}
            target.notes.append("Each mode sets its own compute dtype, in place of mp_policy's or autocast_dtype.")
        if not is_unset(storage := target.strategy.get("storage_dtype")):
            target.notes.append(f"storage_dtype={storage} holds in every mode, fp32 included.")
        elif str((target.plugin or target.trainer).get("precision")).lower().endswith("16-true"):
            target.notes.append("Every mode stores weights in fp32, where the file's precision stores them in 16 bits.")

    def run(self, mode: Mode) -> Outcome:
        if not self._connected:
            return Outcome(mode.name, "failed", error="not run, since the ranks lost each other in an earlier mode")
        trainer = self._trainer(mode)
        device = trainer.strategy.root_device
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"compare measures on CUDA or on a CPU, not on {device.type}. Pass --accelerator cpu.")
        self.hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        self.is_first_rank = trainer.is_global_zero
        if (support := mode.support_on(device)) == "unavailable":
            return Outcome(mode.name, support)
        gc.collect()  # the last mode's model must not count towards this one's peak
        seed_everything(self.seed, workers=True, verbose=False)
        module, data = build_module(self.target), build_data(self.target)
        with tqdm(
            desc=mode.name, total=self.steps, unit="step", disable=not (self.progress and self.is_first_rank)
        ) as bar:
            trainer.callbacks.append(meter := Meter(self.warmup, bar.update))  # type: ignore[attr-defined]
            try:
                trainer.fit(module, data)
            except Exception as error:
                if isinstance(error, MisconfigurationException) and not self._any_ran:
                    raise
                return self._failed(mode, trainer, error)
        self._any_ran = True
        if not (meter.seconds and meter.losses):
            raise ValueError(
                f"The run ended after {len(meter.losses)} steps with a loss, so none was left to time after "
                f"{self.warmup} of warm-up. Check that the data has batches, and raise --steps."
            )
        ranks = RankGroup.world(trainer.world_size).all_gather(
            (meter.seconds, meter.peak_bytes, meter.saved_bytes, meter.losses)
        )
        seconds, peaks, saved, losses = zip(*ranks, strict=True)
        slowest = [max(step) for step in zip(*seconds, strict=True)]
        skipped = trainer.precision_plugin.counts.skipped_steps  # type: ignore[attr-defined]
        means = [sum(step) / len(step) for step in zip(*losses, strict=True)]
        return Outcome(mode.name, support, statistics.median(slowest), max(peaks), max(saved), skipped, means)

    def _failed(self, mode: Mode, trainer: Trainer, error: Exception) -> Outcome:
        self._connected = trainer.world_size == 1 or _ranks_can_meet(trainer.world_size)
        if isinstance(error, torch.OutOfMemoryError):
            return Outcome(mode.name, "out of memory")
        return Outcome(mode.name, "failed", error=described(error))

    def _trainer(self, mode: Mode) -> Trainer:
        target = self.target
        scaling = {name: value for name, value in (target.plugin or {}).items() if not name.startswith("fp8")}
        plugin = MixedPrecisionPlugin(
            **{**scaling, "precision": mode.precision, "matmul_precision": mode.matmul_precision}
        )
        return Trainer(
            strategy=FSDP2Strategy(**target.strategy),
            plugins=[plugin],
            accelerator=self.accelerator,
            devices=self.devices,
            callbacks=target.callbacks(FreezeParameters),
            max_steps=self.steps,
            max_epochs=self.steps,
            limit_val_batches=0,
            **update_settings(target),
            **QUIET,
        )


def _ranks_can_meet(size: int) -> bool:
    """The strategy breaks their connection after a failure, unless all of them failed at the same place."""
    try:
        return dist.is_initialized() and len(RankGroup.world(size).all_gather(None)) == size
    except RuntimeError:
        return False
