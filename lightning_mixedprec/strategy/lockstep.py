"""Keeping ranks in step where their work can differ.

Note [Polls]
    A gather is a collective that says nothing of which group it is for, so ranks that run different modules would
    swap halves of different layers, or hang. In a poll each rank names its next collective first. During evaluation
    a rank then serves the gathers that others need, so batch counts and generation lengths may differ. In training a
    difference is an error. Polls cost a host round trip, so training has them only in its first steps; later the
    signature in the step's all-reduce takes over.
"""

import math
from collections import defaultdict
from datetime import timedelta
from enum import IntEnum

import torch
import torch.distributed as dist

from lightning_mixedprec._private.fsdp import ShardedModel
from lightning_mixedprec.planning.names import some

# Gloo's latency grows with the number of ranks, and NCCL's with its logarithm.
_LARGEST_HOST_POLL = 32

DIVERGED_ADVICE = (
    "Every rank must run the same blocks in the same order, because a block's weights are gathered from all of them. "
    "No update was made from this step.\nMake the choice the same on all ranks, or leave the modules that only some "
    "ranks run out of FSDP2Strategy(blocks=...); blocks=[] puts everything in the root group, where ranks may differ."
)


class Word(IntEnum):
    """What a rank says in a poll when it is not naming a collective."""

    ENDED_BACKWARD = -1
    ENDED_STEP = -2
    WAITING = -3
    FINISHED = -4
    MORE_BATCHES = -5
    LAST_BATCH = -6
    MEETING = -7


class Lockstep:
    def __init__(self, model: ShardedModel, side_group: dist.ProcessGroup, device: torch.device) -> None:
        self._model = model
        world = side_group.size()
        on_host = world <= _LARGEST_HOST_POLL or device.type == "cpu"
        self._group, device = (side_group, torch.device("cpu")) if on_host else (dist.group.WORLD, device)
        self._mine = torch.zeros(1, dtype=torch.int64, device=device)
        self._all = torch.zeros(world, dtype=torch.int64, device=device)

    def poll(self, word: int, patience: timedelta | None = None) -> list[int]:
        work = dist.all_gather(list(self._all.split(1)), self._mine.fill_(word), self._group, async_op=True)
        work.wait() if patience is None else work.wait(patience)
        return self._all.cpu().numpy().tolist()

    def insist(self, word: int) -> None:
        """Raise on every rank unless all say the same."""
        if len(set(words := self.poll(word))) > 1:
            raise RuntimeError(f"The ranks ran different parts of the model: {self._report(words)}. {DIVERGED_ADVICE}")

    def insist_outside_steps(self, patience: timedelta, activity: str, word: int) -> None:
        try:
            cause = None if len(set(words := self.poll(word, patience))) == 1 else self._report(words)
        except RuntimeError:
            cause = f"the others did not join within {patience.total_seconds():g} s"
        if cause:
            raise RuntimeError(
                f"Rank {dist.get_rank()} {activity}, but {cause}. That gathers "
                "weights from every rank.\nCall it on all ranks and use the result on one, or run the model in "
                "validation_step, where ranks may differ. If the others are only slow, set FSDP2Strategy(timeout=...)."
            )

    def counts_may_differ(self, batches: float) -> bool:
        # Below every other word, so that a rank which is polling for something else sees no collective in it.
        words = set(self.poll(min(Word) - 1 - (0 if math.isinf(batches) else int(batches))))
        return len(words) > 1 or math.isinf(batches)

    def insist_on_batch(self, is_last: bool) -> None:
        words = self.poll(Word.LAST_BATCH if is_last else Word.MORE_BATCHES)
        if len(set(words)) > 1:
            raise RuntimeError(
                f"The ranks have different numbers of training batches: {self._report(words)}. Every step needs all "
                "ranks.\nGive each rank the same number, or set Trainer(limit_train_batches=...) to the smallest."
            )

    def take_turn(self, code: int) -> None:
        """Serve other ranks until it is the turn of this rank's gather."""
        while (chosen := self._choose(self.poll(code))) != code:
            self._model.serve(chosen)

    def serve_others(self, finished: bool) -> None:
        """Serve other ranks until none needs a gather or, if this one has `finished`, until all have."""
        while True:
            words = self.poll(Word.FINISHED if finished else Word.WAITING)
            if max(words) >= 0:
                self._model.serve(self._choose(words))
            elif not finished or set(words) == {Word.FINISHED}:
                return

    @staticmethod
    def _choose(words: list[int]) -> int:
        # The earliest group first, which lets a rank that is behind catch up.
        return min(word for word in words if word >= 0)

    def _report(self, words: list[int]) -> str:
        ranks: defaultdict[int, list[str]] = defaultdict(list)
        for rank, word in enumerate(words):
            ranks[word].append(str(rank))
        return "; ".join(f"rank {some(who)} {self._describe(word)}" for word, who in ranks.items())

    def _describe(self, word: int) -> str:
        states: dict[int, str] = {
            Word.ENDED_BACKWARD: "had ended its backward pass",
            Word.ENDED_STEP: "had ended training_step",
            Word.MORE_BATCHES: "had more batches",
            Word.LAST_BATCH: "was at its last batch",
        }
        return f"was {self._model.describe(word)}" if word >= 0 else states.get(word, "was elsewhere")
