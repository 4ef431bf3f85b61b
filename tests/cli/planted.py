"""Modules and callbacks with one fault each, for `verify` to find."""

import itertools
import os

import lightning as L
import torch
from torch import nn

from tests.training import WIDTH, Block, Net, Task, batches, loader

CALLS = itertools.count(1)


def own_part(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class Sound(Task):
    """With all that makes runs hard to compare: dropout, batch statistics, shuffling, Adam and an unused weight."""

    def __init__(self, lr: float = 0.01):
        super().__init__(optimizer=lambda weights: torch.optim.AdamW(weights, lr))
        self.model.stem = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))
        self.unused = nn.Linear(2, 2)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(loader(batches(4, 16)).dataset, batch_size=8, shuffle=True)


class Plain(Task):
    block = Block

    def __init__(self):
        super().__init__(Net)
        self.model.layers = nn.ModuleList([self.block(), self.block()])

    def train_dataloader(self):
        return loader(batches(8))


class ClipsItsPart(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradient = own_part(module.model.layers[0].up.weight.grad)
        gradient.div_(gradient.norm())


class Forgetful(L.Callback):
    steps = 0

    def on_train_batch_start(self, trainer, *args):
        self.steps += 1
        trainer.optimizers[0].param_groups[0]["lr"] = 0.02 * self.steps


class WarmsUp(Plain):
    seen = 0

    def loss(self, *batch):
        self.seen += 1
        return super().loss(*batch) * self.seen / 4


class CountsGlobally(Plain):
    class block(Block):
        def forward(self, x):
            return super().forward(x / next(CALLS))


class CountsLate(Plain):
    """After the steps in which the run checks itself."""

    class block(Block):
        def forward(self, x):
            return super().forward(x * (1 + next(CALLS) % 5 if self.late else 1))

    def loss(self, *batch):
        for layer in self.model.layers:
            layer.late = self.global_step >= 2
        return super().loss(*batch)


class CompilesOtherwise(Plain):
    class block(Block):
        def forward(self, x):
            return super().forward(x) * (2 if torch.compiler.is_compiling() else 1)


class Waves(Plain):
    class Wave(nn.Module):
        def __init__(self):
            super().__init__()
            self.phase = nn.Parameter(torch.linspace(500, 900, WIDTH)[None])

        def forward(self, x):
            return (x.float() + self.phase).sin()

    def __init__(self):
        super().__init__()
        self.model.stem = self.Wave()


class Slow(Plain):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 2e-4)


class SkipsByRank(Plain):
    def loss(self, x, y, index):
        net = self.model
        return (net.head(net.layers[self.global_rank](net.stem(x))) - y).square().mean()


class Normalizing(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.05})

    def step(self, closure=None):
        closure and closure()
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                own_part(weight).sub_(own_part(weight.grad) / (1e-3 + own_part(weight.grad).norm()), alpha=0.05)


class OwnOptimizer(Plain):
    def configure_optimizers(self):
        return Normalizing(self.parameters())


class DiesOnOneRank(Plain):
    def on_train_batch_start(self, *args):
        if self.global_rank and getattr(self.trainer.strategy, "prefetch", 0):
            os._exit(1)


class Unseeded(Plain):
    def loss(self, x, y, index):
        noise = torch.Generator()
        noise.seed()
        return super().loss(x, y + 10 * torch.randn(y.shape, generator=noise).to(y), index)


class Broken(Plain):
    def loss(self, *batch):
        raise KeyError("\x1b[2Jlabels")
