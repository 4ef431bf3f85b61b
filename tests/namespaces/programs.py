"""A user's module and Trainer, on `pytorch_lightning`."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning_utilities.core import rank_zero

from lightning_mixedprec.compat.patch import Patch
from tests.ranks import placement
from tests.training import Net, batches, loader, sgd

# Either import takes over the logger on which other tests listen.
with Patch(rank_zero, "log", rank_zero.log):
    import pytorch_lightning as pl

    import lightning_mixedprec.pytorch_lightning as twin

__all__ = ["pl", "twin"]

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Regression:
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = Net()

    def training_step(self, batch, index):
        return F.mse_loss(self.model(batch[0]), batch[1])

    def train_dataloader(self):
        return loader(batches(3))

    def configure_optimizers(self):
        return sgd(self.parameters())


class OldRegression(Regression, pl.LightningModule):
    pass


class NewRegression(Regression, L.LightningModule):
    pass


class BuiltLate(pl.LightningModule):
    def configure_model(self):
        self.late = torch.nn.Linear(3, 3)

    def configure_optimizers(self):
        return sgd(self.parameters())


def trainer_of(namespace, **options):
    return namespace.Trainer(**{**placement(), **QUIET, "max_epochs": 1, **options})
