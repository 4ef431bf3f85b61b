"""A small run with everything that a resume can get wrong, and ways to look at its state."""

import contextlib
import logging
import random
import warnings

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_mixedprec import MixedPrecisionPlugin
from lightning_mixedprec.core.names import canonical
from tests.ranks import make_strategy, placement, rank, world
from tests.training import whole

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
BATCHES = 6


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(5, 5), nn.LayerNorm(5), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.norm(self.linear(x)))


class Net(L.LightningModule):
    """Has uneven shards, an empty shard, a 0-dim parameter, a tie, a buffer and a layer that no step uses."""

    def __init__(self, noisy=True, optimizer=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.noisy, self.make_optimizer = noisy, optimizer or (lambda m: torch.optim.AdamW(m.parameters(), lr=0.01))
        self.first, self.last = nn.Linear(5, 5), nn.Linear(5, 5, bias=False)
        self.last.weight = self.first.weight
        self.blocks = nn.Sequential(Block(0.3 * noisy), Block(0.3 * noisy))
        self.head, self.unused = nn.Linear(5, 1), nn.Linear(5, 3)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("table", torch.randn(5))

    def forward(self, x):
        return self.head(self.last(self.blocks(self.first(x + self.table)))).float() * self.gain

    def training_step(self, batch):
        x, y = batch
        if self.noisy:
            x = x + 0.1 * (random.random() + np.random.randn())
        return (self(x) - y).square().mean()

    def validation_step(self, batch):
        self.log("loss", (self(batch[0]) - batch[1]).square().mean(), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def rows(batches=BATCHES):
    values = torch.randn(batches * 2 * world(), 6, generator=torch.Generator().manual_seed(1))
    return TensorDataset(values[:, :5], values[:, 5:])


def loader(**options):
    return DataLoader(rows(), **{"batch_size": 2, "shuffle": True, **options})


def make_trainer(precision="32-true", callbacks=(), strategy=None, **options):
    scaling = {"init_scale": 64.0, "growth_interval": 2} if precision.startswith("16") else {}
    saves = any(isinstance(callback, L.pytorch.callbacks.ModelCheckpoint) for callback in callbacks)
    return L.Trainer(
        strategy=make_strategy(**(strategy or {})),
        plugins=[MixedPrecisionPlugin(precision, **scaling), *options.pop("plugins", [])],
        callbacks=list(callbacks),
        **{**QUIET, **placement(), "enable_checkpointing": saves, "max_epochs": 1, **options},
    )


def fit(module=None, *, data=loader, validate=False, ckpt_path=None, weights_only=None, save=None, seed=0, **options):
    """Train, and return the trainer. A resumed run gets other seeds, so that it owes nothing to luck."""
    module = module or Net(seed=seed + (ckpt_path is not None))
    for reseed in (torch.manual_seed, random.seed, np.random.seed):
        reseed(seed + rank() + 100 * (ckpt_path is not None))
    trainer = make_trainer(**options)
    validation = DataLoader(rows(2), batch_size=2) if validate else None
    trainer.fit(module, data(), validation, ckpt_path=ckpt_path, weights_only=weights_only)
    if save is not None:
        trainer.save_checkpoint(save)
    return trainer


def state_of(trainer):
    """Weights, optimizer state, learning rate, scale and step, as whole host tensors by name."""
    module = trainer.lightning_module
    state = {canonical(name): whole(value) for name, value in module.state_dict().items()}
    for optimizer in trainer.optimizers:
        for name, parameter in module.named_parameters():
            for field, value in sorted(optimizer.state.get(parameter, {}).items()):
                state[f"{canonical(name)}/{field}"] = whole(value)
        state["/lr"] = torch.tensor(optimizer.param_groups[0]["lr"], dtype=torch.float64)
    plugin = trainer.precision_plugin.state_dict()
    state.update({f"/{key}": torch.tensor(float(plugin[key])) for key in ("scale", "_growth_tracker") if key in plugin})
    state["/step"] = torch.tensor(trainer.global_step)
    return state


def run(*args, **options):
    return state_of(fit(*args, **options))


class _Restored(L.Callback):
    def on_train_start(self, trainer, module):
        self.state = state_of(trainer)


def restored(path, module=None, callbacks=(), **options):
    """The state in which a resume from `path` starts to train."""
    seen = _Restored()
    fit(module, ckpt_path=path, callbacks=[*callbacks, seen], **{"max_epochs": 2, **options})
    return seen.state


class At(L.Callback):
    """Calls `action(trainer, module)` in one hook, or only in its `count`-th call."""

    def __init__(self, hook, action, count=None):
        self.calls = 0

        def called(trainer, module, *args, **kwargs):
            self.calls += 1
            if count in (None, self.calls):
                action(trainer, module)

        setattr(self, hook, called)


def saving(path, hook, count=None):
    return At(hook, lambda trainer, module: trainer.save_checkpoint(path), count)


def differences(a, b):
    """The names whose dtype or bits differ, or that only one side has."""
    a, b = ({key: value.cpu() for key, value in state.items()} for state in (a, b))
    same = [key for key in a.keys() & b.keys() if a[key].dtype == b[key].dtype and torch.equal(a[key], b[key])]
    return sorted((a.keys() | b.keys()) - set(same))


def weights(state):
    return {key: value for key, value in state.items() if "/" not in key}


def is_shard(tensor):
    return isinstance(tensor, DTensor) and tensor.to_local().numel() < tensor.numel()


@contextlib.contextmanager
def messages():
    """Collects Lightning's log lines and all warnings."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield lines
        lines.extend(str(warning.message) for warning in caught)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def told(function, *args, **options):
    """The result of a call, and what it printed."""
    with messages() as lines:
        result = function(*args, **options)
    return result, "\n".join(lines)


def refusal(function, *args, **options):
    """The error of a call. Unlike `ranks.errors` this keeps the pool, and so shows that no rank is left behind."""
    try:
        function(*args, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("nothing was raised")


def flip(file, position, bit=0):
    with open(file, "rb+") as stream:
        stream.seek(position)
        byte = stream.read(1)[0]
        stream.seek(position)
        stream.write(bytes([byte ^ (1 << bit)]))
