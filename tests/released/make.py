"""How the files in `stored` were made. Never make them again: they stand for what users already have.

This folder was copied into a checkout of commit fcf4e68 and run there, with torch 2.11, as
`python -m tests.released.make`. A module with FP8 layers or compiled blocks did not pickle at that commit.
"""

import json
from pathlib import Path

import torch
from torch import nn

import lightning_mixedprec as mp
from lightning_mixedprec.optim import transformer_engine_adam
from tests.released.models import Zoo, features, fit, tokens, trace
from tests.released.surface import describe

STORED = Path(__file__).parent / "stored"
RUNS = {
    "mixed": ("bf16-mixed", {"keep_fp32": "*.exact", "activation_checkpointing": True}),
    "true": ("bf16-true", {"keep_fp32": "*.exact"}),
    "parts": ("32-true", {"parts": {"*.exact": "bf16"}}),
}


def freeze_config():
    return mp.FreezeConfig(freeze_modules=[mp.ModuleSelector(glob="*.experts"), mp.ModuleSelector(path="head")])


def callbacks():
    return [mp.FreezeParameters(freeze_config()), mp.MasterWeightGuard(), mp.GradientMonitor(), mp.NonFiniteTracer()]


def save_modules():
    for name, (precision, settings) in RUNS.items():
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


def save_hyperparameters():
    module = Zoo(
        optimizer=mp.MasterAdamW,
        freeze=freeze_config(),
        public={name: getattr(mp, name) for name in mp.__all__},
        engine_adam=transformer_engine_adam,
        callbacks=[*callbacks(), mp.PrecisionAudit(steps=[3])],
        plugin=mp.MixedPrecisionPlugin("16-mixed", init_scale=128),
        plan=mp.make_plan(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), "bf16-true", keep_fp32="LayerNorm"),
    )
    strategy = mp.FSDP2Strategy(checkpoint_format="full")
    trainer = fit(module, precision="bf16-true", strategy=strategy, callbacks=callbacks())
    trainer.save_checkpoint(STORED / "hyperparameters.ckpt")
    module = Zoo(optimizer=mp.MasterAdamW)
    fit(module, 4, precision="bf16-true", strategy=mp.FSDP2Strategy(), callbacks=callbacks())
    torch.save(module.state_dict(), STORED / "two_steps_later.pt")


if __name__ == "__main__":
    STORED.mkdir()
    save_modules()
    save_hyperparameters()
    (STORED / "surface.json").write_text(json.dumps(describe(), indent=1) + "\n")
