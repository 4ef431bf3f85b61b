"""`SpeedMonitor`: logs how fast a run goes, and says at its end where the time went."""

import sys
from collections import Counter, deque
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from lightning_mixedprec.callbacks.speed.clock import DATA, PARTS, START, STEPS, VALIDATION, Clock
from lightning_mixedprec.callbacks.speed.work import Costs, Work
from lightning_mixedprec.compat.lightning import LightningModule, Trainer, rank_zero_info
from lightning_mixedprec.compat.namespaces import CheckedCallback
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.compat.trainer import (
    ends_accumulation_window,
    log_on_host,
    logs_step,
    still_logged,
)
from lightning_mixedprec.core.dtypes import HALF_DTYPES
from lightning_mixedprec.core.flops import peak_flops
from lightning_mixedprec.core.parsing import is_unset, parse_float
from lightning_mixedprec.core.self_check import BATCHES
from lightning_mixedprec.core.transfers import Download, upload
from lightning_mixedprec.errors import as_setup_error
from lightning_mixedprec.planning.plan import format_bytes
from lightning_mixedprec.planning.precisions import PRECISIONS


class _Sums(NamedTuple):
    """Over a stretch of batches, for one rank or for all."""

    samples: float
    tokens: float
    flops: float
    seconds: float
    waited: float
    memory: float


class SpeedMonitor(CheckedCallback):
    """Logs `tokens_per_second`, `samples_per_second`, `tflops`, `mfu`, `peak_memory` and `data_wait` in training.

    Args:
        peak_tflops: One device's peak, for `mfu`. By default that of a known GPU, if the run computes in 16 bits.
    """

    def __init__(self, peak_tflops: float | None = None) -> None:
        with as_setup_error():
            self.peak_tflops = None if is_unset(peak_tflops) else parse_float(peak_tflops, "peak_tflops")
            if self.peak_tflops is not None and self.peak_tflops <= 0:
                raise ValueError(f"peak_tflops={peak_tflops!r} must be positive, such as 989 for an H100.")
        self._costs: Costs = {}
        self._run: _Run | None = None

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        peak = _default_peak(trainer) if self.peak_tflops is None else 1e12 * self.peak_tflops
        self._run = _Run(trainer, self._costs, peak)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._run is not None:
            self._run.end_batch(batch)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.clock.enter(VALIDATION)

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None:
            self._run.clock.leave(VALIDATION)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run is not None and self._run.batches:
            rank_zero_info(self._run.summary())
        self._close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    @override
    def state_dict(self) -> dict[str, Any]:
        """Counting can change a batch's rounding, so a resumed run must not count again."""
        return {"costs": {trained: list(cost) for trained, cost in self._costs.items()}}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._costs = {trained: tuple(cost) for trained, cost in state_dict["costs"].items()}


