"""A user's modules and data, for the commands to be pointed at."""

import time

import lightning as L
import torch
from torch import nn

from lightning_mixedprec import MasterAdamW
from tests.training import WIDTH, Task, batches, loader


class Regression(L.LightningModule):
    def __init__(self, width: int = 16, lr: float = 0.01, activation: nn.Module | None = None, pause: float = 0.0):
        super().__init__()
        print("building")
        self.lr, self.pause = lr + 0.0, pause
        self.model = nn.Sequential(nn.Linear(WIDTH, width), activation or nn.Tanh(), nn.Linear(width, 1))

    def training_step(self, batch, index):
        time.sleep(self.pause)
        return nn.functional.mse_loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class Divided(Regression):
    """Muon for one matrix, momentum in one of SGD's two groups, and no optimizer for the last bias."""

    def configure_optimizers(self):
        first, _, last = self.model
        groups = [{"params": [first.bias], "momentum": 0.9}, {"params": [last.weight]}]
        return [torch.optim.Muon([first.weight]), torch.optim.SGD(groups)]


class Data(L.LightningDataModule):
    def __init__(self, size: int = 8):
        super().__init__()
        self.size = size

    def train_dataloader(self):
        return loader(batches(3, self.size))


def data():
    return loader(batches(3))


class Late(L.LightningModule):
    """Too large to allocate, built in `configure_model`, and reads a tensor's values while it builds."""

    def configure_model(self):
        rates = torch.linspace(0, 0.1, 2).tolist()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(20_000, 20_000, False), nn.Dropout(p)) for p in rates)

    def configure_optimizers(self):
        return MasterAdamW(self.parameters(), exp_avg_dtype="bf16", exp_avg_sq_dtype="bf16")


class Deep(Regression):
    """Reads a tensor's values in `__init__`, as timm's models do."""

    def __init__(self, depth: int = 2, checks_weights: bool = False):
        super().__init__()
        self.drops = nn.ModuleList(nn.Dropout(rate.item()) for rate in torch.linspace(0, 0.1, depth))
        if checks_weights:
            self.model[0].weight.sum().item()


class Masking(Regression):
    def training_step(self, batch, index):
        scores = self.model(batch[0])
        return scores.masked_fill(scores > 1e3, -1e9).float().square().mean()


class Pretrained(L.LightningModule):
    def __init__(self, folder: str):
        super().__init__()
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(folder)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1 / self.trainer.estimated_stepping_batches)


class NeedsWidth(Task):
    def __init__(self, width):
        super().__init__()
