"""Bringing the loops, the loader and the schedulers to an imported step, as if this run had taken those steps."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from lightning_mixedprec.checkpoint.resume import order, randomness
from lightning_mixedprec.checkpoint.resume.position import Position
from lightning_mixedprec.compat import fit_loop
from lightning_mixedprec.compat.lightning import Trainer, rank_zero_info, rank_zero_warn
from lightning_mixedprec.distributed.rank_group import RankGroup


def scheduled_optimizers(trainer: Trainer) -> list[Optimizer]:
    """Those whose learning rate follows from the step alone."""
    return [config.scheduler.optimizer for config in trainer.lr_scheduler_configs if not config.reduce_on_plateau]


@dataclass(frozen=True)
class Progress:
    step: int
    rates: Sequence[Sequence[float | None]]  # as saved, for each group of each live optimizer
    schedulers: Sequence[Mapping[str, Any]]
    had_loss_scale: bool

    def catch_up(self, trainer: Trainer, position: Position, rank_group: RankGroup) -> None:
        """At the start of training, when the loader's length is known."""
        step, window, length = self.step, trainer.accumulate_grad_batches, trainer.num_training_batches
        if not step:
            self._compare_rates(trainer, step)
            return
        epoch, steps = (0, step) if math.isinf(length) else divmod(step, math.ceil(length / window))
        rank_zero_info(f"With this loader, the imported step {step} is batch {steps * window} of epoch {epoch}.")
        _place(trainer, position, rank_group, epoch, steps * window)
        self._move_schedulers(trainer, step, epoch)
        self._compare_rates(trainer, step)

    def _move_schedulers(self, trainer: Trainer, step: int, epoch: int) -> None:
        configs, module = trainer.lr_scheduler_configs, trainer.lightning_module
        if self.schedulers and not configs:
            rank_zero_warn("The imported run had a scheduler and this one has none, so its learning rate stays fixed.")
        for number, config in enumerate(configs):
            saved = self.schedulers[number] if number < len(self.schedulers) else {}
            if config.reduce_on_plateau:
                if "best" in saved:
                    counts = {key: saved[key] for key in ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")}
                    config.scheduler.load_state_dict({**config.scheduler.state_dict(), **counts})
                continue
            count = (epoch if config.interval == "epoch" else step) // config.frequency
            # Skipped fp16 steps do not move a schedule. Under manual optimization only the module knows its pace.
            theirs = saved.get("last_epoch", count)
            if not module.automatic_optimization or (self.had_loss_scale and config.interval == "step"):
                count = min(theirs, count if module.automatic_optimization else step)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that the optimizer has not stepped yet
                for _ in range(count):
                    module.lr_scheduler_step(config.scheduler, None)

    def _compare_rates(self, trainer: Trainer, step: int) -> None:
        for optimizer, rates in zip(trainer.optimizers, self.rates, strict=False):
            for group, saved in zip(optimizer.param_groups, rates, strict=False):
                if saved is not None and not math.isclose(float(group["lr"]), saved, rel_tol=1e-5):
                    rank_zero_warn(
                        f"After step {step} the imported run had a learning rate of {saved:.6g}, and this run's"
                        f" schedule gives {float(group['lr']):.6g}, which it goes on with. To continue as that run"
                        " would, build the same schedule in configure_optimizers."
                    )
                    return


def _place(trainer: Trainer, position: Position, rank_group: RankGroup, epoch: int, done: int) -> None:
    """Resume from the record that a save of this run would hold at that batch."""
    state, loaders = trainer.fit_loop.state_dict(), fit_loop.train_loaders(trainer)
    del state["state_dict"]  # the loaders' own, which are at their start
    batches = state["epoch_loop.batch_progress"]
    batches["total"] = dict.fromkeys(batches["total"], done + (epoch and epoch * int(trainer.num_training_batches)))
    batches["current"] = dict.fromkeys(batches["current"], done)
    generators = randomness.capture(trainer.strategy.root_device, loaders)
    replay = None
    if all(map(order.has_fixed_order, loaders)):
        moments = dict.fromkeys(("at_iter", "at_first_batch"), generators)
        replay = {"number": epoch, "lengths": list(map(len, loaders)), "started_workers": True, **moments}
    own: dict[str, Any] = {"rng": generators, "replay": replay, "loaders": None, "layout": None, "datamodule": {}}
    own |= {"stage": "running", "epoch": epoch} if done else {"stage": "over", "epoch": epoch - 1}
    position.expect(trainer, {"loops": {"fit_loop": state}}, [own] * rank_group.size, rank_group)
    trainer.fit_loop.load_state_dict(state)
    trainer.fit_loop.reset()
