"""Stopping a run whose ranks have different numbers of training batches, before one waits for another."""

from lightning_mixedprec.compat.lightning import Trainer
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
        if self._may_differ:
            self._agreement.check_last_batch(trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches)
