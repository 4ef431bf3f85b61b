"""When groups are gathered, freed and reduced. `Resharding` is the default, and `Resident` the other way.

Note [Hooking other ways out of a block]
    A key-value cache, a loss kept in an attribute or a forward hook all carry tensors out of a block, where FSDP2 has
    put no hook to gather it for the backward pass. So the graph is walked, and the first node that it will run of each
    call gets one. Usually that is the call's last node, and a walk down the residual stream has soon met them all.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from lightning_mixedprec.compat.autograd import earliest_first
from lightning_mixedprec.core.containers import Replacements
from lightning_mixedprec.fsdp.param_group import PlannedGroup
from lightning_mixedprec.fsdp.rank_agreement import RankAgreement
from lightning_mixedprec.fsdp.sharded_model import ShardedModel
from lightning_mixedprec.fsdp.step_state import Phase, StepState


@dataclass
class BlockCall:
    """The autograd nodes that a call made are those numbered from `start` up to `end`."""

    before_backward: Callable[..., None]
    start: int
    end: int = 0
    outputs: set[int] = field(default_factory=set)
    transformed: bool = False
    replaced: Replacements = field(default_factory=list)


class Schedule(ABC):
    """What is not abstract does nothing, unless a schedule has something to do there."""

    ranks_may_differ: bool  # in the blocks that they run in training
    keeps_copies = False  # from one step to the next

    def __init__(self, model: ShardedModel, state: StepState, agreement: RankAgreement) -> None:
        self._model, self._state, self._agreement = model, state, agreement

    # Forward passes.

    def begin_call(self) -> None:  # noqa: B027
        """A step or a direct call begins."""

    def begin_step(self) -> None:  # noqa: B027
        pass

    def gather_ahead(self) -> None:  # noqa: B027
        """Whatever is gathered before it is asked for."""

    def keep_copies(self, wanted: bool) -> None:  # noqa: B027
        """`wanted`: no update comes before the next step."""

    @abstractmethod
    def before_block(self, groups: list[PlannedGroup], in_list: str | None) -> None: ...

    def after_block(self, call: BlockCall) -> None:  # noqa: B027
        pass

    @abstractmethod
    def gather_for_use(self, group: PlannedGroup) -> None:
        """Outside its block. It stays gathered until the backward pass has ended."""

    @abstractmethod
    def stays_gathered(self, group: PlannedGroup) -> bool: ...

    # Evaluation.

    @abstractmethod
    def announce_in_evaluation(self, group: PlannedGroup, activity: str) -> None: ...

    def gather_for_others(self, finished: bool) -> None:  # noqa: B027
        pass

    # Backward passes.

    @abstractmethod
    def begin_backward(self, loss: Tensor | None) -> None:
        """The plugin's. With no `loss`, there are only gradients to reduce."""

    def note_gradient(self, group: PlannedGroup, copy: Tensor) -> None:  # noqa: B027
        pass

    @abstractmethod
    def after_backward_of(self, group: PlannedGroup) -> None:
        """FSDP2 would reduce it now."""

    def begin_reductions(self) -> None:  # noqa: B027
        pass

    def finish_reductions(self, frees: bool) -> None:  # noqa: B027
        pass


class Resharding(Schedule):
    """A block is gathered each time that it runs, and reduced when its backward pass ends."""

    ranks_may_differ = False

    def __init__(self, model: ShardedModel, state: StepState, agreement: RankAgreement) -> None:
        super().__init__(model, state, agreement)
        self._calls: list[BlockCall] = []

    def begin_call(self) -> None:
        self._calls.clear()

    def before_block(self, groups: list[PlannedGroup], in_list: str | None) -> None:
        if not self._state.in_backward:
            self._model.edits.before_forward(groups, in_list)

    def after_block(self, call: BlockCall) -> None:
        if call.end > call.start and not self._state.in_backward:
            self._calls.append(call)

    def gather_for_use(self, group: PlannedGroup) -> None:
        if not group.is_unsharded or group.is_stale:
            group.discard_prefetch()
            group.free()
            self._model.edits.wait()
            group.gather()
            group.register_shards()
        self._state.held.add(group)
        group.watch_gradients()

    def stays_gathered(self, group: PlannedGroup) -> bool:
        return group in self._state.held

    def announce_in_evaluation(self, group: PlannedGroup, activity: str) -> None:
        self._agreement.wait_for_turn(group)

    def gather_for_others(self, finished: bool) -> None:
        self._agreement.gather_for_others(finished)

    def begin_backward(self, loss: Tensor | None) -> None:
        """See Note [Hooking other ways out of a block]."""
        if loss is None or not self._calls:
            return
        nodes, last_nodes = {}, {call.end - 1 for call in self._calls}
        for number, node in earliest_first(loss):
            nodes[number] = node
            last_nodes.discard(number)
            if not last_nodes:
                break
        numbers = sorted(nodes)
        for call in self._calls:
            reached = bisect_left(numbers, call.end)
            first = numbers[reached - 1] if reached else -1
            if first >= call.start and first not in call.outputs:
                nodes[first].register_prehook(call.before_backward)
                call.outputs.add(first)

    def after_backward_of(self, group: PlannedGroup) -> None:
        phase = self._state.phase
        if phase is Phase.FINALIZING or (phase is Phase.BACKWARD and group not in self._state.held):
            group.reduce()
