"""Ranks with different numbers of training batches: streams end with the shortest, and anything else is an error."""

import math

from lightning_mixedprec.compat.lightning import Trainer, rank_zero_warn
from lightning_mixedprec.core.names import some
from lightning_mixedprec.fsdp.rank_agreement import RankAgreement


class BatchCounts:
    """Lives for one `fit`. Where the counts are known and equal, it polls once an epoch."""

    def __init__(self, agreement: RankAgreement) -> None:
        self._agreement = agreement
        self._epoch: object = None
        self._may_differ = False

    def before_batch(self, trainer: Trainer, batch_idx: int) -> None:
        epoch = trainer.current_epoch, id(trainer.train_dataloader)
        if epoch != self._epoch:
            self._epoch, self._may_differ = epoch, self._agreement.counts_may_differ(trainer.num_training_batches)
        if math.isinf(trainer.num_training_batches):
            self._end_with_shortest(trainer, batch_idx)
        elif self._may_differ:
            self._agreement.check_last_batch(trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches)

    def _end_with_shortest(self, trainer: Trainer, batch_idx: int) -> None:
        """Lightning reads a stream one batch ahead, so each rank knows whether this batch is its last."""
        ending = self._agreement.collective_check.poll("starting a batch of a stream", trainer.is_last_batch)
        if any(ending) and not all(ending):
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True
            shortest = some([str(rank) for rank, ends in enumerate(ending) if ends])
            rank_zero_warn(
                f"The training stream of rank {shortest} ends after {batch_idx + 1} batches, so the epoch ends there"
                " on every rank. The rest of the longer streams is skipped."
            )
