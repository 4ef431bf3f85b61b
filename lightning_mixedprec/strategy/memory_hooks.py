"""Where a memory budget meets the strategy. A run without one passes through none of this."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from lightning_mixedprec.compat.lightning import LightningModule, ParallelStrategy
from lightning_mixedprec.compat.patch import MethodPatch, Patch
from lightning_mixedprec.errors import SetupError
from lightning_mixedprec.memory.budget import MemoryBudget
from lightning_mixedprec.memory.limits import Limit
from lightning_mixedprec.memory.state_size import LESS_STATE, sized
from lightning_mixedprec.parallelize.parallelized import Parallelized


def check_state_fits(module: LightningModule, model: Parallelized, limit: Limit, **options: Any) -> None:
    """Once the optimizers are built. Every rank has the same plan, and so the same answer."""
    on_host = model.options.cpu_offload and limit.has_host
    budget = None if on_host else sized(model.applied.plan, module, model.optimizers, **options)
    if budget is not None and budget.resident > limit.total:
        what = f"Each rank's share of the weights, the gradients and the state of {budget.optimizer}"
        fixes = ["cpu_offload=None, so that the budget sets it"] * limit.has_host + LESS_STATE
        raise SetupError(str(limit.shortfall(what, budget.resident, False, fixes)))


def hook_budget(strategy: ParallelStrategy, model: Parallelized, budget: MemoryBudget) -> ExitStack:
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
