"""`GradientMonitor`: logs what each step saw, and stops a run that has stopped learning."""

import math
import statistics
from collections import deque
from dataclasses import asdict
from typing import Any

from torch.optim import Optimizer
from torchmetrics import MeanMetric
from typing_extensions import override

from lightning_mixedprec.compat.lightning import LightningModule, Trainer, rank_zero_warn
from lightning_mixedprec.compat.namespaces import CheckedCallback
from lightning_mixedprec.compat.trainer import log_on_host, still_logged, unlog
from lightning_mixedprec.core.names import parameter_names, some
from lightning_mixedprec.core.parsing import is_unset, parse_count, parse_float
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.errors import as_setup_error
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.precision.record import StepCounts, StepRecord, measure_stock_step, stock_scaler

_WINDOW = 100
_FEWEST_NORMS = 10


class GradientMonitor(CheckedCallback):
    """Logs `grad_norm` (global, unscaled, before clipping), `loss_scale`, `skipped_steps` and `skip_rate`.

    None turns any of the three checks off.

    Args:
        min_scale: The run stops when an overflow would take the loss scale below this.
        max_consecutive_skips: The run stops when this many steps in a row have been skipped.
        spike_factor: Warn when the norm is this many times the median of the last 100.
    """

    def __init__(
        self, min_scale: float | None = 1.0, max_consecutive_skips: int | None = 50, spike_factor: float | None = 10.0
    ) -> None:
        with as_setup_error():
            self.min_scale = 0.0 if is_unset(min_scale) else parse_float(min_scale, "min_scale")
            self.max_consecutive_skips = (
                math.inf
                if is_unset(max_consecutive_skips)
                else parse_count(max_consecutive_skips, "max_consecutive_skips")
            )
            self.spike_factor = math.inf if is_unset(spike_factor) else parse_float(spike_factor, "spike_factor")
            if self.min_scale < 0 or self.spike_factor <= 1:
                raise ValueError("GradientMonitor needs min_scale to be 0 or more, and spike_factor to be above 1.")
        self._skip_rate = MeanMetric(nan_strategy="disable", sync_on_compute=False)
        self._counts = StepCounts()
        self._norms: dict[int, deque[float]] = {}
        self._measured: list[StepRecord] = []

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._logged: dict[str, float] = {}
        plugin = trainer.precision_plugin
        vars(self).pop("on_before_optimizer_step", None)
        if not isinstance(plugin, MixedPrecisionPlugin):
            # Set here rather than overridden, because our plugin takes a slower way for any such hook.
            vars(self)["on_before_optimizer_step"] = self._measure
        elif self.min_scale:
            plugin.dynamic_scale.floor = min(plugin.dynamic_scale.floor, self.min_scale)

    def _measure(self, trainer: Trainer, module: LightningModule, optimizer: Optimizer) -> None:
        """Make the record that a stock precision plugin does not."""
        type(self).on_before_optimizer_step(self, trainer, module, optimizer)  # a subclass's
        record = measure_stock_step(trainer, optimizer)
        if record.skipped and stock_scaler(trainer) is None:
            reason = "a gradient is not finite, and only MixedPrecisionPlugin skips such a step outside fp16"
            raise self._stop(trainer, record, reason)
        self._counts.add(record.skipped)
        self._measured.append(record)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        plugin = trainer.precision_plugin
        if isinstance(plugin, MixedPrecisionPlugin):
            records, counts = plugin.records, plugin.counts
        else:
            records, counts, self._measured = self._measured, self._counts, []
        if not records:
            return
        indices = {id(optimizer): index for index, optimizer in enumerate(trainer.optimizers)}
        norms = {}
        for record in records:
            self._skip_rate.update(float(record.skipped))
            if not record.skipped:
                norms[indices.get(id(record.optimizer), 0)] = record.norm
        values = {"loss_scale": records[-1].scale, "skipped_steps": counts.skipped_steps}
        if len(norms) < len(records):
            unlog(trainer, "grad_norm")
        if norms:
            values["grad_norm"] = math.hypot(*norms.values())
        if len(indices) > 1:
            values.update({f"grad_norm/optimizer_{index}": norm for index, norm in norms.items()})
        self._log(trainer, pl_module, {**values, "skip_rate": self._skip_rate.compute().item()})
        for index, norm in norms.items():
            self._watch_for_spike(trainer, index, norm)
        self._check_progress(trainer, records, counts)

    def _log(self, trainer: Trainer, module: LightningModule, values: dict[str, float]) -> None:
        """Each call of `log` is slow, and Lightning repeats a name's last value. So log only what it lacks."""
        changed = [name for name, value in values.items() if name == "grad_norm" or value != self._logged.get(name)]
        # Those come first, because an epoch's first call makes Lightning forget the others.
        for name in dict.fromkeys([*changed, *values]):
            if name in changed or not still_logged(trainer, f"on_train_batch_end.{name}"):
                log_on_host(module, name, values[name])  # it is equal on all ranks
        self._logged = values

    def _watch_for_spike(self, trainer: Trainer, index: int, norm: float) -> None:
        history = self._norms.setdefault(index, deque(maxlen=_WINDOW))
        if len(history) >= _FEWEST_NORMS and norm > self.spike_factor * (usual := statistics.median(history)) > 0:
            rank_zero_warn(
                f"The gradient norm spiked to {norm:.3g} at step {trainer.global_step}, {norm / usual:.0f} times its "
                "recent median. If this recurs, look at that batch, lower the learning rate or set gradient_clip_val."
            )
        history.append(norm)

    def _check_progress(self, trainer: Trainer, records: list[StepRecord], counts: StepCounts) -> None:
        for record in records:
            if record.skipped and record.wanted_scale < min(self.min_scale, record.scale):
                reason = (
                    f"the loss scale would fall to {record.wanted_scale:g}, below min_scale={self.min_scale:g}. At so "
                    "small a scale the overflow is not the scale's doing: the forward pass leaves fp16's range, or "
                    "the data holds NaN"
                )
                raise self._stop(trainer, record, reason)
        if counts.consecutive_skips >= self.max_consecutive_skips:
            reason = f"{counts.consecutive_skips} steps in a row were skipped for non-finite gradients"
            raise self._stop(trainer, records[-1], reason)

    def _stop(self, trainer: Trainer, record: StepRecord, reason: str) -> Exception:
        names = parameter_names(trainer.lightning_module)
        own = {names[p] for p, flag in record.non_finite.items() if p in names and flag}
        found = RankGroup.world(trainer.world_size).all_gather(own)
        culprits = [name for name in names.values() if any(name in part for part in found)]
        # By name, because the diagnostics are a layer above this one.
        traced = any(kind.__name__ == "NonFiniteTracer" for c in trainer.callbacks for kind in type(c).__mro__)  # type: ignore[attr-defined]
        advice = "Add the NonFiniteTracer callback, which names the cause and tries the fix."
        if traced:
            advice = "NonFiniteTracer's warnings above name the cause."
        return RuntimeError(
            f"GradientMonitor stopped the run at step {trainer.global_step}: {reason}.\n"
            f"Gradients overflow in {len(culprits)} of {len(names)} parameters: {some(culprits, 6)}.\n"
            f"{advice}"
        )

    @override
    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": asdict(self._counts),
            "norms": {str(index): list(history) for index, history in self._norms.items()},
            "skip_rate": [float(self._skip_rate.mean_value), float(self._skip_rate.weight)],
        }

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._counts.load_state_dict(state_dict["counts"])
        self._norms = {int(index): deque(norms, maxlen=_WINDOW) for index, norms in state_dict["norms"].items()}
        skips, steps = state_dict["skip_rate"]
        self._skip_rate.mean_value.fill_(skips)
        self._skip_rate.weight.fill_(steps)