class _Run:
    """One `fit`. Sums are gathered on the device, and read once they have arrived."""

    def __init__(self, trainer: Trainer, costs: Costs, peak: float | None) -> None:
        self._trainer, self._peak, self._device = trainer, peak, trainer.strategy.root_device
        self.batches, self.clock, self._work = 0, Clock(), Work(trainer, costs)
        sampler = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
        self._ranks_on_a_batch = trainer.world_size / sampler.get("num_replicas", trainer.world_size)
        self._timing, profiler = ExitStack(), trainer.profiler  # type: ignore[attr-defined]
        for name, move in (("start", self.clock.enter), ("stop", self.clock.leave)):
            self._timing.enter_context(MethodPatch(profiler, name, self.clock.on_action, move))
        self._window: dict[str, Any] = Counter()
        self._seen = self.clock.read()
        self._arriving: deque[tuple[Download, bool]] = deque()
        self._totals: dict[bool, _Sums] = {}  # of the first batches, and of the others
        self._values: dict[str, float] = {}
        self._is_new = False

    def end_batch(self, batch: Any) -> None:
        for name, amount in self._work.end_batch(batch).items():
            self._window[name] += amount
        self.batches += 1
        if ends_accumulation_window(self._trainer.lightning_module):
            # On a GPU one step early, so that the sums are there when the loggers are.
            is_due = logs_step(self._trainer, later=int(self._device.type != "cpu"))
            if is_due or self.clock.parts[0] == START:
                self._send()
        self._receive(wait=self._device.type == "cpu")
        self._log()

    def _send(self) -> None:
        before, self._seen = self._seen, self.clock.read()
        spent = {part: self._seen[part] - before[part] for part in PARTS}
        window, self._window = self._window, Counter()
        seconds = spent[START] + spent[STEPS] + spent[DATA]
        sums = _Sums(
            window["samples"], window["tokens"], window["flops"], seconds, spent[DATA], _peak_memory(self._device)
        )
        own = upload([0.0 if isinstance(value, Tensor) else value for value in sums], torch.float32, self._device)
        for index, value in enumerate(sums):
            if isinstance(value, Tensor):
                own[index] = value
        is_start = self.clock.parts[0] == START
        rows = own.new_zeros(self._trainer.world_size, len(sums))
        rows[self._trainer.global_rank] = own
        self._arriving.append((Download(self._trainer.strategy.reduce(rows, reduce_op="sum")), is_start))
        if self.batches >= BATCHES:  # they compile and check
            self.clock.parts[0] = STEPS

    def _receive(self, wait: bool) -> None:
        while self._arriving and (wait or self._arriving[0][0].has_arrived):
            download, is_start = self._arriving.popleft()
            columns = list(zip(*download.tolist(), strict=True))
            sums = _Sums(*map(sum, columns[:3]), *map(max, columns[3:]))
            total = self._totals.get(is_start, _Sums(0, 0, 0, 0, 0, 0))
            self._totals[is_start] = _Sums(*map(sum, zip(total, sums, strict=True)))._replace(memory=sums.memory)
            if sums.seconds:
                self._values, self._is_new = self._rates(sums), True

    def _rates(self, sums: _Sums) -> dict[str, float]:
        flops = sums.flops / sums.seconds / self._trainer.world_size
        rates = {
            "tokens_per_second": sums.tokens / self._ranks_on_a_batch / sums.seconds,
            "samples_per_second": sums.samples / self._ranks_on_a_batch / sums.seconds,
            "tflops": flops / 1e12,
            "mfu": flops / self._peak if self._peak else 0.0,
            "peak_memory": sums.memory,
        }
        return {**{name: rate for name, rate in rates.items() if rate}, "data_wait": sums.waited / sums.seconds}

    def _log(self) -> None:
        """Each call of `log` is slow, and Lightning repeats a name's last value."""
        for name, value in self._values.items():
            if self._is_new or not still_logged(self._trainer, f"on_train_batch_end.{name}"):
                log_on_host(self._trainer.lightning_module, name, value)
        self._is_new = False

    def summary(self) -> str:
        """A collective."""
        self._send()
        self._receive(wait=True)
        steady = self._totals.get(False)
        rates = self._rates(steady if steady and (steady.samples or steady.flops) else self._totals[True])
        spent, whole = self._seen, sum(self._seen.values())
        shares = ", ".join(f"{spent[part] / whole:.0%} {part}" for part in PARTS if spent[part])
        forms = {
            "tokens_per_second": "{:,.0f} tokens/s".format,
            "samples_per_second": "{:,.1f} samples/s".format,
            "tflops": "{:.3g} TFLOPS a device".format,
            "mfu": "MFU {:.1%}".format,
            "peak_memory": lambda count: f"peak memory {format_bytes(count)}",
        }
        figures = ", ".join(form(rates[name]) for name, form in forms.items() if name in rates)
        return f"{self.batches:,} batches took {whole:,.1f} s: {shares}. {figures}."

    def close(self) -> None:
        self._work.close()
        self._timing.close()


def _default_peak(trainer: Trainer) -> float | None:
    plugin = trainer.precision_plugin
    plan, dtypes = getattr(plugin, "plan", None), PRECISIONS.get(plugin.precision)
    compute = (plan.autocast or plan.compute) if plan else dtypes and dtypes.compute
    return peak_flops(trainer.strategy.root_device) if compute in HALF_DTYPES else None


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
