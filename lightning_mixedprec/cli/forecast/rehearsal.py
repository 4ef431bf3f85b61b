"""One run on fake tensors, whose batches are chosen as it goes."""

import warnings
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_mixedprec.cli.config.meta_model import without_weight_files
from lightning_mixedprec.cli.config.training import QUIET, lightning_hushed
from lightning_mixedprec.cli.forecast.as_on_gpu import as_on_gpu
from lightning_mixedprec.cli.forecast.batches import with_rows
from lightning_mixedprec.cli.forecast.fake_tensors import fake_tensors, give_memory
from lightning_mixedprec.compat.lightning import Callback, LightningModule, Trainer
from lightning_mixedprec.compat.patch import MethodPatch, Patch, do_nothing
from lightning_mixedprec.compat.process_groups import playing_first_of
from lightning_mixedprec.compat.trainer import preparing_data_alone
from lightning_mixedprec.memory.budget import MemoryBudget
from lightning_mixedprec.memory.choice import MemoryChoice
from lightning_mixedprec.memory.limits import Limit
from lightning_mixedprec.precision.plugin import MixedPrecisionPlugin
from lightning_mixedprec.strategy.fsdp2 import FSDP2Strategy

_NO_LIMIT, _MOST_BATCHES = 2**62, 1000


class Update(NamedTuple):
    """Of the batches of one optimizer step."""

    peak: int
    choice: MemoryChoice
    cpu_offload: bool


# It yields the rows of each update's batches, or None for the batch as it is, and is sent what they took.
Script = Generator[int | None, Update, Any]


@dataclass(frozen=True)
class Rehearsal:
    build: Callable[[], LightningModule]
    batch: Any
    datamodule: Any
    ranks: int
    precision: str
    accumulate: int
    trainer: dict[str, Any]
    callbacks: Callable[[], list[Callback]]
    memory: int

    def run(self, script: Script, arguments: dict[str, Any], budget: int | None = None) -> Any:
        """Returns what `script` does. With no `budget` the run is only measured."""
        strategy = FSDP2Strategy(**{**arguments, "compile_blocks": False, "memory_budget": budget or _NO_LIMIT})
        director = _Director(script, self.batch, self.accumulate)
        with ExitStack() as stack:
            stack.enter_context(playing_first_of(self.ranks))
            for context in (
                lightning_hushed(),
                warnings.catch_warnings(),
                without_weight_files(),
                as_on_gpu(self.memory),
                Patch(Limit, "on", lambda *unused: Limit(budget or _NO_LIMIT, False, True)),
                Patch(MemoryBudget, "measures_all", True),
                MethodPatch(strategy, "batch_to_device", director.next_batch),
            ):
                stack.enter_context(context)
            warnings.simplefilter("ignore")
            if budget is None:
                stack.enter_context(Patch(strategy, "_left_to_budget", frozenset()))
            trainer = self._trainer(strategy, director)
            for hook in ("setup", "teardown") if self.datamodule is not None else ():
                stack.enter_context(Patch(self.datamodule, hook, do_nothing))  # they have run
            trainer.datamodule = self.datamodule  # type: ignore[attr-defined]
            with fake_tensors():
                give_memory(module := self.build())
                Patch(module, "configure_callbacks", list)
                preparing_data_alone(trainer, module)
                trainer.fit(module, DataLoader(range(_MOST_BATCHES), batch_size=None))  # type: ignore[arg-type]
        if not director.has_ended:
            raise ValueError("the module has ended the run")
        return director.result

    def _trainer(self, strategy: FSDP2Strategy, director: Callback) -> Trainer:
        return Trainer(
            strategy=strategy,
            plugins=[MixedPrecisionPlugin(self.precision), LightningEnvironment()],
            accelerator="cpu",
            devices=1,
            num_nodes=self.ranks,
            callbacks=[*self.callbacks(), director],
            accumulate_grad_batches=self.accumulate,
            max_epochs=1,
            limit_val_batches=0,
            use_distributed_sampler=False,
            **self.trainer,
            **QUIET,
        )


class _Director(Callback):
    def __init__(self, script: Script, batch: Any, accumulate: int) -> None:
        self._script, self._batch, self._accumulate = script, batch, accumulate
        self._rows, self._peak, self.has_ended = next(script), 0, False
        self.result: Any = None

    def next_batch(self, move: Callable[..., Any], unused: Any, *args: Any, **kwargs: Any) -> Any:
        return move(with_rows(self._batch, self._rows), *args, **kwargs)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        strategy: Any = trainer.strategy
        self._peak = max(self._peak, strategy._budgeted.budget.peak)
        if (batch_idx + 1) % self._accumulate:
            return
        if strategy.precision_plugin.counts.skipped_steps or not self._peak:
            raise ValueError("its step made no update")
        peak, self._peak = self._peak, 0
        try:
            self._rows = self._script.send(Update(peak, strategy.memory_choice, strategy.cpu_offload))
        except StopIteration as end:
            self.result, self.has_ended, trainer.should_stop = end.value, True, True
