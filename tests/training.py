"""A small model, its data, a Trainer that is quiet, and the plain loops that serve as oracles."""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_mixedprec import MixedPrecisionPlugin
from lightning_mixedprec.core import dtensors as layout
from tests.device import DEVICE
from tests.ranks import make_strategy, placement, rank, world

WIDTH = 8


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 1)

    def body(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, x):
        return self.head(self.body(x))


def sgd(parameters):
    """Unlike Adam, SGD shows a gradient that is wrong by a constant factor."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(parameters, **options):
    return torch.optim.AdamW(parameters, **{"lr": 1e-2, **options})


class Task(L.LightningModule):
    """Regression. Subclasses change `loss`, which the oracle calls too."""

    def __init__(self, build=Net, optimizer=sgd, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.model, self.make_optimizer = build(), optimizer

    def loss(self, x, y, index):
        return F.mse_loss(self.model(x), y)

    def training_step(self, batch, index):
        return self.loss(*batch, index)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(*batch, index), sync_dist=True)

    def test_step(self, batch, index):
        self.log("test_loss", self.loss(*batch, index), sync_dist=True)

    def predict_step(self, batch, index):
        return self.model(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def batches(count, size=8, shape=(WIDTH,), seed=1):
    """Global batches."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, size, *shape, generator=generator)
    return [(x, x.flatten(1)[:, :2].sum(1, keepdim=True)) for x in inputs]


def loader(data):
    """Lightning's sampler deals each global batch out over the ranks, row by row."""
    dataset = TensorDataset(*(torch.cat(column) for column in zip(*data, strict=True)))
    sampler = torch.utils.data.DistributedSampler(dataset, world(), rank(), shuffle=False)
    return DataLoader(dataset, batch_size=len(data[0][0]) // world(), sampler=sampler)


def make_trainer(precision="32-true", strategy=None, plugin=None, **options):
    """`strategy` and `plugin` are keyword arguments for ours. fp16 is real, which on a CPU takes the plugin."""
    if precision == "16-mixed" or plugin is not None:
        options["plugins"] = [MixedPrecisionPlugin(precision, **(plugin or {}))]
    elif precision is not None:
        options["precision"] = precision
    if strategy is None or isinstance(strategy, dict):
        strategy = make_strategy(**(strategy or {}))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {**placement(), "max_epochs": 1, "num_sanity_val_steps": 0, **quiet}
    return L.Trainer(strategy=strategy, **{**defaults, **options})


def sharded_trainer(precision="32-true", strategy=None, **options):
    """Shards on one rank too, and so needs the `pool` or `alone` fixture."""
    return make_trainer(precision, {"shard_single_device": True, **(strategy or {})}, **options)


def whole(tensor):
    """A copy on the host."""
    return layout.whole(tensor).detach().to("cpu", copy=True)


def device_of(module):
    """Where a direct call runs. After a run a sharded model stays on the device, and a whole one is on the CPU."""
    return next(module.parameters()).device


def weights(module):
    return {name: whole(tensor) for name, tensor in module.state_dict().items()}


def fit(make_module, data, **options):
    """The weights after training through a Trainer."""
    module = make_module()
    make_trainer(**options).fit(module, loader(data))
    return weights(module)


def plain_loop(make_module, data, *, size=1, accumulate=1, clip=None, clip_value=None, autocast=None, norms=None):
    """One process that works through each of `size` ranks' shares in turn. Non-finite steps are left out."""
    module = make_module().to(DEVICE)
    optimizer = module.configure_optimizers()
    for index, batch in enumerate(data):
        for share in range(size):
            module.share = share
            with torch.autocast(DEVICE, autocast, enabled=autocast is not None, cache_enabled=False):
                loss = module.loss(*(column[share::size].to(DEVICE) for column in batch), index)
            (loss / size / accumulate).backward()
        if (index + 1) % accumulate and index + 1 < len(data):
            continue
        gradients = [p.grad for p in module.parameters() if p.grad is not None]
        norm = torch.cat([gradient.flatten().abs().double() for gradient in gradients]).norm()
        if norms is not None:
            norms.append(norm.item())
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        if clip_value:
            nn.utils.clip_grad_value_(module.parameters(), clip_value)
        if norm.isfinite():
            optimizer.step()
        optimizer.zero_grad()
    return weights(module)


def poisoned(data, *indices, row=0):
    """A NaN feature in one row, and so on one rank."""
    data = copy.deepcopy(data)
    for index in indices:
        data[index][0][row, 0] = torch.nan
    return data


def assert_close(results, expected, tolerance=1e-5):
    """Every rank has the same tensors, and they are the expected ones."""
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    torch.testing.assert_close(results[0], expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def assert_same_training(results, expected, start, share=0.1):
    """For 16 bits: every tensor is off by a small share of how far the oracle moved it."""
    for result in results:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
    for name, value in expected.items():
        moved = (value - start[name]).abs().double().norm()
        assert (results[0][name] - value).abs().double().norm() <= share * moved + 1e-6, name


class Logged(L.Callback):
    """What was logged in each training batch. Put it after the callback that logs."""

    def __init__(self):
        self.rows = []

    def on_train_batch_end(self, trainer, *args):
        self.rows.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    def __getstate__(self):
        """Lightning gives every callback methods of the module, which stays on its rank."""
        return {"rows": self.rows}

    def column(self, name):
        return [row.get(name) for row in self.rows]
