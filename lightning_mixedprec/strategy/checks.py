"""What the strategy makes of the Trainer's other settings: honoured, or refused with the reason."""

from typing import Any

import torch
from torch import Tensor

from lightning_mixedprec.compat.lightning import (
    DoublePrecision,
    HalfPrecision,
    LightningModule,
    MixedPrecision,
    ModelPruning,
    Precision,
    StochasticWeightAveraging,
    Trainer,
    TransformerEnginePrecision,
    rank_zero_warn,
)
from lightning_mixedprec.compat.modules import times_written
from lightning_mixedprec.compat.trainer import layer_sync_of
from lightning_mixedprec.core.dropped_bits import dropped_bits
from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.core.names import parameter_names, some
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.planning.freeze import is_quantized
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin

_STOCK_PLUGINS = (Precision, MixedPrecision, HalfPrecision, DoublePrecision, TransformerEnginePrecision)
_NEED_WHOLE_WEIGHTS = {
    StochasticWeightAveraging: "it averages into a whole copy. Use lightning.pytorch.callbacks.WeightAveraging",
    ModelPruning: "it replaces parameters during the run. Prune before fit, or use devices=1",
}


def as_our_plugin(plugin: Precision) -> MixedPrecisionPlugin:
    if isinstance(plugin, MixedPrecisionPlugin):
        return plugin
    if type(plugin) not in _STOCK_PLUGINS:
        raise SetupError(
            f"FSDP2Strategy cannot use {type(plugin).__name__}, because it scales, clips and skips through its own "
            "plugin. Pass Trainer(precision=...), or plugins=MixedPrecisionPlugin(...) or a subclass of it."
        )
    if isinstance(plugin, TransformerEnginePrecision):
        if plugin.weights_dtype == torch.float16 or plugin.replace_layers is False:
            raise SetupError(
                'FSDP2Strategy runs FP8 beside bf16, in the layers that its plan picks. Use precision="transformer-'
                'engine", or MixedPrecisionPlugin("transformer-engine", fp8_exclude=...) to leave layers out.'
            )
        return MixedPrecisionPlugin("transformer-engine", fp8_recipe=plugin.recipe)
    scaler = getattr(plugin, "scaler", None)
    if scaler is None or not scaler.is_enabled():
        return MixedPrecisionPlugin(plugin.precision)
    schedule = scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
    return MixedPrecisionPlugin(plugin.precision, scaler.get_scale(), *schedule)


def convert_sync_batchnorm(strategy: Any) -> None:
    layer_sync = layer_sync_of(strategy)
    if layer_sync is None or not strategy.is_distributed:
        return
    if strategy.root_device.type == "cpu":
        raise SetupError("sync_batchnorm=True needs GPUs: torch's SyncBatchNorm does not run on a CPU. Leave it out.")
    norms = (module for module in strategy.lightning_module.modules() if hasattr(module, "track_running_stats"))
    # Converting replaces modules, so a later run with nothing left to convert must not do it again.
    if any("BatchNorm" in kind.__name__ and kind.__name__ != "SyncBatchNorm" for kind in map(type, norms)):
        layer_sync.apply(strategy.lightning_module)


def check_callbacks(trainer: Trainer) -> None:
    """For a run that shards."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind, reason in _NEED_WHOLE_WEIGHTS.items():
            if isinstance(callback, kind):
                raise SetupError(f"{kind.__name__} cannot work on a sharded model: {reason}.")


class FrozenEdits:
    """Reports changes to a frozen weight that arrived in 16 bits. They round as under DDP, and nothing else notices."""

    def __init__(self, module: LightningModule) -> None:
        self._names = parameter_names(module)
        narrow = (p for p in self._names if p.dtype in HALF_DTYPES and not (is_quantized(p) or dropped_bits(p)))
        # Counted from the first step on, because a checkpoint is written into the weights before that.
        self._writes: dict[Tensor, int | None] = dict.fromkeys(p for p in narrow if not p.requires_grad)

    def check(self) -> None:
        before, self._writes = self._writes, {p: times_written(p) for p in self._writes if not p.requires_grad}
        if written := [p for p, count in self._writes.items() if before[p] not in (None, count)]:
            self._writes = {}
            rank_zero_warn(
                f"{some(self._names[p] for p in written)}: frozen and given in 16 bits, but changed in place during "
                "training. Every change is rounded, so a moving average stands still.\nCall .float() on such weights."
            )
