"""lightly's modules: SimCLR with a kNN validation that calls the backbone from a hook, and a linear probe."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from projects.common import TRAINER, is_sharded, outcome


def images():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(32) % 2
    pixels = torch.randn(32, 3, 8, 8, generator=generator) + labels.view(-1, 1, 1, 1)
    return DataLoader(TensorDataset(pixels, labels, torch.arange(32)), batch_size=8)


def backbone():
    stages = [nn.Sequential(nn.Conv2d(width, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()) for width in (3, 8)]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1))


def trainer_with(strategy, monitor, mode):
    import pytorch_lightning as pl

    import lightning_mixedprec.pytorch_lightning  # noqa: F401

    checkpoint = pl.callbacks.ModelCheckpoint("checkpoints", monitor=monitor, mode=mode)
    return pl.Trainer(strategy=strategy, max_epochs=3, callbacks=checkpoint, logger=False, **TRAINER)


def simclr(strategy):
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.utils.benchmarking import BenchmarkModule
    from lightly.utils.lars import LARS

    class SimCLR(BenchmarkModule):
        def __init__(self):
            super().__init__(images(), num_classes=2, knn_k=3)
            self.backbone, self.head = backbone(), SimCLRProjectionHead(8, 8, 4)
            self.criterion = NTXentLoss(gather_distributed=True)

        def training_step(self, batch, index):
            views = [self.head(self.backbone(view).flatten(1)) for view in (batch[0], batch[0].flip(-1))]
            return self.criterion(*views)

        def predict_step(self, batch, index):
            return self.backbone(batch[0]).flatten(1)

        def configure_optimizers(self):
            return LARS(self.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)

    torch.manual_seed(0)
    trainer = trainer_with(strategy, "kNN_accuracy", "max")
    trainer.fit(module := SimCLR(), images(), images())
    return outcome(is_sharded(module), module, torch.cat(trainer.predict(module, images(), ckpt_path="best")))


def linear_probe(strategy):
    from lightly.utils.benchmarking import LinearClassifier

    torch.manual_seed(0)
    module = LinearClassifier(backbone(), batch_size_per_device=8, lr=1.0, feature_dim=8, num_classes=2, topk=(1,))
    trainer = trainer_with(strategy, "val_loss", "min")
    trainer.fit(module, images(), images())
    best = LinearClassifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, model=backbone())
    with torch.no_grad():
        return outcome(is_sharded(module), best, best.eval()(images().dataset.tensors[0]))


def test_simclr(equals_ddp):
    equals_ddp(simclr, "mixedprec_fsdp2")


def test_linear_probe(equals_ddp):
    equals_ddp(linear_probe, "mixedprec_fsdp2", ddp="ddp_find_unused_parameters_true")
