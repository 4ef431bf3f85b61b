"""A Trainer run whose gradients are exact in every precision, so that only the optimizer can differ from the oracle."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_mixedprec import MasterWeightGuard, MixedPrecisionPlugin
from lightning_mixedprec.optim.masters import master_of
from tests.device import DEVICE
from tests.ranks import make_strategy, placement, rank, world
from tests.training import whole

SETTINGS = {"lr": 1e-2, "betas": (0.9, 0.95), "eps": 0.1, "weight_decay": 0.1}
# On two ranks: uneven shards, and an empty one.
SHAPES = [(5, 7), (1, 6)]
STEPS, SKIPPED, CLIP = 6, 1, 2.0


def gradients(step):
    generator = torch.Generator().manual_seed(step)
    return [torch.randint(-32, 32, shape, generator=generator) / 16 for shape in SHAPES]


class Dot(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(100)))

    def forward(self, x):
        return (self.weight.float() * x.to(self.weight.device)).sum()


class Module(L.LightningModule):
    def __init__(self, make_optimizer):
        super().__init__()
        self.make_optimizer, self.dots = make_optimizer, nn.ModuleList(map(Dot, SHAPES))

    def training_step(self, _batch):
        step = self.global_step
        loss = sum(dot(grad) for dot, grad in zip(self.dots, gradients(step), strict=True))
        return loss * torch.inf if step == SKIPPED and rank() == world() - 1 else loss

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), **SETTINGS)

    def on_train_end(self):
        state = self.trainer.optimizers[0].state
        self.masters = [whole(master_of(weight, state.get(weight))) for weight in self.parameters()]


def fit(make_optimizer, precision, steps=STEPS, load=None, save=None, accelerator=DEVICE, **strategy):
    """Returns the whole fp32 masters."""
    module = Module(make_optimizer)
    trainer = L.Trainer(
        **{**placement(), "accelerator": accelerator},
        strategy=make_strategy(**strategy),
        plugins=[MixedPrecisionPlugin(precision, **({"init_scale": 1024} if precision.startswith("16") else {}))],
        callbacks=[MasterWeightGuard()],
        gradient_clip_val=CLIP,
        max_epochs=steps,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(range(world())), ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    return module.masters


def oracle(clipped_dtype=torch.float32):
    """A plain loop in fp32. An optimizer that cannot take the clip factor sees gradients rounded to `clipped_dtype`."""
    weights = [Dot(shape).weight for shape in SHAPES]
    optimizer = torch.optim.AdamW(weights, **SETTINGS)
    for step in range(STEPS):
        for weight, grad in zip(weights, gradients(step), strict=True):
            weight.grad = grad
        assert nn.utils.clip_grad_norm_(weights, CLIP) > CLIP
        for weight in weights:
            weight.grad = weight.grad.to(clipped_dtype).float()
        if step != SKIPPED:
            optimizer.step()
    return [weight.detach() for weight in weights]


def assert_close(masters, expected, atol=3e-7):
    torch.testing.assert_close(masters, expected, rtol=3e-7, atol=atol)
