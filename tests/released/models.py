"""The user's classes that the stored files name. Their names and their arithmetic must stay."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

WIDTH = 8


class PlainNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.weight * x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.rand(WIDTH, WIDTH))

    def forward(self, x):
        return (x.float() @ self.inv_freq).cos()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        return (x @ self.stack[0]) * self.stack[1, 0]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rotary, self.experts = PlainNorm(), Rotary(), Experts()
        self.statistics, self.exact = nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.exact(self.statistics(self.experts(self.rotary(self.norm(x))))).to(x.dtype)


class Zoo(L.LightningModule):
    """A module of each kind whose `forward` the strategy overrides."""

    def __init__(self, **hyperparameters):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(0)
        self.embedding, self.recurrent = nn.Embedding(WIDTH, WIDTH), nn.GRU(WIDTH, WIDTH)
        self.layers, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens):
        x = self.recurrent(self.embedding(tokens))[0]
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

    def training_step(self, tokens, index):
        return F.cross_entropy(self(tokens).float(), tokens)

    def configure_optimizers(self):
        return self.hparams["optimizer"](self.parameters(), lr=1e-2)


def tokens():
    return torch.tensor([1, 5, 1, 7, 2, 1])


def features():
    return torch.linspace(-2, 3, 6 * WIDTH).reshape(6, WIDTH).sin()


def fit(module, steps=2, ckpt_path=None, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator="cpu", devices=1, max_steps=steps, **quiet, **options)
    trainer.fit(module, DataLoader([tokens()] * 2, batch_size=None), ckpt_path=ckpt_path, weights_only=False)
    return trainer


def trace(module, inputs):
    """The output of every submodule, and the gradient of every weight."""
    seen = {}

    def note(name, output):
        seen.setdefault(name, (output[0] if isinstance(output, tuple) else output).detach())

    for name, child in module.named_modules():
        child.register_forward_hook(lambda _, args, output, name=name: note(name, output))
    module.zero_grad()
    module(inputs).float().square().sum().backward()
    return {**seen, **{f"{name}.grad": parameter.grad for name, parameter in module.named_parameters()}}
