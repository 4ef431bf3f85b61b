"""`reshard_after_forward=False`: one whole working copy, and collectives that do not depend on what a rank runs.

Note [Resident mode]
    All groups are gathered together, before any of the step's own collectives, and again only after an update or an
    edit. The copying runs beside the forward pass, and a block waits for its own part. Every trainable group is
    reduced, with zeros where a rank did not use it, in an order that rank 0 sets in the first backward pass. A group's
    turn comes once its gradients have arrived and autograd has passed the node at which the step first used it. After
    that no node reads its weights, so the window's last backward pass frees them.
"""

import math
from collections import Counter, deque

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_mixedprec.compat.autograd import (
    in_custom_function,
    next_node_number,
    running_pass_and_node,
    unobserved,
    will_get_gradient,
)
from lightning_mixedprec.fsdp.param_group import PlannedGroup
from lightning_mixedprec.fsdp.rank_agreement import RankAgreement
from lightning_mixedprec.fsdp.schedule import Schedule
from lightning_mixedprec.fsdp.sharded_model import ShardedModel
from lightning_mixedprec.fsdp.step_state import Phase, StepState


class Resident(Schedule):
    """See Note [Resident mode]."""

    ranks_may_differ = True

    def __init__(self, model: ShardedModel, state: StepState, agreement: RankAgreement) -> None:
        super().__init__(model, state, agreement)
        self._order = list(self._model.groups)  # of the gathers; the reductions go backwards
        self._order_agreed = False
        self._first_use: dict[PlannedGroup, float] = {}
        self._ran: dict[PlannedGroup, None] = {}
        self._recomputations: Counter[PlannedGroup] = Counter()  # that reentrant checkpointing has yet to make
        # Of the backward pass that is running.
        self._arrived: set[int] = set()  # the ids of working copies that have their gradient, or will get none
        self._to_reduce: deque[PlannedGroup] = deque()
        self._to_free: list[PlannedGroup] = []
        self._frees = False
        self._outer_pass: int | None = None
        for group in self._order:
            group.shares_memory = dist.get_world_size() == 1

    def gather_ahead(self) -> None:
        """Whatever is missing or stale."""
        with unobserved():
            if groups := [group for group in self._order if not group.is_unsharded or group.is_stale]:
                self._gather(groups)
            for group in self._order:
                group.watch_gradients()

    def _gather(self, groups: list[PlannedGroup]) -> None:
        for group in groups:
            group.free()
            group.allocate()
        self._model.edits.wait()
        PlannedGroup._prefetch_unshard(groups[0], "forward")
        for group, following in zip(groups, [*groups[1:], None], strict=True):
            if following is not None:
                PlannedGroup._prefetch_unshard(following, "forward")
            group.copy_out_in_background()

    def begin_step(self) -> None:
        self._first_use.clear()
        self._recomputations.clear()
        self.gather_ahead()

    def keep_copies(self, wanted: bool) -> None:
        self.keeps_copies = wanted

    def stays_gathered(self, group: PlannedGroup) -> bool:
        return True

    def announce_in_evaluation(self, group: PlannedGroup, activity: str) -> None:
        self._agreement.collective_check.announce(activity, group.is_private)

    def before_block(self, groups: list[PlannedGroup], in_list: str | None) -> None:
        if self._state.phase is Phase.BACKWARD:
            self._note_recomputation(groups)
        else:
            self._use(groups)

    def gather_for_use(self, group: PlannedGroup) -> None:
        self._use([group])
        group.wait_for_copy_out()

    def _use(self, groups: list[PlannedGroup]) -> None:
        if any(not group.is_unsharded or group.is_stale for group in groups):
            self.gather_ahead()
        for group in groups:
            self._note_use(group)

    def _note_use(self, group: PlannedGroup) -> None:
        if not self._order_agreed:
            self._ran[group] = None
        if in_custom_function():
            self._recomputations[group] += 1
        elif torch.is_grad_enabled():
            self._first_use.setdefault(group, next_node_number())

    def _note_recomputation(self, groups: list[PlannedGroup]) -> None:
        if (number := self._outer_node()) is None:
            return
        for group in groups:
            self._recomputations[group] -= 1
            self._first_use[group] = min(self._first_use.get(group, number), number)
        self._advance(number + 1)

    def begin_backward(self, loss: Tensor | None) -> None:
        if not self._order_agreed:
            self._agree_on_order()
        self._arrived.clear()
        self._outer_pass, self._frees = None, not self.keeps_copies
        self.begin_reductions()

    def begin_reductions(self) -> None:
        trainable = {group: any(p.sharded_param.requires_grad for p in group.fsdp_params) for group in self._order}
        self._to_reduce = deque(group for group in reversed(self._order) if trainable[group])
        self._to_free = [group for group in self._order if not trainable[group]]

    def _agree_on_order(self) -> None:
        # Groups that did not run are reduced late, where they hold up no other when they do run.
        ran = [group for group in self._ran if group.path]
        mine = [group.index for group in (*(group for group in self._order if group not in ran), *ran)]
        agreed = self._agreement.collective_check.broadcast("agreeing on the order of reductions", mine)
        self._order, self._order_agreed = [self._model.groups[index] for index in agreed], True

    def note_gradient(self, group: PlannedGroup, copy: Tensor) -> None:
        if self._state.phase is Phase.BACKWARD:
            self._arrived.add(id(copy))

    def after_backward_of(self, group: PlannedGroup) -> None:
        if self._state.phase is Phase.BACKWARD:
            group.mark_backward_done()
            if (number := self._outer_node()) is not None:
                self._advance(number)

    def _outer_node(self) -> int | None:
        """None in a nested backward pass, whose nodes another thread may have numbered."""
        if (running := running_pass_and_node()) is None:
            return None
        if self._outer_pass is None:
            self._outer_pass = running[0]
        return running[1] if running[0] == self._outer_pass else None

    def _advance(self, passed: int) -> None:
        """Every node from the number `passed` upwards has run, or never will."""

        def is_done(group: PlannedGroup) -> bool:
            if not group.path or self._recomputations[group] > 0 or group in self._state.held:
                return False
            return self._first_use.get(group, math.inf) >= passed and not self._awaits_gradient(group)

        while self._to_free and self._frees and is_done(self._to_free[-1]):
            self._to_free.pop().free()
        while self._to_reduce and is_done(self._to_reduce[0]):
            group = self._to_reduce.popleft()
            if self._frees:
                group.free()
            group.reduce(even_if_unused=True)

    def _awaits_gradient(self, group: PlannedGroup) -> bool:
        for copy in [p._unsharded_param for p in group.fsdp_params if p.has_copy]:
            if id(copy) not in self._arrived:
                if will_get_gradient(copy):
                    return True
                self._arrived.add(id(copy))
        return False

    def finish_reductions(self, frees: bool) -> None:
        reduced = [group for group in reversed(self._order) if group not in self._to_reduce]
        while self._to_reduce:
            group = self._to_reduce.popleft()
            if frees:
                group.free()
            group.reduce(even_if_unused=True)
        for group in reduced:
            if group.holds_gradients:  # from a nested backward pass that nothing had announced
                group.reduce()
