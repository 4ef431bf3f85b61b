"""The samples, tokens and FLOPs of each batch. FLOPs are counted on one batch, and scaled to the size of the others."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_mixedprec.compat.lightning import Trainer, is_param_in_hook_signature
from lightning_mixedprec.compat.modules import without_torch_function
from lightning_mixedprec.compat.patch import MethodPatch
from lightning_mixedprec.core.flops import FlopCounter
from lightning_mixedprec.core.input_size import InputSize, size_of

# FLOPs for each element of the input and each pair of positions, by the model's size and what trains in it.
Costs = dict[str, tuple[float, float]]


class Work:
    """Follows one `fit`, and adds to `costs` what they lack."""

    def __init__(self, trainer: Trainer, costs: Costs) -> None:
        self._trainer, self._costs, module = trainer, costs, trainer.lightning_module
        self._weights = list(module.parameters())
        self._elements = sum(weight.numel() for weight in self._weights)
        self._fetches = is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True)
        self._size, self._trained = InputSize(0, 0, 1, 1), ""
        self._counter: FlopCounter | None = None
        self._depth = 0  # of the calls that it counts
        self._counting = ExitStack()
        self._hook = MethodPatch(trainer.strategy, "on_train_batch_start", self._begin_batch)

    def _begin_batch(self, method: Callable[..., None], batch: Any, *args: Any) -> None:
        """The strategy's hook comes after those that may freeze or thaw."""
        method(batch, *args)
        self._size = size_of(batch)
        with without_torch_function():
            self._trained = f"{sum([weight.requires_grad for weight in self._weights])} of {self._elements}"
        self._counting.close()  # the last batch may have ended early
        self._counter = None
        if self._trained not in self._costs and not self._adds_nothing:
            self._counter = FlopCounter(self._size.length)
            for name in ("training_step", "backward"):
                self._counting.enter_context(MethodPatch(self._trainer.strategy, name, self._count, True))
            self._counting.enter_context(MethodPatch(self._trainer.strategy, "optimizer_step", self._count_closure))

    @property
    def _adds_nothing(self) -> bool:
        """See Note [Uneven streams]."""
        return getattr(self._trainer.precision_plugin, "adds_nothing", False)

    def _count_closure(
        self, method: Callable[..., Any], optimizer: Any, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._trainer.lightning_module.automatic_optimization:
            closure = partial(self._count, closure, True)
        return self._count(method, False, optimizer, closure, *args, **kwargs)

    def _count(self, method: Callable[..., Any], counts: bool, /, *args: Any, **kwargs: Any) -> Any:
        counter = self._counter
        assert counter is not None
        with ExitStack() as stack:
            stack.callback(setattr, counter, "is_on", counter.is_on)
            stack.callback(setattr, self, "_depth", self._depth)
            counter.is_on = counts
            if counts and not self._depth:
                stack.enter_context(counter)
            self._depth += counts
            return method(*args, **kwargs)

    def end_batch(self, batch: Any) -> dict[str, Any]:
        """This rank's. With a mask, the tokens and FLOPs are on its device."""
        self._counting.close()
        if self._fetches:  # only now is the batch known
            self._size = size_of(batch)
        size, counter = self._size, self._counter
        if counter is not None and counter.saw_backward:  # a step may do nothing at first
            self._costs[self._trained] = counter.linear / size.elements, counter.attention / size.pairs
        if self._adds_nothing:
            return {}
        for_element, for_pair = self._costs.get(self._trained, (0.0, 0.0))
        tokens, elements, pairs = size.without_padding()
        return {"samples": size.samples, "tokens": tokens, "flops": for_element * elements + for_pair * pairs}

    def close(self) -> None:
        self._counting.close()
        self._hook.undo()
