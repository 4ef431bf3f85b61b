"""Optimizers of other libraries, and a model with the shapes that trouble them on shards."""

import importlib
import importlib.util
import sys
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_mixedprec import ChainedOptimizer
from tests.device import CUDA
from tests.training import Task, batches, loader, make_trainer, weights

DATA = batches(4)
FUSES_ADAGRAD = not CUDA or torch.__version__ >= "2.12"  # at first it had no CUDA kernel


class Shapes(nn.Module):
    """On two ranks: even shards, a shard that ends inside a block of 256, uneven ones, an empty one, and a scalar."""

    def __init__(self):
        super().__init__()
        self.stem, self.even = nn.Linear(8, 64), nn.Linear(64, 68, bias=False)
        self.wide, self.uneven = nn.Linear(68, 256, bias=False), nn.Linear(256, 17)
        self.head, self.gain = nn.Linear(17, 1), nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        for layer in (self.stem, self.even, self.wide, self.uneven):
            x = F.gelu(layer(x))
        return self.head(x) * self.gain


@cache
def _timm(module):
    """Without its packages' `__init__`, which import every model, and torchvision."""
    if "timm.optim" in sys.modules:
        return importlib.import_module(module)
    try:
        for package in ("timm", "timm.optim"):
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
        return importlib.import_module(module)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
            del sys.modules[name]


def _library(module):
    if module.startswith("timm"):
        return _timm(module)
    # Where it finds the `kernels` package, importing bitsandbytes asks a model hub for one.
    with pytest.MonkeyPatch.context() as patch:
        if module.startswith("bitsandbytes"):
            patch.setitem(sys.modules, "kernels", None)
        return importlib.import_module(module)


def named(path, **settings):
    module, _, name = path.rpartition(".")

    def make(parameters):
        return getattr(_library(module), name)(list(parameters), **{"lr": 1e-2, **settings})

    make.package = module.partition(".")[0]
    return make


def installed(make):
    package = getattr(make, "package", "torch")
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    return make


def muon_and(rest):
    def make(parameters):
        parameters = list(parameters)
        matrices, others = [p for p in parameters if p.ndim == 2], [p for p in parameters if p.ndim != 2]
        return ChainedOptimizer(torch.optim.Muon(matrices, lr=1e-2), rest(others))

    return make


def lookahead(parameters):
    return _timm("timm.optim.lookahead").Lookahead(named("timm.optim.lamb.Lamb")(parameters), k=2)


lookahead.package = "timm"
ADAMW_8_BIT = named("torchao.optim.AdamW8bit")
PRODIGY = named("prodigyopt.Prodigy", lr=1.0, d0=1e-3)
ADAFACTOR = named("torch.optim.Adafactor")
ZOO = {
    "torch Adafactor": ADAFACTOR,
    "torch Rprop": named("torch.optim.Rprop"),
    "torch fused Adagrad": named("torch.optim.Adagrad", fused=FUSES_ADAGRAD, initial_accumulator_value=0.5),
    "torch RAdam": named("torch.optim.RAdam"),
    "torch Adamax": named("torch.optim.Adamax"),
    "transformers Adafactor": named("transformers.optimization.Adafactor", relative_step=False, beta1=0.9),
    "timm Lamb": named("timm.optim.lamb.Lamb"),
    "timm AdamP": named("timm.optim.adamp.AdamP", weight_decay=0.1),
    "timm MARS": named("timm.optim.mars.Mars"),
    "timm NovoGrad": named("timm.optim.nvnovograd.NvNovoGrad"),
    "timm MADGRAD": named("timm.optim.madgrad.MADGRAD"),
    "timm cautious AdamW": named("timm.optim.adamw.AdamWLegacy", caution=True),
    "timm Kron": named("timm.optim.kron.Kron", deterministic=True, max_size_triangular=20),
    "timm Lookahead": lookahead,
    "torchao AdamW8bit": ADAMW_8_BIT,
    "torchao Adam8bit": named("torchao.optim.Adam8bit", weight_decay=0.1),
    "torchao AdamW4bit": named("torchao.optim.AdamW4bit"),
    "bitsandbytes AdamW8bit": named("bitsandbytes.optim.AdamW8bit"),
    "bitsandbytes Lion8bit": named("bitsandbytes.optim.Lion8bit", lr=1e-3),
    "Prodigy": PRODIGY,
}


class Scheduled(Task):
    def __init__(self, optimizer, seed=0):
        super().__init__(Shapes, optimizer, seed)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fitted(make, data=DATA, *, kind=Scheduled, resume=None, save=None, **options):
    """The trainer after a fit. A resumed run starts from other weights."""
    trainer = make_trainer(**options)
    with torch.compiler.set_stance("force_eager"):
        trainer.fit(kind(make, seed=int(resume is not None)), loader(data), ckpt_path=resume)
    if save is not None:
        trainer.save_checkpoint(save)
    return trainer


def trained(*args, **options):
    return weights(fitted(*args, **options).lightning_module)
