"""How the files in `d19cbdc` were made. Never make them again: they stand for what users already have.

This file was copied into a checkout of that commit and run there, with torch 2.13, as
`python -m tests.released.make_d19cbdc`.
"""

from functools import partial
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn

import lightning_mixedprec as mp
from tests.ranks import Pool
from tests.released.models import Zoo, features, fit, tokens, trace
from tests.training import Net, Task, adamw, batches, loader, make_trainer, weights

STORED = Path(__file__).parent / "d19cbdc"
PICKLES = {
    "mixed": ("bf16-mixed", {"keep_fp32": "*.exact", "activation_checkpointing": True}),
    "true": ("bf16-true", {"parts": {"*.exact": "fp16"}}),
    "compiled": ("bf16-mixed", {"compile_blocks": {"backend": "aot_eager"}}),
}
# Each run's precision, optimizer, strategy and callbacks.
CHECKPOINTS = {
    "adamw": ("bf16-mixed", adamw, {}, list),
    "masters": ("bf16-true", mp.MasterAdamW, {"checkpoint_format": "full"}, list),
    "adafactor": ("32-true", partial(torch.optim.Adafactor, lr=1e-2), {}, list),
    "narrow_moments": ("bf16-true", adamw, {"master_weights": False}, list),
    "average": ("32-true", adamw, {}, lambda: [EMAWeightAveraging(decay=0.5)]),
    "frozen": ("bf16-mixed", adamw, {}, lambda: [mp.FreezeParameters(freeze_modules="model.stem")]),
}


class Language(L.LightningModule):
    def __init__(self):
        super().__init__()
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.head = LlamaForCausalLM(LlamaConfig(vocab_size=8, **sizes))

    def training_step(self, tokens, index):
        return self.head(tokens[None], labels=tokens[None]).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(name, epochs, save=None, resume=None):
    precision, optimizer, strategy, callbacks = CHECKPOINTS[name]
    module = Task(partial(Net, 1), optimizer)
    trainer = make_trainer(precision, strategy, max_epochs=epochs, callbacks=callbacks())
    trainer.fit(module, loader(batches(2)), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return weights(module)


def save_pickles():
    for name, (precision, settings) in PICKLES.items():
        module = Zoo(optimizer=mp.MasterAdamW)
        fit(module, precision=precision, strategy=mp.FSDP2Strategy(**settings))
        module.zero_grad()
        torch.save(module, STORED / f"{name}_module.pt")
        torch.save(module.layers[0], STORED / f"{name}_layer.pt")
        expected = {
            part: trace(torch.load(STORED / f"{name}_{part}.pt", weights_only=False), inputs)
            for part, inputs in (("module", tokens()), ("layer", features()))
        }
        torch.save(expected, STORED / f"{name}_expected.pt")
    fit(module := Language(), precision="bf16-mixed", strategy=mp.FSDP2Strategy(fused_loss=True))
    torch.save(module.head.lm_head, STORED / "fused_head.pt")
    objects = {
        "public": {name: getattr(mp, name) for name in mp.__all__},
        "callbacks": [mp.FreezeParameters(freeze_modules="head"), mp.MasterWeightGuard(), mp.GradientMonitor()],
        "tools": [mp.NonFiniteTracer(), mp.PrecisionAudit(steps=[3]), mp.TokenWeightedLoss()],
        "plugin": mp.MixedPrecisionPlugin("16-mixed", init_scale=128),
        "strategy": mp.FSDP2Strategy(preset="speed", keep_fp32="LayerNorm", async_save=True),
        "plan": mp.make_plan(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), "bf16-true", keep_fp32="LayerNorm"),
        "optimizer": mp.MasterAdamW(nn.Linear(2, 2).bfloat16().parameters()),
    }
    torch.save(objects, STORED / "objects.pt")


if __name__ == "__main__":
    from tests.released import make_d19cbdc as importable

    importable.save_pickles()
    pool = Pool(2)
    for run in CHECKPOINTS:
        pool.run(importable.train, run, 1, save=STORED / f"{run}.ckpt")
    torch.save({run: pool.run(importable.train, run, 2)[0] for run in CHECKPOINTS}, STORED / "an_epoch_later.pt")
    pool.close()
