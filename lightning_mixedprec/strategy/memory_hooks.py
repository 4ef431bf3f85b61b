"""Where a memory budget meets the strategy. A run without one passes through none of this."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from lightning_mixedprec.compat.lightning import ParallelStrategy, rank_zero_info
from lightning_mixedprec.compat.patch import MethodPatch, Patch
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.errors import SetupError, as_setup_error
from lightning_mixedprec.memory.budget import MemoryBudget
from lightning_mixedprec.memory.limits import Limit
from lightning_mixedprec.memory.state_size import LESS_STATE, needs_cpu_offload, sized
from lightning_mixedprec.parallelize.apply import outline
from lightning_mixedprec.parallelize.options import ParallelOptions
from lightning_mixedprec.parallelize.parallelized import Parallelized
from lightning_mixedprec.planning.memory_limit import MemoryLimit
from lightning_mixedprec.planning.optimizer_state import STRATEGYS_MASTERS


class BudgetedFit:
    """One `fit` under a budget. Its methods are in the order of set-up, and `undo` is closed at teardown."""

    budget: MemoryBudget | None = None

    def __init__(
        self, given: MemoryLimit, device: torch.device, in_node: int, hosts: RankGroup, undo: ExitStack
    ) -> None:
        with as_setup_error():
            self._limit = hosts.on_each("Reading memory_budget", partial(Limit.on, device, given, in_node))
        self._undo = undo
        undo.enter_context(self._limit.enforced(device))

    def chooses_cpu_offload(self, strategy: Any, options: ParallelOptions, hosts: RankGroup) -> bool:
        """Before the model is placed."""
        if not self._limit.has_host:
            return False
        with as_setup_error():
            plan = outline(module := strategy.lightning_module, options)
        if is_short := any(hosts.all_gather(needs_cpu_offload(plan, module, self._limit, **_sizing(strategy)))):
            rank_zero_info("The memory_budget chose cpu_offload=True: the optimizer's step does not fit the device.")
        return is_short

    def start(self, strategy: Any, model: Parallelized, poll: Callable[[str, int], list[int]] | None) -> None:
        """Once the optimizers are built."""
        with as_setup_error():
            RankGroup(strategy.cpu_group).on_each(
                "Checking memory_budget", partial(self._check_state_fits, strategy, model)
            )
        self.budget = MemoryBudget(strategy.lightning_module, model, self._limit, poll or (lambda _, value: [value]))
        self._undo.enter_context(_hooked(strategy, model, self.budget))

    def _check_state_fits(self, strategy: Any, model: Parallelized) -> None:
        if model.options.cpu_offload and self._limit.has_host:
            return
        state = sized(model.applied.plan, strategy.lightning_module, model.optimizers, **_sizing(strategy))
        if state is not None and state.resident > self._limit.total:
            what = f"Each rank's share of the weights, the gradients and the state of {state.optimizer}"
            fixes = ["cpu_offload=None, so that the budget sets it"] * self._limit.has_host + LESS_STATE
            raise SetupError(str(self._limit.shortfall(what, state.resident, False, fixes)))


def _sizing(strategy: Any) -> dict[str, Any]:
    """What the size of a rank's state depends on, beside the plan and the optimizer."""
    return {
        "accumulate_grad_batches": strategy.lightning_module.trainer.accumulate_grad_batches,
        "reduce_every": strategy.reduce_every,
        "shard_optimizer": strategy.shard_optimizer,
        STRATEGYS_MASTERS: strategy.master_weights,
    }


def _hooked(strategy: ParallelStrategy, model: Parallelized, budget: MemoryBudget) -> ExitStack:
    """Returns what undoes it."""

    def begin_batch(method: Callable[..., None], batch: Any, *args: Any) -> None:
        method(batch, *args)
        budget.begin_batch(batch)

    def as_part(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with budget.part(may_end_batch=True):
            return method(*args, **kwargs)

    @contextmanager
    def step(method: Callable[[bool], AbstractContextManager[None]], training: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if training:
                stack.enter_context(budget.training_step())
            stack.enter_context(method(training))
            yield

    def before_update(method: Callable[..., None], optimizer: Any) -> None:
        budget.before_update()
        method(optimizer)

    patches = ExitStack()
    patches.callback(budget.close)
    for patch in (
        Patch(model.steered, "steer", budget.steer),
        MethodPatch(strategy, "on_train_batch_start", begin_batch),
        MethodPatch(model, "step", step),
        MethodPatch(strategy, "backward", as_part),
        MethodPatch(strategy, "optimizer_step", as_part),
        MethodPatch(strategy.precision_plugin, "before_update", before_update),
    ):
        patches.enter_context(patch)
    return patches
