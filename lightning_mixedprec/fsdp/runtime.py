"""When a sharded model shows working copies and when it shows its shards.

Note [Sessions]
    A session is one step method, or one direct call of the model from anywhere else. Outside a session the modules
    hold the shards. Inside one the root group is gathered on first use, which is a module call or an attribute read,
    and each block while it runs. So a step's code that runs before its first forward pass, or after
    `manual_backward`, works on the real parameters.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.modules import never_compiled, watch_parameter_reads
from lightning_mixedprec.core.autocast import computing_in
from lightning_mixedprec.distributed.mesh import spans
from lightning_mixedprec.distributed.stop_flag import StopFlag
from lightning_mixedprec.fsdp.dtensor_patches import give_whole_semantics
from lightning_mixedprec.fsdp.error_advice import SHARD_IN_LOSS
from lightning_mixedprec.fsdp.rank_agreement import RankAgreement
from lightning_mixedprec.fsdp.sharded_model import ShardedModel, set_synced_generation
from lightning_mixedprec.planning.plan import Plan


class Phase(Enum):
    CLOSED = auto()
    OPEN = auto()
    GATHERED = auto()


class Runtime:
    """Also the plugin's `Peers`."""

    def __init__(self, root: nn.Module, plan: Plan, device: torch.device, host_group: Any) -> None:
        self.device, self._root, self._dtype = device, root, plan.forward_dtype
        self.model = ShardedModel(root, plan, self._in_step_code)
        give_whole_semantics({p.device_mesh for p in root.parameters() if isinstance(p, DTensor)}, self.meet)
        self.agreement = RankAgreement(self.model, host_group, device)
        self.model.on_collective = self.agreement.insist
        self.patience = timedelta(seconds=30)
        self.stop, self.early_norm = StopFlag(), self.model.early_norm
        self.reduce = True
        self.depth = 0  # of module calls; only the outermost has work to do
        self._phase = Phase.CLOSED
        self._direct_call: ExitStack | None = None
        self._root_owners = self.model.root_owners
        self._watching = self.evaluating = False

    def begin_run(self) -> None:
        self.model.failed = False

    @contextmanager
    def step(self, *, training: bool, gather_first: bool) -> Iterator[None]:
        with self._open(training, self.agreement.insist, keep_graph=training):
            self._gather() if gather_first else self._watch(True)
            yield

    @contextmanager
    def _open(self, training: bool, on_collective: Any, keep_graph: bool) -> Iterator[None]:
        model = self.model
        if not model.at_rest:
            model.rest()
        outer = model.training, model.on_collective
        model.training, model.failed = training, False
        model.on_collective = self.agreement.take_turn if self.evaluating else on_collective
        self._phase, model.in_session = Phase.OPEN, True
        try:
            yield
            self._watch(False)
            model.hide() if keep_graph else model.rest()
        except BaseException:
            self.abandon()
            raise
        finally:
            self._phase, self.depth, model.in_session = Phase.CLOSED, 0, False
            model.training, model.on_collective = outer

    def abandon(self) -> None:
        """Back to the shards after an error."""
        self._watch(False)
        self.model.failed = True
        self.model.rest()
        self.model.drop_unreduced_gradients()

    @never_compiled
    def enter(self) -> None:
        """A module that holds parameters is about to run."""
        if self.depth == 0 and not self._in_backward:
            if self._phase is Phase.CLOSED:
                self._open_direct_call()
            if self._phase is Phase.OPEN or not self.model.sync_root():
                try:
                    self._gather()
                except BaseException as error:
                    self._close_direct_call(error)
                    raise
        self.depth += 1

    @never_compiled
    def leave(self, error: BaseException | None = None) -> None:
        self.depth = max(self.depth - 1, 0)
        if self.depth == 0:
            self._close_direct_call(error)

    def _open_direct_call(self) -> None:
        self._direct_call = stack = ExitStack()
        insist = partial(self.agreement.insist_outside_steps, self.patience, "called the sharded model outside a step")
        stack.enter_context(self._open(False, insist, keep_graph=torch.is_grad_enabled()))
        stack.enter_context(computing_in(self._dtype, self.device.type))

    def _close_direct_call(self, error: BaseException | None) -> None:
        stack, self._direct_call = self._direct_call, None
        if stack is not None:
            stack.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    @never_compiled
    def _gather(self) -> None:
        self._watch(False)
        self.model.gather_root()
        self._phase = Phase.GATHERED

    def _watch(self, on: bool) -> None:
        if on != self._watching:
            self._watching = on
            for module in self._root_owners:
                watch_parameter_reads(module, self._gather if on else None)

    @property
    def _in_backward(self) -> bool:
        return self.model.in_own_backward or self.model.in_foreign_backward

    def _in_step_code(self) -> bool:
        return self.depth == 0 and not self._in_backward

    def meet(self, activity: str) -> None:
        """Raise promptly, rather than hang, unless every rank has come to do the same."""
        self.serve_others()
        self.agreement.insist_outside_steps(self.patience, activity)

    def begin_evaluation(self) -> None:
        self.evaluating, self.model.reduces_foreign_gradients = True, False
        set_synced_generation(self._root, False)

    def serve_others(self) -> None:
        """Call this before any other collective during evaluation: other ranks may still need this one's shards."""
        if self.evaluating:
            self.agreement.serve_others(finished=False)

    def end_evaluation(self, *, wait: bool = True) -> None:
        if self.evaluating:
            self.evaluating, self.model.reduces_foreign_gradients = False, True
            set_synced_generation(self._root, True)
            if wait:
                self.agreement.serve_others(finished=True)

    def backward(self, loss: Tensor, kwargs: dict[str, Any]) -> AbstractContextManager[None]:
        if isinstance(loss, DTensor) and (spans(loss.device_mesh, "shard") or not spans(loss.device_mesh, "tensor")):
            raise RuntimeError(SHARD_IN_LOSS)
        if (inputs := kwargs.get("inputs")) is not None:
            kwargs["inputs"] = [
                self.model.working_copy(p) for p in ([inputs] if isinstance(inputs, Tensor) else inputs)
            ]
        return self._backward()

    @contextmanager
    def _backward(self) -> Iterator[None]:
        model = self.model
        outer = self._phase, model.training, model.on_collective
        model.training, model.on_collective = True, self.agreement.insist
        try:
            self._gather()
            with model.backward(self.reduce):
                yield
        except BaseException:
            self.abandon()
            raise
        finally:
            phase, model.training, model.on_collective = outer
            self._phase = Phase.CLOSED if phase is Phase.CLOSED else Phase.OPEN

    def reduce_pending(self) -> None:
        if self.model.holds_back_gradients:
            with self.model.backward(reduce=True):
                pass

    def before_update(self) -> None:
        self.agreement.collective_check.note_update()
        self._watch(False)
        if not self.model.at_rest:
            self.model.rest()
        if self._phase is Phase.GATHERED:
            self._phase = Phase.OPEN

    def take_signature(self) -> int:
        collective_check = self.agreement.collective_check
        collective_check.announce("ending its backward pass, at the all-reduce before the update")
        return collective_check.log.last.digest

    def take_unused(self, parameters: Sequence[Tensor]) -> set[Tensor]:
        return self.model.take_unused(parameters)

    def mismatch(self) -> Exception:
        return self.agreement.collective_check.mismatch()
