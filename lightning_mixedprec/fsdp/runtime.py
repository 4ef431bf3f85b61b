"""The one owner of a step's state: when a sharded model holds working copies, and when its shards.

Note [Steps and direct calls]
    Outside a step method or a direct call the modules hold the shards. Inside one the root group is gathered on first
    use, which is a module call or an attribute read, and each block while it runs. So a step's code that runs before
    its first forward pass, or after `manual_backward`, works on the real parameters.

Note [A user's backward pass]
    A backward pass that the plugin did not start, such as `autograd.grad` for a gradient penalty, may build a graph
    that reads the weights later with no hook to gather them first. So a group that it reaches is held: it stays
    gathered until the plugin's own backward pass has ended.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.distributed.tensor import DTensor

from lightning_mixedprec.compat.autograd import unobserved
from lightning_mixedprec.compat.fsdp2 import labelling_on_demand
from lightning_mixedprec.compat.modules import never_compiled, watch_parameter_reads
from lightning_mixedprec.core.autocast import computing_in
from lightning_mixedprec.distributed.mesh import spans
from lightning_mixedprec.distributed.rank_group import RankGroup
from lightning_mixedprec.fsdp.block import Block
from lightning_mixedprec.fsdp.error_advice import SHARD_IN_LOSS
from lightning_mixedprec.fsdp.own_values import CopyEdits, OwnGradients
from lightning_mixedprec.fsdp.param_group import PlannedGroup, UnusedParameters
from lightning_mixedprec.fsdp.rank_agreement import Flag, RankAgreement
from lightning_mixedprec.fsdp.resident import Resident
from lightning_mixedprec.fsdp.schedule import Resharding
from lightning_mixedprec.fsdp.shard_uses import ShardUses
from lightning_mixedprec.fsdp.sharded_model import ShardedModel
from lightning_mixedprec.fsdp.step_state import Caller, EarlyNorm, Microbatch, Phase, SentTokens, StepState
from lightning_mixedprec.planning.plan import Plan

_TIMEOUT_BETWEEN_RUNS = timedelta(seconds=30)  # for direct calls and reads of shards


class Runtime:
    """The strategy, the plugin and the forward hooks call it. It hands the groups and blocks what they need."""

    def __init__(self, root: nn.Module, plan: Plan, device: torch.device, host_group: Any, resident: bool) -> None:
        self.device, self._dtype, self.timeout = device, plan.forward_dtype, _TIMEOUT_BETWEEN_RUNS
        self.state, self.early_norm, self.unused = StepState(), EarlyNorm(), UnusedParameters()
        self.flags = self.stop, self.buffers_resized, self.has_more = Flag(), Flag(), Flag()
        self.is_evaluating = False  # in a loop of evaluation steps
        self.sent_tokens: SentTokens | None = None  # under expert parallelism
        self._microbatch = Microbatch.LAST_BATCH
        self._direct_call: ExitStack | None = None
        self._watched_modules: set[nn.Module] = set()

        self.model = model = ShardedModel(root, plan, self.state)
        self.agreement = RankAgreement(model, host_group, device)
        self.schedule = (Resident if resident else Resharding)(model, self.state, self.agreement)
        self.blocks = {path: Block(module, self.schedule, in_list) for path, (module, in_list) in model.blocks.items()}
        self.own_gradients = OwnGradients(model.params, device)
        self.copy_edits = CopyEdits(model.params, RankGroup(host_group), device)
        self._shard_uses = ShardUses(model.params, self.state, self._gather_for_use, self.own_gradients)
        self._root_owners = model.root_owners
        self.private_group = self.agreement.collective_check.private_group
        for group in model.groups:
            group.schedule, group.early_norm, group.unused = self.schedule, self.early_norm, self.unused
            group.announce, group.note_backward = self._announce, self._note_backward
            if self.private_group is not None:
                group.move_to(self.private_group)

    def begin_run(self, timeout: timedelta | None) -> None:
        self.timeout = timeout or self.timeout

    def end_run(self) -> None:
        self.end_evaluation(wait=False)
        self.agreement.forget_gathers()
        self._drop_kept_copies()

    @contextmanager
    def _in_phase(self, phase: Phase) -> Iterator[None]:
        outer, self.state.phase = self.state.phase, phase
        try:
            yield
        finally:
            self.state.phase = outer

    # Steps and direct calls. See Note [Steps and direct calls].

    @contextmanager
    def step(self, *, training: bool, gather_first: bool) -> Iterator[None]:
        with self._used_by(Caller.TRAINING_STEP if training else Caller.EVALUATION_STEP, keep_graph=training):
            self.schedule.begin_step()
            if gather_first:
                self._begin_forward()
            else:
                self._watch_root_reads(True)
            yield
            self.own_gradients.cut_weights()

    @contextmanager
    def _used_by(self, caller: Caller, keep_graph: bool) -> Iterator[None]:
        if not self.model.is_sharded:
            self._reshard()
        outer, self.state.caller, self.state.phase = self.state.caller, caller, Phase.BEFORE_FORWARD
        self.schedule.begin_call()
        unsynced = self.schedule.ranks_may_differ and caller is Caller.TRAINING_STEP
        if unsynced:
            self.model.set_synced_generation(False)
        try:
            self._shard_uses.watch(True)
            with self._shard_uses.watch_transforms(), self._shard_uses.watch_functions(), labelling_on_demand():
                yield
            self._watch_root_reads(False)
            self._shard_uses.watch(False)
            if keep_graph:
                self.model.register_shards()
            else:
                self._reshard()
        except BaseException:
            self._recover()
            raise
        finally:
            self.state.caller, self.state.phase, self.state.depth = outer, Phase.IDLE, 0
            self._resume_watching()
            if unsynced:
                self.model.set_synced_generation(True)

    def _resume_watching(self) -> None:
        """Between steps, an edit must show that the resident copies are stale."""
        self._shard_uses.watch(self.state.caller is not Caller.NONE or self.schedule.keeps_copies)

    def _reshard(self) -> None:
        self.state.held.clear()
        with unobserved():
            self.model.reset()
            self._put_copies_away()

    def _put_copies_away(self) -> None:
        if self.schedule.keeps_copies:
            self.model.register_shards()
        else:
            self.model.free_copies()

    def _drop_kept_copies(self) -> None:
        if self.schedule.keeps_copies:
            self.schedule.keep_copies(False)
            self._resume_watching()
            self._reshard()

    def _recover(self) -> None:
        """Back to the shards after an error."""
        self._watch_root_reads(False)
        with self._in_phase(Phase.FAILED):
            self._reshard()
        self.model.drop_unreduced_gradients()

    @never_compiled
    def enter(self) -> None:
        """A module that holds parameters is about to run."""
        if self.state.in_step_code:
            if self.state.phase is Phase.IDLE:
                self._begin_direct_call()
            has_begun = self.state.phase is Phase.FORWARD and not self._watched_modules
            with unobserved():
                gathered = has_begun and self.model.register_root_copies()
            if not gathered:
                try:
                    self._begin_forward()
                except BaseException as error:
                    self._end_direct_call(error)
                    raise
        self.state.depth += 1

    @never_compiled
    def leave(self, error: BaseException | None = None) -> None:
        self.state.depth = max(self.state.depth - 1, 0)
        if self.state.depth == 0:
            self._end_direct_call(error)

    def _begin_direct_call(self) -> None:
        self._direct_call = stack = ExitStack()
        stack.enter_context(self._used_by(Caller.DIRECT_CALL, keep_graph=torch.is_grad_enabled()))
        stack.enter_context(computing_in(self._dtype, self.device.type))

    def _end_direct_call(self, error: BaseException | None) -> None:
        stack, self._direct_call = self._direct_call, None
        if stack is not None:
            stack.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    @never_compiled
    def _begin_forward(self) -> None:
        self._watch_root_reads(False)
        self.schedule.gather_ahead()
        self.model.edits.note_versions()
        self.model.gather_root()
        self.state.phase = Phase.FORWARD

    def _gather_for_use(self, group: PlannedGroup) -> None:
        """See Note [Gather on use]."""
        if self.state.phase is Phase.BEFORE_FORWARD:
            watching = bool(self._watched_modules)
            self._begin_forward()
            if self.state.in_step_code:  # a loop over `parameters()` that began with shards goes on with them
                with unobserved():
                    self.model.register_shards()
                self._watch_root_reads(watching)
        with unobserved():
            self.schedule.gather_for_use(group)

    def _watch_root_reads(self, on: bool) -> None:
        if on != bool(self._watched_modules):
            self._watched_modules = self._root_owners if on else set()
            for module in self._root_owners:
                watch_parameter_reads(module, self._begin_forward if on else None)

    # Collectives.

    def _announce(self, group: PlannedGroup, reducing: bool) -> None:
        """Comes before each gather and reduction."""
        activity = group.describe(reducing)
        if self.state.caller is Caller.NONE or self.state.phase in (Phase.BACKWARD, Phase.FINALIZING):
            self.agreement.collective_check.announce(activity, group.is_private)
        elif self.is_evaluating:
            self.schedule.announce_in_evaluation(group, activity)
        elif self.state.caller is Caller.DIRECT_CALL:
            self.agreement.require_all_ranks(self.timeout, "called the sharded model outside a step", activity)
        else:
            self.agreement.collective_check.announce(activity, group.is_private)

    def require_all_ranks(self, activity: str) -> None:
        """Raise promptly, rather than hang, unless every rank has come to do the same."""
        self.gather_for_others()
        self.agreement.require_all_ranks(self.timeout, activity)

    # Evaluation.

    def begin_evaluation(self) -> None:
        self.is_evaluating = True
        self.model.set_synced_generation(False)
        self.gather_for_evaluation()

    def gather_for_evaluation(self) -> None:
        """Every rank calls this, even one with no batches: at the start, and again once the start hooks have run."""
        if self.is_evaluating:
            self.schedule.keep_copies(True)
            self.schedule.gather_ahead()
            self._resume_watching()

    def gather_for_others(self) -> None:
        """Call this before any other collective during evaluation: other ranks may still need this one's shards."""
        if self.is_evaluating:
            self.schedule.gather_for_others(finished=False)

    def end_evaluation(self, *, wait: bool = True) -> None:
        if self.is_evaluating:
            self.is_evaluating = False
            self.model.set_synced_generation(True)
            self._drop_kept_copies()
            if wait:
                self.schedule.gather_for_others(finished=True)
                self.agree_on_edits("ending an evaluation")

    def agree_on_edits(self, activity: str) -> None:
        """Where no update follows. See Note [Edits by some ranks]."""
        if len(set(self.agreement.collective_check.poll(activity, self.copy_edits.signature))) > 1:
            self.copy_edits.share()
        self.copy_edits.edited.clear()

    # Backward passes.

    @contextmanager
    def accumulating(self, *, reduce: bool, first: bool) -> Iterator[None]:
        """Surrounds each micro-batch of a window but the last."""
        if first and not reduce:
            self.model.drop_unreduced_gradients()
        self._microbatch = Microbatch.REDUCING if reduce else Microbatch.HOLDING_BACK
        try:
            yield
        finally:
            self._microbatch = Microbatch.LAST_BATCH

    @property
    def is_accumulating(self) -> bool:
        return self._microbatch is not Microbatch.LAST_BATCH

    @property
    def holds_back(self) -> bool:
        """Whether a backward pass now would leave its gradients unreduced."""
        return self._microbatch is Microbatch.HOLDING_BACK

    def backward(self, loss: Tensor, kwargs: dict[str, Any]) -> AbstractContextManager[None]:
        """Surrounds the plugin's backward pass, after which the shards hold their gradients."""
        if isinstance(loss, DTensor) and (spans(loss.device_mesh, "shard") or not spans(loss.device_mesh, "tensor")):
            raise RuntimeError(SHARD_IN_LOSS)
        if (inputs := kwargs.get("inputs")) is not None:
            inputs = [inputs] if isinstance(inputs, Tensor) else inputs
            kwargs["inputs"] = [self.model.working_copy(p) for p in inputs]
        return self._backward(loss)

    @contextmanager
    def _backward(self, loss: Tensor) -> Iterator[None]:
        self.state.phase = Phase.BACKWARD
        try:
            self._watch_root_reads(False)
            self._shard_uses.watch(False)
            self.model.refuse_shards_in_graph(loss)
            self.schedule.keep_copies(self._microbatch is not Microbatch.LAST_BATCH)
            self.schedule.gather_ahead()
            self.model.gather_root()
            with labelling_on_demand():
                self._begin_backward(loss)
                yield
                self._end_backward()
        except BaseException:
            self._recover()
            raise
        finally:
            self.state.phase = Phase.IDLE if self.state.caller is Caller.NONE else Phase.BEFORE_FORWARD
            self._resume_watching()

    def _begin_backward(self, loss: Tensor | None) -> None:
        """With no `loss`, there are only gradients to reduce."""
        self.model.begin_backward(reduce=loss is None or self._microbatch is not Microbatch.HOLDING_BACK)
        self.schedule.begin_backward(loss)

    def _end_backward(self) -> None:
        self.state.held.clear()
        self._finalize(frees=not self.schedule.keeps_copies)
        self._put_copies_away()

    def _finalize(self, frees: bool) -> None:
        with self._in_phase(Phase.FINALIZING), unobserved():
            self.schedule.finish_reductions(frees)
            self.model.finalize_backward()
            self.unused.after_backward()

    def _note_backward(self) -> None:
        """Some backward pass has reached the model. See Note [A user's backward pass]."""
        if not self.state.in_backward:
            Variable._execution_engine.queue_callback(partial(self._end_user_backward, self.state.phase))
            self.state.phase = Phase.USER_BACKWARD

    def _end_user_backward(self, outer: Phase) -> None:
        """A plain `loss.backward()` leaves gradients on the working copies, where `zero_grad` would miss them."""
        model = self.model
        try:
            if model.holds_gradients and self.is_evaluating:
                model.drop_unreduced_gradients()
            elif model.holds_gradients:
                self.state.held.update(group for group in model.groups if group.is_unsharded)
                self.schedule.begin_reductions()
                self._finalize(frees=False)
            if self.state.caller is Caller.NONE:
                model.reset_training_state()
                model.register_shards()
        finally:
            self.state.phase = outer

    # The update.

    def reduce_pending(self) -> None:
        """Reduce any gradients that were being held back until the end of the accumulation window."""
        self.own_gradients.take_back()
        if self.model.holds_back_gradients:
            with self._in_phase(Phase.BACKWARD):
                self._begin_backward(None)
                self._end_backward()

    def before_update(self) -> None:
        """Drop the working copies, which an update would leave stale."""
        self.agreement.collective_check.note_update()
        self._watch_root_reads(False)
        self._shard_uses.watch(False)
        self.schedule.keep_copies(False)
        if not self.model.is_sharded:
            self._reshard()
        self.own_gradients.cut_weights()
        if self.state.phase is Phase.FORWARD:
            self.state.phase = Phase.BEFORE_FORWARD

    def after_update(self) -> None:
        """Under manual optimization the step goes on."""
        self._resume_watching()

    def take_signature(self, parameters: Sequence[Tensor]) -> int:
        """A hash of the collectives that this rank has started, and of what it is about to update."""
        first = self.model.name_of(parameters[0]) if parameters else "none"
        activity = f"past its backward pass, at the all-reduce for {len(parameters)} parameters (the first: {first})"
        self.agreement.collective_check.announce(activity, private=True)
        return self.agreement.collective_check.log.last.digest

    def take_unused(self, parameters: Sequence[Tensor]) -> set[Tensor]:
        """Those whose gradient exists only because this rank had to join a reduction."""
        return self.unused.take(parameters)

    def mismatch(self) -> Exception:
        """The error for ranks whose signatures differ."""
        return self.agreement.collective_check.mismatch()

    def replaying(self) -> AbstractContextManager[None]:
        """Surrounds a second run of a batch. The next update hears nothing of the parameters that it left unused."""
        return self.unused.preserved()

    def release(self, whole: Any) -> None:
        """Undo `fully_shard`, putting `whole(shard)` in the place of each shard."""
        self._drop_kept_copies()
        self._reshard()
        self.model.release(whole)
