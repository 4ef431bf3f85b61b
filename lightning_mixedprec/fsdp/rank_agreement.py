"""Keeping ranks in step where their work can differ. See Note [Polls].

During evaluation each rank names its next gathers in a poll, and joins those that others need, so batch counts and
generation lengths may differ. It names as many groups in a row as it ran the last time, so a pass through the blocks
takes one poll. If it then goes another way, it first makes the gathers that were agreed. In training a difference is
an error. Resident mode needs none of this.
"""

import math
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_mixedprec.core.names import some
from lightning_mixedprec.distributed.collective_check import CollectiveCheck
from lightning_mixedprec.distributed.collective_log import OutOfStepError
from lightning_mixedprec.fsdp.param_group import PlannedGroup
from lightning_mixedprec.fsdp.sharded_model import ShardedModel

# What a rank says during evaluation when it needs no gather.
_WAITING, _FINISHED = -1, -2
_RUN = 2**20  # otherwise it says its first group times this, plus the number of groups


class RankAgreement:
    def __init__(self, model: ShardedModel, host_group: dist.ProcessGroup, device: torch.device) -> None:
        self._model, self.collective_check = model, CollectiveCheck.of(host_group, device)
        self._agreed: deque[int] = deque()  # the groups that all ranks gather next
        self._followed: set[int] = set()  # the groups after which this rank last needed the next
        self._last = _FINISHED

    def require_all_ranks(self, timeout: timedelta, activity: str, doing: str = "gathering a weight") -> None:
        try:
            self.collective_check.poll(f"{doing} outside a step", timeout=timeout)
        except OutOfStepError as error:
            raise OutOfStepError(
                f"Rank {dist.get_rank()} {activity}, but the others did not join. That gathers weights from every "
                "rank.\nCall it on all ranks and use the result on one, or run the model in validation_step, where "
                f"ranks may differ.\n{error}"
            ) from error.__cause__

    def counts_may_differ(self, batches: float) -> bool:
        counts = self.collective_check.poll("starting an epoch", 0 if math.isinf(batches) else int(batches))
        return len(set(counts)) > 1 or math.isinf(batches)

    def check_last_batch(self, is_last: bool) -> None:
        values = self.collective_check.poll("starting a training batch", is_last)
        if len(set(values)) > 1:
            last, more = (some([str(rank) for rank, value in enumerate(values) if value == said]) for said in (1, 0))
            raise RuntimeError(
                f"The ranks have different numbers of training batches: rank {last} was at its last batch; rank "
                f"{more} had more batches. Every step needs all ranks.\nGive each rank the same number, or set "
                "Trainer(limit_train_batches=...) to the smallest."
            )

    def wait_for_turn(self, group: PlannedGroup) -> None:
        """Join the gathers of other ranks until it is the turn of this one."""
        (self._followed.add if group.index == self._last + 1 else self._followed.discard)(self._last)
        self._last = group.index
        while not self._agreed or self._agreed[0] != group.index:
            if self._agreed:
                self._model.groups[self._agreed.popleft()].gather_for_others()
            else:
                self._poll(group.index * _RUN + self._run_from(group.index))
        self._agreed.popleft()

    def _run_from(self, index: int) -> int:
        groups, length = self._model.groups, 1
        # Gloo aborts if a collective of the user's meets a gather, so there only private ones go without a poll.
        while index + length - 1 in self._followed and length < _RUN - 1:
            if self.collective_check.private_group is not None and not groups[index + length].is_private:
                break
            length += 1
        return length

    def gather_for_others(self, finished: bool) -> None:
        """Join the gathers of other ranks until none needs one or, if this one has `finished`, until all have."""
        while True:
            while self._agreed:
                self._model.groups[self._agreed.popleft()].gather_for_others()
            values = self._poll(_FINISHED if finished else _WAITING)
            if not self._agreed and (not finished or set(values) == {_FINISHED}):
                return

    def forget_gathers(self) -> None:
        """After an error."""
        self._agreed.clear()

    def _poll(self, value: int) -> list[int]:
        values = self.collective_check.poll("evaluating", value)
        if runs := [divmod(value, _RUN) for value in values if value >= 0]:
            # The earliest group first, and only up to the next rank's, which lets one that is behind catch up.
            first = min(runs)[0]
            self._agreed.extend(
                range(first, min(start + length if start == first else start for start, length in runs))
            )
        return values


def require_all_ranks_without_model(host_group: Any, device: torch.device, timeout: timedelta) -> Callable[[str], None]:
    """As `Runtime.require_all_ranks`, but it keeps no model alive."""
    agreement = RankAgreement(None, host_group, device)  # type: ignore[arg-type]
    return partial(agreement.require_all_ranks, timeout)


class Flag:
    """Something that one rank knows, which the others learn of in the step's all-reduce."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.raised = False  # on this rank
        self.on_agreement: Callable[[], None] = lambda: None
