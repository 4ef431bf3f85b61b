"""A model and a schedule that another trainer starts and ours continues. `projects/test_trainers.py` uses them too."""

import warnings

import torch
import torch.nn.functional as F
from torch import nn

from lightning_mixedprec.cli import main
from tests.training import Task, batches, loader, make_trainer, weights

SAVED, STEPS = 4, 8
IN_ORDER = "--order=model"
EPOCH = batches(3)
DATA = (EPOCH * 3)[:STEPS]


class Awkward(nn.Module):
    """Layers of one shape, sizes that two ranks do not divide, a tie, a frozen layer and a buffer."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 7).requires_grad_(False)
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(4))
        self.layers[3].weight = self.layers[1].weight
        self.head = nn.Linear(7, 1)
        self.register_buffer("shift", torch.randn(7))

    def forward(self, x):
        x = self.stem(x) + self.shift.to(x.dtype)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.head(x)


def built(seed=0):
    torch.manual_seed(seed)
    return Awkward()


def groups(parameters):
    trained = [p for p in parameters if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]


def adamw(parameters, kind=torch.optim.AdamW):
    return kind(groups(parameters), lr=1e-2, betas=(0.8, 0.9))


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)


def loss_of(model, x, y):
    return F.mse_loss(model(x).float(), y)


class Continued(Task):
    """From other weights than the saved run's, so that whatever is not loaded shows."""

    def __init__(self, optimizer=adamw, scheduler=schedule, build=Awkward):
        super().__init__(build, optimizer, seed=5)
        self.make_scheduler = scheduler

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.make_scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.make_scheduler(optimizer), "interval": "step"}]


def imported(source, *flags):
    out = source.with_name(f"{source.name}.ckpt")
    assert main(["import", str(source), str(out), "--quiet", *map(str, flags)]) == 0
    return out


def continued(path, module=Continued, data=EPOCH, **options):
    """The model's weights at the end. A learning rate that differs from the saved one is an error."""
    module, trainer = module(), make_trainer(**{"max_steps": STEPS, "max_epochs": None, **options})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*imported run had")
        trainer.fit(module, loader(data), ckpt_path=path)
    return weights(module.model)
